"""Conversion of a PyG batch to the packed batch that models read."""

import copy
import zlib

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data

from relvqa.data.batching.batch import PER_EDGE, Batch, Choices, ExampleMetadata
from relvqa.utils.blocks import group_by_size
from relvqa.utils.errors import InputError
from relvqa.utils.packing import Segments, Sequences, map_tensors

_SEQUENCE_KEYS = {"text", "tokens", "choices", "choice_tokens", "encoded_text", "cells"}


def hash_image_id(image_id: str) -> int:
    return zlib.crc32(image_id.encode()) >> 1


def pack_graphs(
    graphs: GraphBatch,
    tokens: Tensor,
    lengths: Tensor,
    feature_scale: float,
    grid: Tensor | None = None,
    cells: Segments | None = None,
) -> Batch:
    """Pack `graphs` and their `tokens`, with `lengths` tokens per question. This synchronizes with the device."""
    x = graphs.x
    if len(graphs.batch) != len(x):
        raise InputError(f"the batch has {len(x)} rows of x, but {len(graphs.batch)} entries in `batch`")
    counts = np.bincount(graphs.batch.cpu().numpy(), minlength=len(lengths))
    groups = group_by_size(counts, x.device)
    edge_index = x.new_zeros(2, 0, dtype=torch.long) if graphs.edge_index is None else graphs.edge_index
    edge_type = graphs.get("edge_type", (edge_index[0] != edge_index[1]).long())
    batch = Batch(
        features=x if feature_scale == 1 else x * feature_scale,
        rows=None,
        box=graphs.get("box"),
        image_size=graphs.get("image_size", x.new_ones(len(counts), 2)).view(-1, 2).float(),
        regions=Segments.from_counts(counts, groups),
        tokens=tokens,
        sequences=Sequences.from_segments(Segments.from_counts(lengths.cpu().numpy(), groups)),
        edge_index=edge_index,
        edge_type=edge_type,
        grid=grid,
        cells=None if cells is None else Segments.from_counts(cells.counts.cpu().numpy(), groups),
        edge_attr=graphs.edge_attr,
        edge_weight=graphs.edge_weight,
    )
    if batch.edge_attr is not None and batch.edge_attr.dim() == 1:
        batch.edge_attr = batch.edge_attr.unsqueeze(1)
    for name in PER_EDGE:
        if (values := getattr(batch, name)) is not None and len(values) != edge_index.shape[1]:
            raise InputError(f"the batch has {edge_index.shape[1]} edges, but {len(values)} entries in `{name}`")
    return map_tensors(batch, lambda tensor: tensor.to(x.device))


def pack_items(data: Data, feature_scale: float) -> Batch:
    """Pack `data`, an item of a `VQADataset` or a batch of items."""
    graphs = data if isinstance(data, GraphBatch) else GraphBatch.from_data_list([data])
    if missing := [key for key in ("x", "tokens") if key not in graphs]:
        raise InputError(f"the batch has no `{missing[0]}`; make it from the items of a relvqa.VQADataset")
    items = _separate_sequences(graphs)
    for item in items:
        _require_current_tokens(item, "text", "tokens")
        _require_current_tokens(item, "choices", "choice_tokens")
    lengths = torch.tensor([len(item.tokens) for item in items])
    cells = Segments.from_counts(np.array([len(item.cells) for item in items])) if "cells" in graphs else None
    batch = pack_graphs(graphs, graphs.tokens, lengths, feature_scale, graphs.get("cells"), cells)

    nones = [None] * len(lengths)
    image_ids = graphs.get("image_id", [""] * len(lengths))
    grids = graphs.grid.split(1) if "grid" in graphs else nones
    names, texts, terms = (graphs.get(key, nones) for key in ("names", "text", "terms"))
    metadata_rows = zip(image_ids, names, texts, grids, terms, strict=True)
    batch.metadata = [ExampleMetadata(*values) for values in metadata_rows]
    batch.text = graphs.get("text")
    batch.image = torch.tensor([hash_image_id(str(image_id)) for image_id in image_ids], device=batch.features.device)
    if "encoding" in graphs:
        batch.pending_control = graphs.encoding[0].pending_control
    if "choices" in graphs:
        batch.choices = map_tensors(_pack_choices(graphs), lambda tensor: tensor.to(batch.features.device))
    return batch


def _separate_sequences(graphs: GraphBatch) -> list[Data]:
    """Return each graph's `_SEQUENCE_KEYS`, whose lengths `graphs.batch` does not give."""
    subset = copy.copy(graphs)
    for key in set(graphs.keys()) - _SEQUENCE_KEYS:
        del subset[key]
    return subset.to_data_list()


def _require_current_tokens(item: Data, text_key: str, token_key: str) -> None:
    """Reject an `item` whose `text_key` was edited while its `token_key`, which models read, was not."""
    if any(key not in item for key in ("encoded_text", text_key, token_key)):
        return
    original_text = getattr(item.encoded_text, text_key)
    if item[text_key] != original_text and item[token_key].tolist() == getattr(item.encoded_text, token_key):
        raise InputError(
            f"an item's `{text_key}` is {item[text_key]!r}, but its `{token_key}` encode {original_text!r}; set both, "
            "or ask a new question with run.ask(item.image_id, question, choices=...)"
        )


def _pack_choices(graphs: GraphBatch) -> Choices:
    counts = np.array([len(choices) for choices in graphs.choices])
    lengths = graphs.choice_lengths.cpu().numpy()
    return Choices(
        segments=Segments.from_counts(counts, [np.arange(len(counts))]),
        answer=graphs.choice_answer,
        tokens=graphs.choice_tokens,
        sequences=Sequences.from_segments(Segments.from_counts(lengths, [np.arange(len(lengths))])),
        box=graphs.get("choice_box"),
        text=[choice for choices in graphs.choices for choice in choices],
    )
