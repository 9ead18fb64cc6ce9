"""Attention over an explicit list of (receiver, sender) pairs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch_geometric.utils import scatter, softmax

from relvqa.nn.attention.complete import CompleteGraph, get_masked_score
from relvqa.nn.attention.weights import Attention
from relvqa.utils.packing import Segments


@dataclass(eq=False, repr=False)
class EdgeGraph:
    """A list of pairs. Duplicate pairs stay distinct, and a receiver without a pair gets no message.

    Args:
        complete: The graph that contains the pairs. Products run on its dense blocks. If its rows have no blocks,
            as in a small batch, they run on one matrix [N, N * K] for each head, which needs no padding.
        receiver: [P]
        sender: [P]
        present: [P], False for a padding entry.
        kind: [P], the index of each pair's key and value among the K of its sender.
        weight: [P], above 0 where present.
    """

    complete: CompleteGraph
    receiver: Tensor
    sender: Tensor
    present: Tensor
    kind: Tensor | None = None
    weight: Tensor | None = None

    def __post_init__(self) -> None:
        self.rows = self.complete.receivers.batch.shape[0]
        self.has_blocks = len(self.complete.receivers.blocks) > 0
        self._cell: Tensor | None = None

    @classmethod
    def from_complete(cls, complete: CompleteGraph) -> Self:
        """List the pairs of `complete` in the order of its blocks, padding included."""
        receiver, sender = complete.get_endpoints()
        present = complete.get_pair_mask()
        if complete.max_senders is not None:
            present = present & (complete.senders.position.index_select(0, sender) < complete.max_senders)
        graph = cls(complete, receiver, sender, present)
        graph._cell = torch.arange(complete.pairs, device=receiver.device)
        return graph

    @property
    def cell_count(self) -> int:
        """The number of elements of the dense products, for each head."""
        return self.complete.pairs if self.has_blocks else self.rows**2 * self.complete.kinds

    @property
    def cell(self) -> Tensor:
        """[P] the index of each pair in the dense products."""
        if self._cell is None and self.has_blocks:
            self._cell = self.complete.get_pair_index(self.receiver, self.sender, self.kind)
        elif self._cell is None:
            self._cell = self._get_key_rows().add(self.receiver, alpha=self.rows * self.complete.kinds)
        return self._cell

    def _get_key_rows(self) -> Tensor:
        """[P] each pair's row in the keys, flattened to [M * K, H, D]."""
        return self.sender if self.kind is None else self.kind.add(self.sender, alpha=self.complete.kinds)

    def get_endpoints(self) -> tuple[Tensor, Tensor]:
        return self.receiver, self.sender

    def to_edge_index(self) -> Tensor:
        """[2, P] in PyG's order: from a row of the flattened keys to a receiver."""
        return torch.stack([self._get_key_rows(), self.receiver])

    def compute_dot_products(self, query: Tensor, key: Tensor) -> Tensor:
        """query_i . key_j: [P, H]"""
        if self.has_blocks:
            return self.complete.compute_dot_products(query, key).index_select(0, self.cell)
        products = torch.bmm(query.transpose(0, 1), key.flatten(0, -3).permute(1, 2, 0))
        return products.flatten(1).gather(1, self.cell.expand(len(products), -1)).T

    def get_pair_weights(self, dtype: torch.dtype) -> Tensor:
        """[P, 1] each pair's weight w: 0 if it is absent, and else 1 unless weights were given."""
        weight = self.present if self.weight is None else self.weight * self.present
        return weight.to(dtype).unsqueeze(1)

    def softmax_scores(self, scores: Tensor) -> Tensor:
        """w_ij softmax_j( scores_ij + log w_ij )"""
        weight = self.get_pair_weights(scores.dtype)
        absent = ~self.present.unsqueeze(1)
        if self.weight is not None:
            scores = scores + weight.masked_fill(absent, 1).log()
        scores = scores.masked_fill(absent, get_masked_score(scores.dtype))
        return softmax(scores, self.receiver, num_nodes=self.rows) * weight

    def aggregate_values(self, weight: Tensor, value: Tensor) -> Tensor:
        """sum_j weight_ij value_j: [N, H, D]"""
        if self.has_blocks:
            return self.complete.aggregate_values(scatter(weight, self.cell, dim_size=self.cell_count), value)
        values = value.flatten(0, -3).transpose(0, 1)
        matrices = scatter(weight.T.to(value.dtype), self.cell, dim=1, dim_size=self.cell_count)
        return torch.bmm(matrices.view(len(values), self.rows, values.shape[1]), values).transpose(0, 1)

    def sum_weights(self, weight: Tensor) -> Tensor:
        """sum_j weight_ij: [N, H]"""
        return scatter(weight, self.receiver, dim_size=self.rows)

    def to_attention(self, weight: Tensor) -> Attention:
        return Attention(torch.stack([self.receiver, self.sender])[:, self.present], weight[self.present])

    def to_pyg_attention(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`edge_index` [2, P] from sender to receiver, and `weight`, which is 0 for an absent pair."""
        return torch.stack([self.sender, self.receiver]), weight


class PairList(EdgeGraph):
    """Every ordered pair within each graph, listed. It needs no blocks.

    Args:
        nodes: The segments of the nodes.
        weight: [P], non-negative, for the edges of `nodes.list_pairs()`, whose first row holds the senders.
        max_senders: Only the first `max_senders` nodes of each graph send messages.
    """

    def __init__(self, nodes: Segments, weight: Tensor | None = None, max_senders: int | None = None) -> None:
        sender, receiver = nodes.list_pairs().unbind(0)
        present = torch.ones_like(sender, dtype=torch.bool) if weight is None else weight > 0
        if max_senders is not None:
            present = present & (nodes.position.index_select(0, sender) < max_senders)
        super().__init__(CompleteGraph(nodes, nodes), receiver, sender, present, weight=weight)
        self._is_masked = weight is not None or max_senders is not None
        self._first_pair: Tensor | None = None

    @property
    def pairs(self) -> int:
        return self.sender.shape[0]

    def softmax_scores(self, scores: Tensor) -> Tensor:
        if self._is_masked:
            return super().softmax_scores(scores)
        return softmax(scores, self.receiver, num_nodes=self.rows)

    def get_pair_index(self, receiver: Tensor, sender: Tensor) -> Tensor:
        """The index of each pair (`receiver`, `sender`) in the list."""
        nodes = self.complete.receivers
        if self._first_pair is None:
            pair_counts = nodes.spread(nodes.counts)
            self._first_pair = pair_counts.cumsum(0) - pair_counts
        return self._first_pair.index_select(0, sender) + nodes.position.index_select(0, receiver)
