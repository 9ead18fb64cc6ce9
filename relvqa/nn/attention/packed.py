"""All the pairs within each graph, without padding, on the operators of `relvqa.nn.kernels.packed_ops`."""

import math
from importlib.util import find_spec

import torch
from torch import Tensor

from relvqa.nn.attention.complete import CompleteGraph, QueryKeyValue, to_additive_mask
from relvqa.nn.dropout import dropout
from relvqa.nn.fast import is_fast_path
from relvqa.nn.kernels import packed_ops
from relvqa.utils.packing import Segments
from relvqa.utils.tracing import is_exporting

_KERNEL_DEVICE_TYPE = "cuda" if find_spec("triton") else None
_ALIGNMENT = 16  # cuBLAS is slower on a matrix [H, P] whose rows are not aligned


def create_complete_graph(
    receivers: Segments, senders: Segments, kinds: int = 1, max_senders: int | None = None
) -> CompleteGraph:
    """A `PackedGraph` for segments on a GPU that have a `pair_capacity`, and otherwise a `CompleteGraph`."""
    has_capacity = receivers.pair_capacity > 0 and senders.pair_capacity > 0
    is_enabled = is_fast_path() or (torch.compiler.is_compiling() and not is_exporting())
    is_packed = has_capacity and is_enabled and receivers.counts.device.type == _KERNEL_DEVICE_TYPE
    return (PackedGraph if is_packed else CompleteGraph)(receivers, senders, kinds, max_senders)


class PackedGraph(CompleteGraph):
    """A `CompleteGraph` whose pairs are consecutive, by receiver and then by sender, with all the padding at the end.

    Every shape depends only on the capacities and the numbers of rows, and no method synchronizes with the device.
    The methods for blocks do not apply. A tensor [P, H] is read fastest as the transpose of a contiguous one.
    """

    def __init__(self, receivers: Segments, senders: Segments, kinds: int = 1, max_senders: int | None = None) -> None:
        super().__init__(receivers, senders, kinds, max_senders)
        self.row_count = receivers.batch.shape[0]
        # By the Cauchy-Schwarz inequality, sum(n m) <= sqrt(sum(n^2) sum(m^2)).
        max_pairs = kinds * math.isqrt(receivers.pair_capacity * senders.pair_capacity)
        self._capacity = max_pairs + -max_pairs % _ALIGNMENT
        column_counts = senders.counts * kinds
        self.offsets = packed_ops.compute_pair_offsets(receivers.counts, column_counts)
        self.row_offsets = torch.nn.functional.pad(receivers.spread(column_counts), (1, 0)).cumsum(0)  # [N + 1]
        torch._assert_async(self.row_offsets[-1] <= self._capacity, "the pairs exceed `Segments.pair_capacity`")

    @property
    def pairs(self) -> int:
        return self._capacity

    def get_pair_index(self, receiver: Tensor, sender: Tensor, kind: Tensor | None = None) -> Tensor:
        start = self.row_offsets.index_select(0, receiver)
        index = start.add(self.senders.position.index_select(0, sender), alpha=self.kinds)
        return index if kind is None else index + kind

    def get_endpoints(self) -> tuple[Tensor, Tensor]:
        pair = torch.arange(self.pairs, device=self.offsets.device)
        receiver = torch.searchsorted(self.row_offsets[1:], pair, right=True)
        # Padding cycles through the rows, since a scatter to one row would serialize its atomic operations.
        receiver = receiver.where(receiver < self.row_count, pair % self.row_count)
        shift = self.receivers.spread(self.offsets[1]) - self.row_offsets[:-1]
        return receiver, (pair + shift.index_select(0, receiver)) // self.kinds % self.senders.batch.shape[0]

    def get_pair_mask(self) -> Tensor:
        return torch.arange(self.pairs, device=self.offsets.device) < self.row_offsets[-1]

    def compute_dot_products(self, query: Tensor, key: Tensor) -> Tensor:
        return packed_ops.compute_products(query, key.flatten(0, -3).to(query.dtype), self.offsets, self.pairs, 1.0).T

    def compute_softmax(self, query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
        """softmax_j( query_i . key_j / sqrt(D) + bias_ij ): bias [P, H or 1] -> [P, H]"""
        scale = query.shape[-1] ** -0.5
        scores = packed_ops.compute_products(query, key.flatten(0, -3), self.offsets, self.pairs, scale)
        return packed_ops.softmax_segments(scores if bias is None else scores + bias.T, self.row_offsets).T

    def aggregate_values(self, weight: Tensor, value: Tensor) -> Tensor:
        weight = weight.T.float().contiguous()
        return packed_ops.aggregate_values(weight, value.flatten(0, -3), self.offsets, self.row_count, 1.0, False)

    def sum_weights(self, weight: Tensor) -> Tensor:
        ones = weight.new_ones(self.senders.batch.shape[0], self.kinds, weight.shape[1], 1)
        return self.aggregate_values(weight, ones).squeeze(2)

    def sum_pair_features(self, weight: Tensor, features: Tensor) -> Tensor:
        """sum_j weight_ij features_ij: [P, H] and [P, C] without a gradient -> [N, H, C]"""
        # Each receiver is treated as a graph with one head, in which its pairs are the queries and H is the key count.
        heads = weight.shape[1]
        pair_counts = self.row_offsets.diff()
        offsets = packed_ops.compute_pair_offsets(pair_counts, torch.full_like(pair_counts, heads))
        inputs = weight.reshape(1, -1), features.unsqueeze(1).contiguous()
        sums = packed_ops.aggregate_values(*inputs, offsets, self.row_count * heads, 1.0, True)
        return sums.view(self.row_count, heads, -1)


def attend_packed(qkv: QueryKeyValue, graph: PackedGraph, bias: Tensor | None, drop: float) -> Tensor:
    """The output of `attention`."""
    query, key, value = qkv
    if graph.max_senders is not None:
        excluded = graph.senders.position.index_select(0, graph.get_endpoints()[1]) >= graph.max_senders
        mask = to_additive_mask(excluded, torch.float32).unsqueeze(1)
        bias = mask if bias is None else bias + mask
    weight = graph.compute_softmax(query.to(value.dtype), key.to(value.dtype), bias)
    return graph.aggregate_values(dropout(weight, drop), value)
