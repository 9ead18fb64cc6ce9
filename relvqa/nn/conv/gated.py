"""The layer of `multigraph`: message passing in which the question weights the edge labels."""

from typing import Any

import torch
from torch import Tensor, nn

from relvqa.nn.attention.complete import CompleteGraph
from relvqa.nn.attention.labeled import Edges, LabelledGraph
from relvqa.nn.attention.listed import PairList
from relvqa.nn.attention.message_passing import ConvOutput, ExplainablePassing
from relvqa.nn.attention.packed import create_complete_graph
from relvqa.nn.attention.terms import EdgeTerm, create_optional_parameter, reset_matrices
from relvqa.nn.axes import Axes, Axis, declare_output_axis
from relvqa.nn.conv.inputs import check_edges, prepare_nodes
from relvqa.nn.conv.label_sums import sum_label_scores
from relvqa.nn.linear import Linear, linear
from relvqa.utils.packing import Segments, promote_to_float32


class GatedRelationConv(ExplainablePassing):
    """Gated messages between all of an image's regions, with label biases set by the question.

        c_ij  = sum over the edges between i and j of w ( (C_dir q)_label + (C'_dir q) . a )
        b_ij  = sum over the edges between i and j of w ( b_dir,label + B_dir a )
        g_ij  = relevance_j sigmoid( ((S + U) x_i) . ((S + V) x_j) / sqrt(out_channels) + c_ij )
        out_i = concat over heads of sum_j g_ij (W x_j + b_ij) / sqrt(1 + sum_j g_ij)

    `dir` says whether an edge leaves i or enters it. A self-loop does both in c, and only leaves in b.
    a is `edge_attr` and w is `edge_weight`.
    Every pair has a gate, so unlabeled pairs are the implicit graph; several labels on a pair add up.
    Gates are not normalized to one, so the output grows with the number of matching neighbors.
    S is random and fixed. It initializes each gate as a similarity, which weight decay cannot remove.

    Args:
        in_channels: The width of x, or -1 to infer it from the first input.
        out_channels: The width of each head.
        question_channels: The width of q, or -1. With 0, the layer ignores the question.
        num_relations: Edge types lie in [0, num_relations), so the self-loop's type 0 counts.
        heads: The number of heads.
        edge_dim: The width of `edge_attr`, if there is one.
        label_messages: False leaves the labels out of b.

    Shapes:
        x [N, in_channels], edge_index [2, E], edge_type [E], question [B, question_channels], batch [N],
        relevance [N, heads] (1 if omitted), edge_attr [E, edge_dim], edge_weight [E]
        -> [N, heads * out_channels]
    """

    shared: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        question_channels: int,
        num_relations: int,
        heads: int = 4,
        *,
        edge_dim: int | None = None,
        label_messages: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.question_channels = question_channels
        self.heads = heads
        self.num_relations = num_relations
        self.edge_dim = edge_dim
        self.project = Linear(in_channels, 3 * heads * out_channels)
        self.register_buffer("shared", torch.empty(heads * out_channels, 0))
        self._init_similarity()
        self.label_score = Linear(question_channels or 1, (num_relations + (edge_dim or 0)) * 2 * heads)
        self.label_value = create_optional_parameter(label_messages, 2, num_relations, heads, out_channels)
        self.attr_value = create_optional_parameter(edge_dim, 2, edge_dim or 0, heads, out_channels)
        self._reset_messages()

    def named_axes(self) -> Axes:
        scores = declare_output_axis("label_score", Axis("labels", group=2 * self.heads))
        return {**scores, "label_value": Axis("labels", dim=1)}

    def reset_parameters(self) -> None:
        self.project.reset_parameters()
        self._init_similarity()
        self.label_score.reset_parameters()
        self._reset_messages()

    def _init_similarity(self) -> None:
        """Set S from the newly initialized U, and set U and V to zero."""
        if not isinstance(self.project.weight, nn.UninitializedParameter):
            query, key, _ = self.project.weight.detach().chunk(3)
            self.shared = 1.5 * query
            query.zero_()
            key.zero_()

    def _reset_messages(self) -> None:
        if self.label_value is not None:
            nn.init.zeros_(self.label_value)
        reset_matrices(self.attr_value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if isinstance(self.project.weight, nn.UninitializedParameter) and prefix + "shared" in state_dict:
            self.shared = self.shared.new_empty(state_dict[prefix + "shared"].shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        question: Tensor | None = None,
        batch: Tensor | Segments | None = None,
        relevance: Tensor | None = None,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> ConvOutput:
        if return_attention_weights:
            arguments = x, edge_index, edge_type, question, batch, relevance, edge_attr, edge_weight
            return self._run_with_pyg_attention(*arguments)
        question = question if self.question_channels else None
        nodes, question = prepare_nodes(x, question, batch, None, self.label_score.in_features)
        edges = Edges(edge_index, edge_type, edge_attr, edge_weight)
        check_edges(edges, self.edge_dim, self.num_relations, batch, nodes)
        # Without a list of edges, an explainer's mask is for the pairs.
        pair_mask = self.get_pair_mask(nodes) if self.explain and len(edge_type) == 0 else None
        edges = edges.scale_weights(self.get_edge_mask() if pair_mask is None else None)

        query, key, value = self._project_nodes(x)
        table = self.label_score(question).unflatten(1, (-1, 2, self.heads))
        graph: CompleteGraph | PairList
        if self.use_complete_graph(nodes) and pair_mask is None:
            graph = create_complete_graph(nodes, nodes)
        else:
            graph = PairList(nodes, pair_mask)
        dense = self.use_dense_products(nodes)
        if dense:
            product = graph.compute_dot_products(query, key)
        else:
            product = self.edge_updater(torch.stack(graph.get_endpoints()[::-1]), query=query, key=key)
        gate = torch.add(sum_label_scores(table, edges, nodes, graph), product, alpha=self.out_channels**-0.5).sigmoid()
        if relevance is not None:
            gate = gate * promote_to_float32(relevance).index_select(0, graph.get_endpoints()[1])

        if isinstance(graph, CompleteGraph):
            gate = gate * graph.get_pair_mask().unsqueeze(1)
        else:
            gate = gate if pair_mask is None else gate * pair_mask.unsqueeze(1)
            self.record_attention(graph, gate)
        out = graph.aggregate_values(gate, value) if dense else self._propagate_values(value, gate, graph, edges)
        out = self._add_edge_messages(out, gate, graph, edges, nodes)
        return (out * (1 + graph.sum_weights(gate)).rsqrt().unsqueeze(2)).flatten(1)

    def edge_update(self, query_i: Tensor, key_j: Tensor) -> Tensor:
        return promote_to_float32(query_i * key_j).sum(-1)

    def _propagate_values(self, value: Tensor, gate: Tensor, graph: CompleteGraph | PairList, edges: Edges) -> Tensor:
        if self._message_forward_hooks:
            sender, receiver = edges.edge_index
            self._alpha = (gate[graph.get_pair_index(receiver, sender)] if len(sender) else gate).detach()
        return self.propagate(torch.stack(graph.get_endpoints()[::-1]), value=value, gate=gate)

    def message(self, value_j: Tensor, gate: Tensor) -> Tensor:
        return gate.unsqueeze(-1) * value_j

    def _project_nodes(self, x: Tensor) -> tuple[Tensor, ...]:
        """(S + U) x, (S + V) x and W x, each [N, H, D]."""
        if isinstance(self.project.weight, nn.UninitializedParameter):
            self.project(x)  # materializes the weight
            self._init_similarity()
        weight = self.project.weight + torch.cat([self.shared, self.shared, torch.zeros_like(self.shared)])
        projected = linear(x, weight, self.project.bias)
        return projected.unflatten(1, (3, self.heads, -1)).unbind(1)

    def _add_edge_messages(
        self, out: Tensor, gate: Tensor, graph: CompleteGraph | PairList, edges: Edges, nodes: Segments
    ) -> Tensor:
        """out_i + sum_j g_ij b_ij"""
        if self.label_value is None and self.attr_value is None:
            return out
        labeled = LabelledGraph(nodes, directed=False, **edges._asdict())
        edge_gate = gate.index_select(0, graph.get_pair_index(labeled.receiver, labeled.sender))
        weight = edge_gate * labeled.get_pair_weights(gate.dtype)
        return EdgeTerm(self.label_value, self.attr_value).add_messages(out, weight, labeled)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"
