"""ReGAT's layer for labeled graphs (Li et al., ICCV 2019)."""

from typing import Any

from torch import Tensor

from relvqa.nn.attention.labeled import Edges, LabelledGraph, Side
from relvqa.nn.attention.message_passing import ConvOutput
from relvqa.nn.attention.terms import EdgeTerm, create_optional_parameter, reset_edge_terms
from relvqa.nn.axes import Axes, Axis
from relvqa.nn.conv.inputs import check_edges, prepare_nodes
from relvqa.nn.conv.relation import RelationConv
from relvqa.utils.packing import Segments


class ExplicitRelationConv(RelationConv):
    """Attention over labeled, directed edges: the direction selects the matrices, and the label the biases.

        u_i      = [x_i; q]
        alpha_ij = softmax_j( (U u_i) . (V_dir u_j) / sqrt(out_channels) + c_label + C_dir a_ij + log w_ij )
        out_i    = concat over heads of relu( sum_j w_ij alpha_ij (W_dir u_j + b_label + B_dir a_ij) )

    One softmax covers node i's self-loop, its outgoing edges and its incoming ones, which are the three
    values of `dir`. No self-loop is added, parallel edges all count, and a node without edges gets zero.
    a is `edge_attr`, for which a self-loop counts as outgoing. w is `edge_weight`, and an edge of weight 0 is no edge.

    Args:
        in_channels: The width of x, or -1 to infer it from the first input.
        out_channels: The width of each head.
        question_channels: The width of q, or -1. With 0, the layer ignores the question.
        num_relations: Edge types lie in [0, num_relations), so the self-loop's type 0 counts.
        heads: The number of heads.
        edge_dim: The width of `edge_attr`, if there is one.
        directed: False shares V and W among the directions.
        side: "outgoing" or "incoming" restricts a node's attention to those edges and its self-loop.
        label_bias: False drops b and c.
        scored: False drops the dot product, which leaves a graph convolution.
        max_neighbours: Only the first `max_neighbours` regions of an image send messages, as in the released code.
        weight_norm: Whether U, V and W are weight-normalized.
        activate: False leaves out the ReLU, for a caller that adds other terms first.
        dense: Whether the fast path uses dense blocks or the edge list. By default it uses the cheaper one.

    Shapes:
        x [N, in_channels], edge_index [2, E], edge_type [E], question [B, question_channels], batch [N],
        edge_attr [E, edge_dim], edge_weight [E]
        -> [N, heads * out_channels]
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        question_channels: int,
        num_relations: int,
        heads: int = 16,
        *,
        edge_dim: int | None = None,
        directed: bool = True,
        side: Side = "both",
        label_bias: bool = True,
        scored: bool = True,
        max_neighbours: int | None = None,
        weight_norm: bool = False,
        activate: bool = True,
        dense: bool | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, question_channels, heads, 3 if directed else 1, scored, weight_norm)
        self.num_relations = num_relations
        self.edge_dim = edge_dim
        self.directed = directed
        self.side = side
        self.max_neighbours = max_neighbours
        self.activate = activate
        self.dense = dense
        self.label_score = create_optional_parameter(label_bias, num_relations, heads)
        self.label_value = create_optional_parameter(label_bias, num_relations, heads, out_channels)
        self.attr_score = create_optional_parameter(edge_dim, 2, edge_dim or 0, heads)
        self.attr_value = create_optional_parameter(edge_dim, 2, edge_dim or 0, heads, out_channels)
        reset_edge_terms(self)

    def named_axes(self) -> Axes:
        return dict.fromkeys(("label_score", "label_value"), Axis("labels"))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_edge_terms(self)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        question: Tensor | None = None,
        batch: Tensor | Segments | None = None,
        rows: Tensor | None = None,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> ConvOutput:
        """`rows` lets several graphs share the rows of `x`; see `ConditionedLinear`."""
        if return_attention_weights:
            return self._run_with_pyg_attention(x, edge_index, edge_type, question, batch, rows, edge_attr, edge_weight)
        nodes, question = prepare_nodes(x, question, batch, rows, self.question_channels)
        edges = Edges(edge_index, edge_type, edge_attr, edge_weight)
        check_edges(edges, self.edge_dim, self.num_relations, batch, nodes)

        options: dict[str, Any] = {"dense": self.dense, "max_senders": self.max_neighbours, "side": self.side}
        graph = LabelledGraph(nodes, directed=self.directed, **edges._asdict() | options)
        qkv = self.project_nodes(x, question, nodes, rows)
        score = EdgeTerm(_share_across_sides(self.label_score), self.attr_score)
        message = EdgeTerm(_share_across_sides(self.label_value), self.attr_value)
        out = self.attend_labeled(qkv, graph, score, message).flatten(1)
        return out.relu() if self.activate else out


def _share_across_sides(table: Tensor | None) -> Tensor | None:
    return None if table is None else table.unsqueeze(0)
