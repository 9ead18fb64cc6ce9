"""Conversion of a packed batch to one PyG `Data` per question."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa.data.batching.batch import PER_EDGE, Batch, Choices
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.question_graph import QuestionGraph
from relvqa.utils.boxes import box_center


class _NodeList(list):
    """A list that a tensor can index, as `RemoveIsolatedNodes` does with every node attribute."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Tensor) and index.dim() == 1:
            return _NodeList(self[position] for position in torch.arange(len(self))[index.cpu()].tolist())
        return super().__getitem__(index)


def unpack_items(loader: BatchLoader, rows: np.ndarray, batch: Batch) -> list[QuestionGraph]:
    """Split `batch`, which `loader` loaded for `rows`. The caller adds `y`, `question_id` and the encoding."""
    columns = _split_nodes(batch) | _split_edges(batch)
    columns["tokens"] = batch.tokens.split(batch.words.counts.tolist())
    if batch.grid is not None and batch.cells is not None:
        columns["cells"] = batch.grid.split(batch.cells.counts.tolist())
    if batch.choices is not None:
        columns |= _split_choices(batch.choices)

    items = []
    for index, row in enumerate(rows.tolist()):
        metadata = loader.get_metadata(row)
        values: dict[str, object] = {key: column[index] for key, column in columns.items()}
        values |= {"image_id": metadata.image_id, "text": metadata.text}
        texts = loader.source.regions.get_text_attributes(int(loader.images[row]))
        values |= {key: _NodeList(column) for key, column in texts.items() if column is not None}
        if loader.source.graph.learned:
            values["grid"] = metadata.grid
        if loader.choices is not None:
            values["choices"] = loader.choices.column.select_rows(np.array([row])).to_list()
        items.append(QuestionGraph(**values))
    return items


def _split_nodes(batch: Batch) -> dict[str, tuple[Tensor, ...]]:
    counts = batch.regions.counts.tolist()
    columns = {"x": batch.x.split(counts)}
    if batch.box is not None:
        columns["box"] = batch.box.split(counts)
        columns["pos"] = box_center(batch.box).split(counts)
        columns["image_size"] = batch.image_size.split(1)
    return columns


def _split_edges(batch: Batch) -> dict[str, tuple[Tensor, ...]]:
    graph_index = batch.regions.batch[batch.edge_index[0]]
    order = graph_index.argsort(stable=True)  # the edges are grouped by edge source, and only then by graph
    counts = torch.bincount(graph_index, minlength=batch.regions.size).tolist()
    columns = {"edge_index": batch.regions.position[batch.edge_index[:, order]].split(counts, dim=1)}
    for key in PER_EDGE:
        if (values := getattr(batch, key)) is not None:
            columns[key] = values[order].split(counts)
    return columns


def _split_choices(choices: Choices) -> dict[str, tuple[Tensor, ...]]:
    counts = choices.segments.counts.tolist()
    lengths = choices.sequences.segments.counts.split(counts)
    columns = {"choice_answer": choices.answer.split(counts), "choice_lengths": lengths}
    columns["choice_tokens"] = choices.tokens.split([int(choice_lengths.sum()) for choice_lengths in lengths])
    if choices.box is not None:
        columns["choice_box"] = choices.box.split(counts)
    return columns
