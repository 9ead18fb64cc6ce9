"""Attention as PyG message passing, and the dispatch to its fast paths."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import OptTensor  # PyG reads the annotations of `message`, and fails on `Tensor | None`

from relvqa.nn.attention.block_attention import block_attention
from relvqa.nn.attention.complete import CompleteGraph, QueryKeyValue
from relvqa.nn.attention.counted_attention import can_count_labels, counted_attention
from relvqa.nn.attention.labeled import LabelledGraph
from relvqa.nn.attention.listed import EdgeGraph
from relvqa.nn.attention.packed import PackedGraph, attend_packed
from relvqa.nn.attention.terms import EdgeTerm
from relvqa.nn.attention.weights import Attention
from relvqa.nn.dropout import dropout
from relvqa.nn.fast import is_fast_path
from relvqa.utils.packing import Segments, promote_to_float32
from relvqa.utils.tracing import is_exporting

Graph = CompleteGraph | EdgeGraph
ConvOutput = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]  # with `return_attention_weights`: out, (edge_index, alpha)


def attention(
    query: Tensor, key: Tensor, value: Tensor, graph: Graph, bias: Tensor | None = None, drop: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Multi-head attention over the pairs of `graph`. It allocates no tensor of size pairs x width.

        alpha_ij = softmax_j( query_i . key_j / sqrt(D) + bias_ij )        out_i = sum_j alpha_ij value_j

    Shapes: query [N, H, D]; key and value [M, H, D] or [M, K, H, D]; bias [P, H].
    Returns out [N, H, D] and alpha [P, H] after dropout, for the pairs of `graph.get_endpoints()`.
    """
    graph = EdgeGraph.from_complete(graph) if isinstance(graph, CompleteGraph) else graph
    scores = promote_to_float32(graph.compute_dot_products(query, key)) * query.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    weight = dropout(graph.softmax_scores(scores), drop)
    return graph.aggregate_values(weight, value), weight


class ExplainablePassing(MessagePassing):
    """A layer that can return its attention weights, and that takes an explainer's edge mask as edge weights."""

    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self.recorded: list[tuple[EdgeGraph, Tensor]] | None = None  # a list only within `_run_recorded`
        self._alpha: Tensor | None = None  # the weight of each input edge, which `AttentionExplainer`'s hook reads

    def with_attention(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Attention]:
        """The output of `forward`, and the attention weights with their edges."""
        out, graph, weight = self._run_recorded(*arguments, **keywords)
        return out, graph.to_attention(weight)

    def _run_with_pyg_attention(self, *arguments: Any) -> ConvOutput:
        out, graph, weight = self._run_recorded(*arguments)
        return out, graph.to_pyg_attention(weight)

    def _run_recorded(self, *arguments: Any, **keywords: Any) -> tuple[Any, EdgeGraph, Tensor]:
        self.recorded = []
        try:
            return self.forward(*arguments, **keywords), *self.recorded[0]
        finally:
            self.recorded = None

    def record_attention(self, graph: EdgeGraph, weight: Tensor) -> None:
        if self.recorded is not None:
            self.recorded.append((graph, weight))

    def use_dense_products(self, nodes: Segments) -> bool:
        """False if the plain form must run: for message hooks, and to compile or export without static blocks."""
        if self._message_forward_hooks or self._message_forward_pre_hooks:
            return False
        return is_fast_path() or (bool(nodes.blocks) and torch.compiler.is_compiling() and not is_exporting())

    def use_complete_graph(self, nodes: Segments) -> bool:
        """Whether all pairs can stay in the blocks of `nodes`, without being listed."""
        return bool(nodes.blocks) and self.recorded is None and self.use_dense_products(nodes)

    def get_edge_mask(self) -> Tensor | None:
        """The edge mask in [0, 1] that `torch_geometric.explain` has set, if any."""
        if not self.explain or self._edge_mask is None:
            return None
        return self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask

    def get_pair_mask(self, nodes: Segments) -> Tensor | None:
        """The edge mask if it covers all pairs. A mask of another length is meant for another layer's edges."""
        mask = self.get_edge_mask()
        return mask if mask is not None and len(mask) == nodes.counts.square().sum() else None

    def explain_message(self, inputs: Tensor, dim_size: int) -> Tensor:
        return inputs  # the mask has already been applied as edge weights


class AttentionPassing(ExplainablePassing):
    """alpha_ij = w_ij softmax_j( query_i . key_j / sqrt(D) + score_ij + log w_ij )
    out_i    = sum_j alpha_ij (value_j + message_ij)
    """

    def attend_listed(
        self, qkv: QueryKeyValue, graph: EdgeGraph, score: OptTensor, message: OptTensor = None, drop: float = 0.0
    ) -> Tensor:
        """Attend over a list of pairs (the plain form): score [P, H], message [P, H, D] -> [N, H, D]"""
        query, key, value = qkv
        edge_index = graph.to_edge_index()
        scores = self.edge_updater(edge_index, query=query, key=key.flatten(0, 1), score=score)
        alpha = dropout(graph.softmax_scores(scores), drop)
        self.record_attention(graph, alpha)
        if self._message_forward_hooks:
            self._alpha = graph.to_pyg_attention(alpha.detach())[1]
        values = value.flatten(0, 1)
        size = (values.shape[0], graph.rows)
        return self.propagate(edge_index, value=values, weight=alpha, term=message, size=size).to(value.dtype)

    def edge_update(self, query_i: Tensor, key_j: Tensor, score: OptTensor) -> Tensor:
        product = promote_to_float32(query_i * key_j).sum(-1) * query_i.shape[-1] ** -0.5
        return product if score is None else product + score

    def message(self, value_j: Tensor, weight: Tensor, term: OptTensor) -> Tensor:
        return weight.unsqueeze(-1) * (value_j if term is None else value_j + term)

    def attend_complete(self, qkv: QueryKeyValue, graph: CompleteGraph, score: OptTensor, drop: float = 0.0) -> Tensor:
        """Attend over all pairs, without listing them. `score` is [P, H]."""
        if self.use_complete_graph(graph.receivers):
            if isinstance(graph, PackedGraph):
                return attend_packed(qkv, graph, score, drop)
            return block_attention(qkv, graph, score, drop)
        return self.attend_dense(qkv, EdgeGraph.from_complete(graph), score, drop)[0]

    def attend_dense(
        self, qkv: QueryKeyValue, graph: EdgeGraph, score: OptTensor, drop: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Attend over a list of pairs with dense products, as `attention` does."""
        out, alpha = attention(*qkv, graph, score, drop)
        self.record_attention(graph, alpha)
        return out, alpha

    def attend_labeled(
        self, qkv: QueryKeyValue, graph: LabelledGraph, score: EdgeTerm, message: EdgeTerm, drop: float = 0.0
    ) -> Tensor:
        """Attend over labeled edges, in the fastest form that supports the arguments."""
        if (mask := self.get_edge_mask()) is not None:
            graph = graph.apply_mask(mask)
        nodes = graph.complete.receivers
        if not (self.use_dense_products(nodes) and graph.is_dense()):
            return self.attend_listed(qkv, graph, score.compute_entries(graph), message.compute_entries(graph), drop)
        if self.use_complete_graph(nodes) and can_count_labels(qkv, graph, score.table):
            return counted_attention(qkv, graph, score.table, message.table, drop)
        out, alpha = self.attend_dense(qkv, graph, score.compute_entries(graph), drop)
        return message.add_messages(out, alpha, graph)
