"""The embeddings, neighbors, positions and order of a batch's regions."""

from typing import Any

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.nn import CompleteGraph, Edges, LabelledGraph, Linear
from relvqa.nn.attention import create_complete_graph
from relvqa.utils.boxes import box_center, cell_centers, normalize_boxes


class BoxEmbedding(nn.Linear):
    """Embeds each region's normalized position and size: [N, channels], in float32."""

    def __init__(self, channels: int) -> None:
        super().__init__(5, channels)

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        assert batch.box is not None
        with torch.autocast(batch.box.device.type, enabled=False):
            return super().forward(4 * normalize_boxes(batch.box, batch.regions.spread(batch.image_size)) - 2)


class RegionEmbedding(nn.Module):
    """W v_i, once per image, plus with `boxes` a `BoxEmbedding`."""

    def __init__(self, in_channels: int, channels: int, boxes: bool) -> None:
        super().__init__()
        self.features = Linear(in_channels, channels)
        self.box = BoxEmbedding(channels) if boxes else None

    def forward(self, batch: Batch) -> Tensor:
        x = batch.per_node(self.features(batch.features))
        return x if self.box is None else x + self.box(batch)


def build_region_graph(batch: Batch, labeled: bool) -> CompleteGraph | LabelledGraph:
    """The attention graph: the edges of `batch` if `labeled`, or else all pairs of regions in each image."""
    if not labeled:
        return create_complete_graph(batch.regions, batch.regions)
    edge_features: dict[str, Any] = {"edge_attr": batch.edge_attr, "edge_weight": batch.edge_weight}
    return LabelledGraph(batch.regions, batch.edge_index, batch.edge_type, directed=False, **edge_features)


def compute_centers(batch: Batch) -> Tensor:
    """[N, 2] region centers in [0, 1]. Rows without boxes are taken as a square grid's cells."""
    regions = batch.regions
    if batch.box is None:
        return cell_centers(regions.position, regions.spread(regions.counts))
    return (box_center(batch.box) / regions.spread(batch.image_size)).clamp(0, 1)


def get_edges(batch: Batch) -> Edges:
    return Edges(batch.edge_index, batch.edge_type, batch.edge_attr, batch.edge_weight)


def sort_by_position(batch: Batch) -> Tensor:
    """[N] the permutation that sorts each image's rows from top to bottom, then left to right."""
    if batch.box is None:
        return torch.arange(batch.regions.batch.shape[0], device=batch.regions.batch.device)
    x1, y1, x2, y2 = batch.box.unbind(1)
    order = x1.argsort(stable=True)
    for key in (y1, x1 + x2, y1 + y2, batch.regions.batch):
        order = order[key[order].argsort(stable=True)]
    return order
