"""Applying a PyG transform to labeled edges. PyG treats `edge_type` as a number, and adds it up when it coalesces."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import Compose

from relvqa.data.edges.alignment import has_stale_types, realign_edge_values
from relvqa.data.question_graph import update_terms

Transform = Callable[[Data], Data]

_TRACE_KEY = "edge_source_types"


def flatten_transform(transform: Any) -> Iterator[Any]:
    """Yield the steps of a `Compose`, at any depth, or else `transform` itself."""
    if isinstance(transform, Compose):
        for step in transform.transforms:
            yield from flatten_transform(step)
    else:
        yield transform


def get_transform_labels(transform: Any) -> list[str]:
    """Return the `labels` of `transform` or of its last step that has any."""
    steps = [transform, *reversed(list(flatten_transform(transform)))]
    return list(next(filter(None, (getattr(step, "labels", ()) for step in steps)), ()))


def apply_transform_step(step: Transform, data: Data, has_labels: bool) -> Data:
    """Return `step(data)`, with no edge that was merged from several into a type that none of them had.

    The edges carry their types one-hot during the call. PyG reduces that attribute along with `edge_type`, so each
    row then counts the types of the edges that were merged into one.

    Args:
        has_labels: Such an edge raises `ValueError`. Without labels it gets the largest of the merged types.
    """
    edge_type = data.get("edge_type")
    if not isinstance(edge_type, Tensor) or edge_type.dim() != 1 or not len(edge_type):
        return step(data)
    source_types = edge_type.unique()
    data[_TRACE_KEY] = initial_trace = (edge_type[:, None] == source_types).float()
    try:
        result = step(data)
        trace = result.pop(_TRACE_KEY, None) if isinstance(result, Data) else None
    finally:
        data.pop(_TRACE_KEY, None)
    if trace is None or trace is initial_trace or len(trace) != len(result.get("edge_type", ())):
        return result

    source_mask = trace > 0
    merged_mask = (trace.sum(1) > 1) | (source_mask.sum(1) > 1)
    has_source_type = ((result.edge_type[:, None] == source_types) & source_mask).any(1)
    invalid_mask = merged_mask & ~has_source_type
    if has_labels and invalid_mask.any():
        edge = int(invalid_mask.nonzero()[0])
        merged_types = source_types.repeat_interleave(trace[edge].ceil().long())
        raise ValueError(
            f"{step} merged edges of the types {merged_types.tolist()} into one of type {int(result.edge_type[edge])}; "
            "keep them as separate edges"
        )
    result.edge_type = torch.where(invalid_mask, (source_types * source_mask).amax(1), result.edge_type)
    return result


def transform_item(transform: Transform, item: Data, has_labels: bool) -> Data:
    """Apply `transform` to an item of a `VQADataset`. Raise `ValueError` if it invalidates the item's `edge_type`.

    Args:
        has_labels: Whether the item's types are labels. Otherwise they only mark self-loops, and are recomputed.
    """
    aligned = copy.copy(item)  # the last result whose types belong to its edges
    original = Data(names=list(item.get("names", ())))
    original.terms = [list(row) for row in item.get("terms", ())] or None
    for step in flatten_transform(transform):
        item = apply_transform_step(step, item, has_labels)
        if not isinstance(item, Data):
            raise ValueError(f"returned {type(item).__name__}; a transform returns its Data")
        realign_edge_values(item, aligned)
        if not has_stale_types(item, aligned):
            aligned = copy.copy(item)
        has_labels |= bool(get_transform_labels(step))
    update_terms(item, original)
    if has_stale_types(item, aligned):
        if has_labels:
            raise ValueError("changed the edges, but not their `edge_type`")
        item.edge_type = (item.edge_index[0] != item.edge_index[1]).long()
    return item
