"""Packed rows: the regions (or words) of a whole batch in one matrix, without padding.

Symbols: B graphs, N rows in total, S slots in the padded blocks. A block holds graphs of similar size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import scatter, softmax

from relvqa.utils.blocks import group_by_size, regroup_rows
from relvqa.utils.ragged import compute_offsets, concat_ranges
from relvqa.utils.tracing import is_eager_cpu

# A graph with this many elements is processed separately: fitting the CPU's cache outweighs the extra calls.
_MIN_ELEMENTS_PER_CALL = 2**16


def map_tensors[T](value: T, function: Any) -> T:
    """Apply `function` to each tensor in a tree of dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: map_tensors(getattr(value, f.name), function) for f in fields(value)})
    return value


def iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in a tree of dataclasses, without the cost of rebuilding it."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for child in vars(value).values():
            yield from iterate_tensors(child)


@dataclass
class Segments:
    """The graph index of each packed row, and its slot in the padded blocks that attention runs on."""

    counts: Tensor  # [B] rows of each graph
    batch: Tensor  # [N] graph of each row
    position: Tensor  # [N] index of each row within its graph
    slot: Tensor  # [N] index of each row within the blocks
    row: Tensor  # [S] row in each slot; 0 for padding
    mask: Tensor  # [S] False for padding
    blocks: tuple[tuple[int, int], ...]  # (graphs, width) of each block
    has_empty: bool = False  # whether some graph has no rows
    pair_capacity: int = 0  # under a `BatchLayout`, a constant upper bound of the sum of squared counts; else 0

    @classmethod
    def from_counts(cls, counts: Any, groups: list[np.ndarray] | None = None, width: int = 1) -> Self:
        """Build from each graph's row count. Two sets of rows can attend to each other if they share `groups`."""
        counts = np.asarray(counts, dtype=np.int64)
        groups = group_by_size(counts) if groups is None else groups
        graphs = [len(group) for group in groups]
        widths = [int(counts[group].max(initial=width)) for group in groups]
        first_slot = compute_offsets(np.repeat(widths, graphs))
        start = np.empty_like(counts)
        start[np.concatenate(groups)] = first_slot[:-1]
        slot = concat_ranges(start, counts)
        row = np.zeros(first_slot[-1], np.int64)
        row[slot] = np.arange(len(slot))
        mask = np.zeros(first_slot[-1], bool)
        mask[slot] = True
        batch = np.repeat(np.arange(len(counts)), counts)
        tensors = map(torch.from_numpy, (counts, batch, slot - start[batch], slot, row, mask))
        blocks = tuple(zip(graphs, widths, strict=True))
        return cls(*tensors, blocks=blocks, has_empty=not counts.all())  # type: ignore[misc, arg-type]

    @classmethod
    def from_uniform_count(cls, graphs: int, rows: int, device: torch.device) -> Self:
        """Build on `device`, with the same number of rows for each graph."""
        index = torch.arange(graphs * rows, device=device)
        counts = torch.full((graphs,), rows, device=device)
        return cls(counts, index // rows, index % rows, index, index, index >= 0, ((graphs, rows),))

    @classmethod
    def from_mask(cls, mask: Tensor, row_count: int) -> Self:
        """Build one block from `mask` [B, width], whose rows start with their True entries, `row_count` in total."""
        graphs, width = mask.shape
        counts = mask.sum(1)
        batch = torch.repeat_interleave(counts, output_size=row_count)
        first = counts.cumsum(0) - counts
        position = torch.arange(row_count, device=mask.device) - first.index_select(0, batch)
        row = (first.unsqueeze(1) + torch.arange(width, device=mask.device)) * mask
        return cls(counts, batch, position, position + batch * width, row.flatten(), mask.flatten(), ((graphs, width),))

    @classmethod
    def from_batch(cls, batch: "Tensor | Segments | None", rows: Tensor, graphs: int) -> "Segments":
        """Build from PyG's `batch` vector, or from None for a single graph. It synchronizes with the device."""
        if isinstance(batch, Segments):
            return batch
        counts = np.array(cls.without_blocks(batch, rows, graphs).counts.tolist(), np.int64)
        return cls.from_counts(counts, group_by_size(counts, rows.device)).to(rows.device)

    @classmethod
    def from_aligned_batches(
        cls, batch: "Tensor | Segments | None", rows: Tensor, word_batch: "Tensor | Segments | None", words: Tensor
    ) -> tuple["Segments", "Segments"]:
        """As `from_batch`, for the nodes and the words of the same graphs, which get the same blocks.

        Two `Segments` are returned unchanged, and must share their groups, as those of a `Batch` do.
        """
        if isinstance(batch, Segments) and isinstance(word_batch, Segments):
            return batch, word_batch
        if isinstance(word_batch, Segments):
            graphs = word_batch.size
        else:
            graphs = 1 if word_batch is None else int(word_batch[-1]) + 1
        counts = np.array(cls.without_blocks(batch, rows, graphs).counts.tolist(), np.int64)
        lengths = cls.without_blocks(word_batch, words, graphs).counts.tolist()
        groups = group_by_size(counts, rows.device)
        return cls.from_counts(counts, groups).to(rows.device), cls.from_counts(lengths, groups).to(rows.device)

    @classmethod
    def without_blocks(cls, batch: "Tensor | Segments | None", rows: Tensor, graphs: int) -> "Segments":
        """As `from_batch`, for operations on edge lists. It uses only torch operators, so it can be exported."""
        if isinstance(batch, Segments):
            return batch
        if batch is None:
            if graphs != 1:
                raise ValueError(f"`question` needs one row per graph: expected 1 without `batch`, got {graphs}")
            batch = torch.zeros(rows.shape[0], dtype=torch.long, device=rows.device)
        elif not torch.compiler.is_compiling():
            _check_batch(batch, len(rows), graphs)
        counts = batch.new_zeros(graphs).index_add(0, batch, torch.ones_like(batch))
        first = (counts.cumsum(0) - counts).index_select(0, batch)
        position = torch.arange(batch.shape[0], device=batch.device) - first
        empty = batch.new_zeros(0)
        return cls(counts, batch, position, slot=empty, row=empty, mask=empty.bool(), blocks=())

    @property
    def size(self) -> int:
        return self.counts.shape[0]

    @property
    def width(self) -> int:
        return max([width for _, width in self.blocks])

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device))

    def _get_dense_index(self, width: int) -> Tensor:
        """[N] the index of each row in a flattened [B, width]."""
        return self.position.add(self.batch, alpha=width)

    def list_pairs(self, total: int | None = None) -> Tensor:
        """[2, P] every ordered pair within each graph, with self-loops, sorted. `total` = P avoids a device sync.

        With a `pair_capacity`, P is that, and the list ends in padding: self-loops that cycle through the rows, since
        a scatter to one row would serialize its atomic operations.
        """
        pair_counts = self.spread(self.counts)
        if self.pair_capacity:
            return self._list_padded_pairs(pair_counts)
        first = torch.repeat_interleave(pair_counts, output_size=total)
        graph_start = torch.arange(pair_counts.shape[0], device=first.device) - self.position
        shift = (pair_counts.cumsum(0) - pair_counts - graph_start).index_select(0, first)
        return torch.stack([first, torch.arange(first.shape[0], device=first.device) - shift])

    def _list_padded_pairs(self, pair_counts: Tensor) -> Tensor:
        ends = pair_counts.cumsum(0)
        index = torch.arange(self.pair_capacity, device=ends.device)
        first = torch.searchsorted(ends, index, right=True).clamp(max=len(ends) - 1)
        second = index - (ends - pair_counts + self.position).index_select(0, first) + first
        return torch.stack([first, second]).where(index < ends[-1], index % len(ends))

    def spread(self, per_graph: Tensor) -> Tensor:
        """[B, ...] -> [N, ...]"""
        return per_graph.index_select(0, self.batch)

    def map_rows(self, function: Callable[..., Tensor], width: int, rows: Tensor, *per_graph: Tensor) -> Tensor:
        """Return `function(rows, *spread(per_graph))`, for a row-wise `function` with `width` hidden channels.

        On a CPU, a wide `function` runs graph by graph, so that its intermediate tensors stay in the cache.
        """
        if not is_eager_cpu(rows) or len(rows) * width < _MIN_ELEMENTS_PER_CALL * self.size:
            return function(rows, *map(self.spread, per_graph))
        return torch.cat(list(map(function, rows.split(self.counts.tolist()), *(part.split(1) for part in per_graph))))

    def sum(self, rows: Tensor) -> Tensor:
        """[N, ...] -> [B, ...], accumulated in at least float32."""
        return scatter(promote_to_float32(rows), self.batch, dim_size=self.size, reduce="sum")

    def sum_weighted(self, rows: Tensor, weight: Tensor) -> Tensor:
        """[N, C] and [N, G] -> [B, G * C]: each graph's rows summed under each column of weights."""
        columns = weight.shape[1]
        if rows.is_cuda and self.size * columns <= rows.shape[1]:
            # One product with a matrix no larger than `rows` moves a fifth of the bytes that a scatter does.
            graph_index = self.batch.view(-1, 1, 1).expand(-1, 1, columns)
            matrix = rows.new_zeros(rows.shape[0], self.size, columns)
            matrix.scatter_(1, graph_index, weight.to(rows.dtype).unsqueeze(1))
            return (matrix.flatten(1).T @ rows).view(self.size, -1)
        sums = [self.sum(column * rows) for column in weight.split(1, dim=1)]
        return sums[0] if columns == 1 else torch.cat(sums, dim=1)

    def mean(self, rows: Tensor) -> Tensor:
        """[N, C] -> [B, C]"""
        return self.sum(rows) / self.counts.clamp(min=1).unsqueeze(1)

    def max(self, rows: Tensor) -> Tensor:
        """[N, C] -> [B, C]"""
        index = self.batch.unsqueeze(1).expand_as(rows)
        return rows.new_full((self.size, rows.shape[1]), -torch.inf).scatter_reduce(0, index, rows, "amax")

    def softmax(self, scores: Tensor) -> Tensor:
        """Softmax over each graph's rows, in at least float32."""
        scores = promote_to_float32(scores)
        if scores.is_cuda and self.blocks:  # padding needs half as many kernels as a scatter
            return self.from_dense(self.to_dense(scores, torch.finfo(scores.dtype).min).softmax(1))
        return softmax(scores, self.batch, num_nodes=self.size)

    def last(self, rows: Tensor) -> Tensor:
        """[N, ...] -> [B, ...]"""
        return rows.index_select(0, self.counts.cumsum(0) - 1)

    def reverse_rows(self, rows: Tensor) -> Tensor:
        """Reverse the order of the rows within each graph."""
        return rows.index_select(0, self.spread(self.counts.cumsum(0)) - 1 - self.position)

    def shift_rows(self, rows: Tensor, by: int) -> Tensor:
        """Replace each row by the row at offset `by` in its graph, or by zeros if that is out of range."""
        source_position = self.position + by
        return rows.roll(-by, 0) * ((source_position >= 0) & (source_position < self.spread(self.counts))).unsqueeze(1)

    def to_dense(self, rows: Tensor, fill: float = 0.0, width: int = 0) -> Tensor:
        """[N, ...] -> [B, width, ...]"""
        if self.width >= width:  # unlike `max`, it keeps the exported shapes simple
            width = self.width
        dense = rows.new_full((self.size * width, *rows.shape[1:]), fill)
        return dense.index_copy(0, self._get_dense_index(width), rows).unflatten(0, (self.size, width))

    def from_dense(self, dense: Tensor) -> Tensor:
        """[B, width, ...] -> [N, ...]"""
        return dense.flatten(0, 1).index_select(0, self._get_dense_index(dense.shape[1]))

    def to_blocks(self, rows: Tensor) -> list[Tensor]:
        """[N, ...] -> a [graphs, width, ...] tensor for each block. Padding repeats a row: mask it."""
        return self.split_slots(regroup_rows(rows, self.row, self.slot, None))

    def from_blocks(self, slots: Tensor) -> Tensor:
        """[S, ...] -> [N, ...]"""
        return regroup_rows(slots, self.slot, self.row, self.mask)

    def split_slots(self, slots: Tensor) -> list[Tensor]:
        """[S, ...] -> a [graphs, width, ...] view for each block."""
        sizes = [graphs * width for graphs, width in self.blocks]
        parts = [slots] if len(sizes) == 1 else slots.split(sizes)  # the gradient of a split is a copy
        return [part.unflatten(0, block) for part, block in zip(parts, self.blocks, strict=True)]


def _check_batch(batch: Tensor, rows: int, graphs: int) -> None:
    if batch.shape != (rows,):
        raise ValueError(f"`batch` must have one entry per node: expected shape [{rows}], got {list(batch.shape)}")
    if (batch.diff() < 0).any():
        raise ValueError("`batch` must be sorted in ascending order, as PyG's DataLoader returns it")
    if rows and batch[-1] >= graphs:
        raise ValueError(f"`question` needs one row per graph: expected {int(batch[-1]) + 1}, got {graphs}")


@dataclass
class Sequences:
    """Packed rows in time-major order, longest sequence first, as a recurrent layer reads them."""

    segments: Segments
    time_major_index: Tensor  # [N] index of each row in the time-major order
    steps: tuple[int, ...]  # the number of active sequences at each time step

    @classmethod
    def from_segments(cls, segments: Segments, static: bool = False) -> Self:
        """With `static`, every sequence takes every step, so that the shapes do not depend on the lengths."""
        counts = segments.counts.numpy()
        rank = np.argsort(np.argsort(-counts, kind="stable"))
        position = segments.position.numpy()
        steps = np.full(segments.width, len(counts)) if static else np.bincount(position)
        time_major_index = compute_offsets(steps)[position] + rank[segments.batch.numpy()]
        return cls(segments, torch.from_numpy(time_major_index), tuple(steps.tolist()))

    @classmethod
    def from_device_segments(cls, segments: Segments) -> Self:
        """Build inside a model's forward pass. It is static if reading the lengths would need a device sync."""
        if is_eager_cpu(segments.counts):
            return cls.from_segments(segments)
        return cls.from_step_count(segments, segments.width)

    @classmethod
    def from_step_count(cls, segments: Segments, step_count: int) -> Self:
        """Every sequence takes `step_count` steps, which must be at least its length."""
        return cls(segments, segments.position * segments.size + segments.batch, (segments.size,) * step_count)

    def sort_by_length(self) -> Tensor:
        """[B] the sequence indices, in their order within a time step."""
        counts = self.segments.counts
        return self.time_major_index.index_select(0, counts.cumsum(0) - counts).argsort()


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Promote `tensor` to at least float32, for softmaxes, sums and losses under autocast."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
