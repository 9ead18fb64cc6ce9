"""Collecting the plain data from which `relvqa.explain` draws the figure of one question: its scene and attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa import plugins
from relvqa.data.batching.batch import Batch
from relvqa.data.loading.loader import BatchLoader
from relvqa.evaluation.edge_effects import find_supporting_edges
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.explain.answer_figure import AttentionMaps, Panel
from relvqa.explain.scene import Scene
from relvqa.explain.words import TokenizedQuestion
from relvqa.models import AttentionStep, Output, VQAModel
from relvqa.nn import Attention, CompleteGraph, GraphHeads
from relvqa.utils.boxes import cell_boxes
from relvqa.utils.errors import InputError
from relvqa.vision.photos import PhotoSource


def format_region_names(terms: list[list[str]] | None) -> list[str] | None:
    """Each region's name, after its first attribute that not all regions have: "brown dog"."""
    if terms is None:
        return None
    shared = set.intersection(*(set(row[1:]) for row in terms))
    return [" ".join([term for term in row[1:] if term not in shared][:1] + row[:1]) for row in terms]


def build_scene(loader: BatchLoader, batch: Batch, photo: PhotoSource | None = None) -> Scene:
    """Return the boxes, names and photo of `batch`, which holds the single question of `loader`."""
    regions = loader.source.regions
    node_count = len(batch.regions.batch)
    width, height = batch.image_size[0].tolist()
    if regions.kind == "grid" and batch.box is None:
        boxes = cell_boxes(round(node_count**0.5)).numpy() * [width, height, width, height]
        if len(boxes) != node_count:
            raise InputError(f"{regions.origin}: a figure needs a square grid, got {node_count} cells")
    else:
        regions.require_boxes("a picture")
        assert batch.box is not None
        boxes = batch.box.detach().cpu().numpy()
    names = format_region_names(regions.get_terms(int(loader.images[0])))
    if names is not None and len(names) != node_count:  # a learned builder has changed the nodes
        names = None
    photo = photo or loader.stored_regions.find_photo(int(loader.stored_images[0]))
    return Scene(boxes, (width, height), names, photo, regions.kind == "grid")


def _capture_attention(model: VQAModel, batch: Batch) -> tuple[Output, dict[tuple[str, str], np.ndarray]]:
    """Return the output, and the last attention matrix for each (query, key) pair that includes "words"."""
    counts = {"regions": len(batch.regions.batch), "words": len(batch.tokens)}
    captured: dict[tuple[str, str], Attention] = {}

    def record_attention(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        graph = keywords.get("graph") or arguments[-1]
        if isinstance(graph, CompleteGraph):
            query, key = ("regions" if side is batch.regions else "words" for side in (graph.receivers, graph.senders))
            if "words" in (query, key):
                captured[query, key] = layer.with_attention(*arguments, **keywords)[1]

    layers = [layer for layer in model.modules() if isinstance(layer, GraphHeads)]
    hooks = [layer.register_forward_pre_hook(record_attention, with_kwargs=True) for layer in layers]
    try:
        output = model.forward(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return output, {(q, k): _build_matrix(attention, counts[q], counts[k]) for (q, k), attention in captured.items()}


def _normalize_weights(weights: Tensor) -> np.ndarray:
    weights = weights.float().clamp(min=0)
    return (weights / weights.sum().clamp(min=1e-12)).cpu().numpy()


def _compute_importance(pooled: Tensor | None, cross_attention: np.ndarray | None) -> np.ndarray | None:
    """Return one weight per row: the `pooled` attention, or for mean pooling the mean of `cross_attention`."""
    if pooled is not None:
        return _normalize_weights(pooled.clamp(min=0).float().mean(1))
    return None if cross_attention is None else cross_attention.mean(0)


def _build_matrix(attention: Attention, query_count: int, key_count: int) -> np.ndarray:
    """Return the dense attention matrix [query_count, key_count], averaged over the heads."""
    matrix = np.zeros((query_count, key_count))
    np.add.at(matrix, tuple(attention.edge_index.cpu().numpy()), attention.weight.float().mean(1).cpu().numpy())
    return matrix


def _select_step(output: Output, step: AttentionStep) -> AttentionMaps:
    def select_column(attention: Tensor | None, index: int | None) -> np.ndarray | None:
        return None if attention is None or index is None else _normalize_weights(attention[:, index])

    regions = select_column(output.region_attention, step.region_column)
    return AttentionMaps(regions, select_column(output.word_attention, step.word_column))


@torch.no_grad()
def collect_attention(model: VQAModel, batch: Batch) -> AttentionMaps:
    """Return the attention on `batch`, which holds one question and its graph."""
    batch = model.apply_text_encoder(batch)
    output, matrices = _capture_attention(model, batch)
    return AttentionMaps(
        regions=_compute_importance(output.region_attention, matrices.get(("words", "regions"))),
        words=_compute_importance(output.word_attention, matrices.get(("regions", "words"))),
        steps=[(step.name, _select_step(output, step)) for step in output.steps],
        words_to_words=matrices.get(("words", "words")),
        words_to_regions=matrices.get(("words", "regions")),
    )


@torch.no_grad()
def build_panel(run: LoadedRun, loader: BatchLoader, question: str, photo: PhotoSource | None) -> Panel:
    """Return the figure data of `run` for the single question of `loader`."""
    record = run.record
    title = plugins.get_short_name(record.config.model)
    if record.sizes.graph != "none":
        title += f" (graph: {plugins.get_short_name(record.sizes.graph)})"
    rows = np.zeros(1, np.int64)
    batch = run.model.apply_graph_builder(loader.load_batch(rows)[0])
    batch_with_boxes = run.model.apply_graph_builder(loader.without_box_control().load_batch(rows)[0])
    scene = build_scene(loader, batch_with_boxes, photo)
    tokenized = TokenizedQuestion(question, run.vocabulary.word_pattern)
    edges = find_supporting_edges(run.network, loader, record.labels)
    return Panel(title, scene, tokenized, collect_attention(run.model, batch), edges)
