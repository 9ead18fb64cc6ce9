"""A batch loader for a user's PyG `Data`, which `ask` takes in place of a stored image."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data

from relvqa.data.batching.batch import PER_EDGE
from relvqa.data.edges.base import MAX_LABELS, CompositeEdgeSource, EdgeArrays, EdgeSource
from relvqa.data.edges.builder import check_edges
from relvqa.data.edges.controls import BOX_CONTROLS
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.question_graph import QuestionGraph
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.regions.regions import Regions
from relvqa.data.store import RegionFile
from relvqa.evaluation.item_edits import load_original_item, validate_edits
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.graphs import ImplicitGraph
from relvqa.utils.errors import InputError

_ORIGIN = "the Data"
_FLOAT_KEYS = "x", "box", "pos", "image_size", "cells", "grid"
_OTHER_KEYS = "edge_index", *PER_EDGE, "names", "terms", "encoding"


class _ItemEdgeSource(EdgeSource):
    """The edges of `item`, for every entry."""

    def __init__(self, item: Data, is_learned: bool) -> None:
        self.item = item
        self.learned = is_learned

    def gather_edges(self, entries: np.ndarray, node_offsets: np.ndarray) -> EdgeArrays:
        item = self.item
        triples = torch.column_stack([*item.edge_index, item.edge_type]).numpy()
        features = (item[key].numpy() if key in item else None for key in ("edge_attr", "edge_weight"))
        edges = EdgeArrays(triples, *features).select_rows(np.tile(np.arange(len(triples)), len(entries)))
        edges.triples[:, :2] += np.repeat(node_offsets, len(triples))[:, None]
        return edges


def _copy_inputs(data: Data) -> Data:
    """Return the image's attributes of `data`, detached and on the CPU. Those of its question are omitted."""
    if isinstance(data, GraphBatch):
        raise ValueError("is a batch; give one item, or call run(batch)")
    item = QuestionGraph(**{key: data[key] for key in (*_FLOAT_KEYS, *_OTHER_KEYS) if key in data}).detach().cpu()
    for key in set(_FLOAT_KEYS) & set(item.keys()):
        if not isinstance(item[key], Tensor) or not item[key].isfinite().all():
            raise ValueError(f"`{key}` must be a tensor of finite numbers")
        item[key] = item[key].float()
    return item


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(element, str) for element in value)


def _validate_nodes(item: Data) -> None:
    if "x" not in item or item.x.dim() != 2 or not len(item.x):
        raise ValueError("`x` must be a tensor [regions, channels] with at least one region")
    count = len(item.x)
    if "box" in item and item.box.shape != (count, 4):
        raise ValueError(f"`box` must have the shape [{count}, 4], got {list(item.box.shape)}")
    if "box" in item and ("image_size" not in item or item.image_size.numel() != 2 or item.image_size.min() <= 0):
        raise ValueError("`image_size` must be [[width, height]], with positive values")
    if "names" in item and not (_is_string_list(item.names) and len(item.names) == count):
        raise ValueError(f"`names` must be a list with a string for each of the {count} regions")
    if "terms" in item and not (len(item.terms) == count and all(_is_string_list(row) and row for row in item.terms)):
        raise ValueError(f"`terms` must have a non-empty list of strings for each of the {count} regions")


def _validate_edges(run: LoadedRun, item: Data) -> None:
    """Validate the edges of `item` for the graph of `run`, and add any that an unlabeled graph implies."""
    sizes = run.record.sizes
    reads_edge_list = sizes.num_relations > 0 and run.model.graph_builder is None
    if reads_edge_list and (missing := [key for key in ("edge_index", "edge_type") if key not in item]):
        raise ValueError(f"has no `{missing[0]}`, which the graph {sizes.graph} of {run.description} requires")
    if "edge_index" not in item:
        is_implicit = sizes.graph == "implicit"
        item.edge_index = ImplicitGraph()(item).edge_index if is_implicit else torch.zeros(2, 0, dtype=torch.long)
    check_edges(item, sizes.num_relations or MAX_LABELS)
    if sizes.graph == "none" and item.num_edges:
        raise ValueError(f"has an `edge_index`, and {run.description} reads no edges")
    if sizes.graph == "implicit" and item.edge_index.unique(dim=1).shape[1] != len(item.x) ** 2:
        raise ValueError(f"`edge_index` lacks some pairs, and {run.description} attends over all pairs")


def _create_regions(image_id: str, features: Tensor, **fields: Any) -> Regions:
    fields = {"boxes": None, "sizes": np.ones((1, 2))} | fields
    rows = {"starts": np.zeros(1, np.int64), "counts": np.array([len(features)])}
    return Regions([RegionFile(Path(), [image_id], features=features.numpy(), origin=_ORIGIN, **rows, **fields)], False)


def _create_source(run: LoadedRun, item: Data, image_id: str) -> ImageSource:
    model = run.model
    fields: dict[str, Any] = {"kind": run.record.features, "grid": item.grid.numpy() if "grid" in item else None}
    if "box" in item:
        fields |= {"boxes": item.box.numpy(), "sizes": item.image_size.view(1, 2).numpy()}
    if "names" in item or "terms" in item:
        fields["names"] = TextColumn.from_rows([item.get("names") or [terms[0] for terms in item.terms]])
        fields["terms"] = TextColumn.from_rows(item.terms) if "terms" in item else None
    regions = _create_regions(image_id, item.x, **fields)
    grid = _create_regions(image_id, item.cells, kind="grid") if model.reads_grid else None

    is_learned = model.graph_builder is not None
    reads_edge_list = run.record.sizes.num_relations > 0 or not model.takes_padded_edges
    graph = CompositeEdgeSource([_ItemEdgeSource(item, is_learned)] if reads_edge_list else [])
    if is_learned and run.record.config.control in BOX_CONTROLS:  # any other item already has the control applied
        graph.box_control = run.record.config.control
    return ImageSource(regions, graph, grid, run.record.feature_scale, run.device, lexicon=model.lexicon)


def create_item_loader(run: LoadedRun, data: Data, questions: Questions, original: BatchLoader | None) -> BatchLoader:
    """Return a loader of the single question in `questions` about `data`, which is not modified.

    `original` loads the stored image that `data` came from, if any. The edits are its differences from `data`.
    """
    run.record.task.validate_questions(questions)
    try:
        item = _copy_inputs(data)
        _validate_nodes(item)
        _validate_edges(run, item)
        run.model.pack_pyg_batch(copy.copy(item).update({"tokens": torch.ones(1, dtype=torch.long)}))  # validates it
        if original is not None:
            validate_edits(run, item, load_original_item(original))
    except ValueError as error:
        raise InputError(f"{_ORIGIN}: {error}") from error
    loader = BatchLoader(questions, run.vocabulary, _create_source(run, item, questions.images.table[0]))
    run.model.precompute_text_states(loader)
    return loader
