"""All the pairs within each graph, as dense blocks."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from relvqa.nn.fast import is_cpu_fast_path
from relvqa.utils.packing import Segments

QueryKeyValue = tuple[Tensor, Tensor, Tensor]  # [N, H, D], [M, K, H, D], [M, K, H, D]

_ALIGNMENT = 8  # a GPU's attention kernel copies any mask whose rows do not start at a multiple of this


def get_matmul_dtype(rows: Tensor) -> torch.dtype:
    """The dtype in which blocks are multiplied.

    Blocks differ in shape from batch to batch, and in bf16 a CPU builds and keeps a kernel for each shape.
    """
    return torch.promote_types(rows.dtype, torch.float32) if is_cpu_fast_path(rows) else rows.dtype


def get_masked_score(dtype: torch.dtype) -> float:
    """A large negative score. It is finite, as a whole row may be masked, and adding a score cannot overflow it."""
    return torch.finfo(dtype).min / 2


def to_additive_mask(excluded: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert the boolean `excluded` to a mask that is added to the scores before a softmax."""
    return torch.zeros_like(excluded, dtype=dtype).masked_fill(excluded, get_masked_score(dtype))


@dataclass
class CompleteGraph:
    """Every receiver attends to every sender of its graph. The pairs are the elements of padded blocks.

    Args:
        receivers: The segments of the queries.
        senders: The segments of the keys and values, grouped into the same blocks.
        kinds: K, the number of keys and values for each sender.
        max_senders: Attend only to the first `max_senders` senders of each graph.
    """

    receivers: Segments
    senders: Segments
    kinds: int = 1
    max_senders: int | None = None
    _padding: dict[torch.dtype, list[Tensor]] = field(default_factory=dict, init=False, repr=False)

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The graphs, rows and columns of each block."""
        blocks = zip(self.receivers.blocks, self.senders.blocks, strict=True)
        return [(graphs, rows, columns * self.kinds) for (graphs, rows), (_, columns) in blocks]

    @property
    def block_pairs(self) -> list[int]:
        return [graphs * rows * columns for graphs, rows, columns in self.shapes]

    @property
    def pairs(self) -> int:
        return sum(self.block_pairs)

    def get_pair_index(self, receiver: Tensor, sender: Tensor, kind: Tensor | None = None) -> Tensor:
        """The index of each pair (`receiver`, `sender`) among all P pairs."""
        starts = []
        offset = 0
        for (_, _, columns), pairs in zip(self.shapes, self.block_pairs, strict=True):
            starts.append(torch.arange(offset, offset + pairs, columns, device=receiver.device))
            offset += pairs
        start = torch.cat(starts).index_select(0, self.receivers.slot).index_select(0, receiver)
        index = start.add(self.senders.position.index_select(0, sender), alpha=self.kinds)
        return index if kind is None else index + kind

    def get_endpoints(self) -> tuple[Tensor, Tensor]:
        """The receiver and sender of every pair, padding included."""
        return self._broadcast_to_pairs(self.receivers.row, self.senders.row)

    def get_pair_mask(self) -> Tensor:
        """[P], False for padding."""
        return torch.logical_and(*self._broadcast_to_pairs(self.receivers.mask, self.senders.mask))

    def _broadcast_to_pairs(self, receivers: Tensor, senders: Tensor) -> tuple[Tensor, Tensor]:
        blocks = zip(self.receivers.split_slots(receivers), self.senders.split_slots(senders), strict=True)
        pairs = [torch.broadcast_tensors(left.unsqueeze(2), right.unsqueeze(1)) for left, right in blocks]
        return torch.cat([left.flatten() for left, _ in pairs]), torch.cat([right.flatten() for _, right in pairs])

    def split_blocks(self, pairs: Tensor, dim: int = 0) -> list[Tensor]:
        """[P, H] -> a [graphs, rows, columns, H] tensor for each block; or likewise along another dimension."""
        parts = pairs.split(self.block_pairs, dim)
        return [part.unflatten(dim, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def get_padding_masks(self, dtype: torch.dtype) -> list[Tensor]:
        """For each block, an additive mask [graphs, 1, 1, senders] that excludes the padding."""
        if dtype not in self._padding:
            self._padding[dtype] = []
            for present in self.senders.split_slots(self.senders.mask):
                graphs, width = present.shape
                pad_count = -width % _ALIGNMENT
                aligned = present.new_full((graphs, 1, 1, width + pad_count), get_masked_score(dtype), dtype=dtype)
                block = aligned[..., :width]
                block[:, 0, 0, : self.max_senders].masked_fill_(present[:, : self.max_senders], 0)
                self._padding[dtype].append(block)
        return self._padding[dtype]

    def to_receiver_blocks(self, rows: Tensor) -> list[Tensor]:
        """[N, H, D] -> [H, graphs, rows, D] for each block, ready to be multiplied."""
        return [_move_heads_first(block) for block in self.receivers.to_blocks(rows)]

    def to_sender_blocks(self, rows: Tensor) -> list[Tensor]:
        """[M, H, D] or [M, K, H, D] -> [H, graphs, columns, D] for each block."""
        return [_move_heads_first(block.flatten(1, -3)) for block in self.senders.to_blocks(rows)]

    def from_receiver_blocks(self, blocks: list[Tensor], dtype: torch.dtype) -> Tensor:
        """The inverse of `to_receiver_blocks`. A receiver whose graph has no senders gets zero."""
        slots = [block.permute(1, 2, 0, 3).flatten(0, 1) for block in blocks]
        rows = self.receivers.from_blocks((slots[0] if len(slots) == 1 else torch.cat(slots)).to(dtype))
        if self.senders.has_empty:
            return rows * self.receivers.spread(self.senders.counts > 0).view(-1, 1, 1)
        return rows

    def compute_dot_products(self, query: Tensor, key: Tensor) -> Tensor:
        """query_i . key_j: [P, H]"""
        blocks = zip(self.to_receiver_blocks(query), self.to_sender_blocks(key.to(query.dtype)), strict=True)
        with torch.autocast(query.device.type, enabled=False):
            return torch.cat([(queries @ keys.mT).flatten(1).T for queries, keys in blocks])

    def aggregate_values(self, weight: Tensor, value: Tensor) -> Tensor:
        """sum_j weight_ij value_j: [N, H, D]"""
        blocks = zip(self.split_blocks(weight.to(get_matmul_dtype(value))), self.to_sender_blocks(value), strict=True)
        with torch.autocast(value.device.type, enabled=False):
            outputs = [weights.permute(3, 0, 1, 2).contiguous() @ values for weights, values in blocks]
        return self.from_receiver_blocks(outputs, value.dtype)

    def sum_weights(self, weight: Tensor) -> Tensor:
        """sum_j weight_ij: [N, H]"""
        sums = [block.sum(2).flatten(0, 1) for block in self.split_blocks(weight)]
        return self.receivers.from_blocks(torch.cat(sums))


def _move_heads_first(block: Tensor) -> Tensor:
    """[graphs, width, H, D] -> [H, graphs, width, D], permuted and cast in one copy."""
    return block.permute(2, 0, 1, 3).to(get_matmul_dtype(block), memory_format=torch.contiguous_format, copy=True)
