"""The `Sizes` that a model is built for."""

from dataclasses import replace

import torch
from torch_geometric.data import Data

from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.models.base import Sizes


def compute_sizes(
    task: str, vocabulary: Vocabulary, regions: Regions, grid: Regions | None, name: str, graph: CompositeEdgeSource
) -> Sizes:
    """`regions` are the stored regions. `graph` is the result of `for_questions`, and `name` its `--graph` value."""
    nodes = graph.nodes or regions
    channels = next((source.node_channels for source in graph.sources if source.learned), nodes.channels)
    return Sizes(
        words=len(vocabulary.words),
        answers=len(vocabulary.answers),
        region_channels=channels,
        grid_channels=0 if grid is None else grid.channels,
        graph=name,
        num_relations=len(graph.labels),
        task=task,
        edge_channels=graph.edge_channels,
        text_side=regions.text_side if channels == regions.channels else None,
        named=nodes.has_names and not graph.learned,  # a learned builder returns no names
        features_encode_terms=nodes.features_encode_terms,
    )


def measure_sizes(sizes: Sizes, items: list[Data]) -> Sizes:
    """Return `sizes` with the node and edge dimensions of `items`, which a transform may have changed."""
    if any(item.num_edges for item in items):
        edge_types = [item.edge_type for item in items if "edge_type" in item]
        max_type = int(torch.cat([torch.ones(1), *edge_types]).max())
        # A graph name that is not built in makes the model read the edge list.
        sizes = replace(sizes, graph="transformed", num_relations=max(sizes.num_relations, max_type + 1))
    channels = items[0].x.shape[1]
    return replace(
        sizes,
        region_channels=channels,
        edge_channels=max(item.num_edge_features for item in items),
        text_side=sizes.text_side if channels == sizes.region_channels else None,
        named=all(len(item.get("names", ())) == len(item.x) for item in items),
        features_encode_terms=False,
    )
