"""The controls (`--control`): ablations that perturb the edges or remove the boxes. `config.Control` names them."""

import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from relvqa.config import Control
from relvqa.data.batching.batch import Batch
from relvqa.data.edges.base import EdgeArrays, EdgeSource
from relvqa.data.edges.table import CACHE_NAME, EdgeTable, write_table
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.graphs.base import NO_EDGE
from relvqa.utils.errors import InputError
from relvqa.utils.files import get_or_build_cache_entry

BOX_CONTROLS = "no-boxes", "no-relations"  # applied to each batch; the other controls perturb stored edges

# Under a box control, every region gets this square box, centered in a square image. The values are in pixels.
_IMAGE_SIDE = 100.0
_BOX_MIN = 25.0
_BOX_MAX = 75.0


def require_removable_geometry(regions: Regions, control: Control) -> None:
    if regions.kind == "grid":
        raise InputError(
            f"{regions.origin}: --control {control} cannot remove the geometry of a grid, where a cell's index is "
            "its position; use region features (--features regions)"
        )
    regions.require_boxes(f"--control {control}")


def apply_box_control(batch: Batch, control: Control) -> Batch:
    """Return `batch` with constant boxes and, under `no-relations`, only self-loops. Other controls change nothing."""
    if control not in BOX_CONTROLS:
        return batch
    assert batch.box is not None
    box = torch.full_like(batch.box, _BOX_MIN)
    box[:, 2:] = _BOX_MAX
    batch = replace(batch, box=box, image_size=torch.full_like(batch.image_size, _IMAGE_SIDE))
    if control == "no-relations":
        # The graph's self-loops are replaced too: their presence and their features may depend on the boxes.
        batch.edge_index = torch.arange(len(box), device=box.device).repeat(2, 1)
        batch.edge_type = torch.zeros_like(batch.edge_index[0])
        batch.edge_attr = _fill_edge_values(batch.edge_attr, len(box), 0)
        batch.edge_weight = _fill_edge_values(batch.edge_weight, len(box), 1)
    return batch


def _fill_edge_values(values: Tensor | None, edge_count: int, fill_value: float) -> Tensor | None:
    if values is None:
        return None
    # The empty sum is zero. It keeps a learned builder in the autograd graph, as DistributedDataParallel requires.
    return values.new_full((edge_count, *values.shape[1:]), fill_value) + values[:0].sum()


def shuffle_grid_cells(features: np.ndarray, counts: np.ndarray, seeds: np.ndarray) -> None:
    """Shuffle each image's rows of `features` in place. Box controls need this, as a cell's index is its position."""
    for cells, seed in zip(np.split(features, counts.cumsum()[:-1]), seeds, strict=True):
        np.random.default_rng(seed).shuffle(cells)


def perturb_edges(edges: EdgeArrays, node_count: int, control: Control, seed: int) -> EdgeArrays:
    """Apply `control` to one graph. Self-loops are unchanged, and an edge's features and weight follow its label."""
    generator = np.random.default_rng(seed)
    non_loop_mask = edges.triples[:, 0] != edges.triples[:, 1]
    if control == "no-edges":
        return edges.select_rows(np.flatnonzero(~non_loop_mask))
    order = np.arange(len(non_loop_mask))
    if control == "shuffled-labels":
        order[non_loop_mask] = generator.permutation(order[non_loop_mask])
    perturbed = edges.select_rows(order)
    endpoints = edges.triples[:, :2]
    perturbed.triples[:, :2] = endpoints[:, ::-1] if control == "reversed-edges" else endpoints
    if control == "shuffled-edges":  # an isomorphic graph on permuted nodes
        perturbed.triples[non_loop_mask, :2] = generator.permutation(node_count)[endpoints[non_loop_mask]]
    return perturbed


def _sort_edges(edges: EdgeArrays) -> np.ndarray:
    rows = np.column_stack([part for part in (edges.triples, edges.attr, edges.weight) if part is not None])
    return rows[np.lexsort(rows.T)]


class PerturbedEdgeSource(EdgeSource):
    """Another source's edges under a control. The perturbation is seeded by the image id, not by the batch."""

    def __init__(self, source: EdgeSource, control: Control) -> None:
        self.source = source
        self.control = control
        self.labels = source.labels

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> EdgeSource:
        original = self.source.for_questions(questions, vocabulary).to_table()
        assert isinstance(original, EdgeTable)
        key = original.directory.name, self.control
        directory = get_or_build_cache_entry(CACHE_NAME, key, partial(self._write_table, original))
        perturbed = copy.copy(original)
        perturbed.open_directory(directory)
        perturbed.unchanged_mask = np.load(directory / "unchanged.npy")
        return perturbed

    def _write_table(self, original: EdgeTable, directory: Path) -> None:
        unchanged_mask = np.zeros(len(original.counts), bool)

        def generate_graphs() -> Iterator[EdgeArrays]:
            for entry in range(len(unchanged_mask)):
                image_id, node_count = original.get_graph_info(entry)
                edges = original.gather_edges(np.array([entry]), node_offsets=np.zeros(1, np.int64))
                perturbed = perturb_edges(edges, node_count, self.control, zlib.crc32(image_id.encode()))
                unchanged_mask[entry] = np.array_equal(_sort_edges(edges), _sort_edges(perturbed))
                yield perturbed

        write_table(directory, generate_graphs(), len(unchanged_mask), lambda _: original.labels)
        np.save(directory / "unchanged.npy", unchanged_mask)


class RelabeledEdgeSource(EdgeSource):
    """The edges of `source`, which `for_questions` returned, with each label replaced by `map_label(label)`.

    An edge is removed if its new label is None or is not one of the source's. Type 0 is unchanged.
    """

    def __init__(self, source: EdgeSource, map_label: Callable[[str], str | None]) -> None:
        self.source = source
        for name in ("labels", "edge_channels", "weighted", "computed", "per_question", "nodes"):
            setattr(self, name, getattr(source, name))
        types: dict[str | None, int] = {label: index for index, label in enumerate(source.labels) if index}
        new_types = [types.get(map_label(label), NO_EDGE) for label in source.labels[1:]]
        self._type_map = np.array([0, *new_types, NO_EDGE])  # `NO_EDGE`, which is -1, indexes the last entry

    def gather_edges(self, entries: np.ndarray, node_offsets: np.ndarray) -> EdgeArrays:
        edges = self.source.gather_edges(entries, node_offsets)
        edges.triples[:, 2] = self._type_map[edges.triples[:, 2]]
        return edges.select_rows(np.flatnonzero(edges.triples[:, 2] != NO_EDGE))

    def label_pairs(self, batch: Batch, pairs: Tensor) -> Tensor:
        return torch.from_numpy(self._type_map).to(pairs.device)[self.source.label_pairs(batch, pairs)]
