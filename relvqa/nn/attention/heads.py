"""Transformer-style attention between packed rows, over a complete or a labeled graph."""

from torch import Tensor

from relvqa.nn.attention.complete import CompleteGraph
from relvqa.nn.attention.labeled import LabelledGraph
from relvqa.nn.attention.message_passing import AttentionPassing
from relvqa.nn.attention.terms import EdgeTerm, create_optional_parameter, reset_edge_terms
from relvqa.nn.axes import Axes, Axis
from relvqa.nn.dropout import Dropout


class GraphHeads(AttentionPassing):
    """In each head, with the heads then concatenated:

        alpha_ij = softmax_j( query_i . key_j / sqrt(head width) + c_ij )
        out_i    = sum_j alpha_ij (value_j + b_ij)

    On a `CompleteGraph`, c and b are zero. On a `LabelledGraph`, they are learned for each label and direction, plus
    a linear map of `edge_attr` for each direction, and `edge_weight` acts as in `ExplicitRelationConv`.

    Args:
        heads: The number of heads.
        dropout: The dropout probability of the attention weights.
        num_relations: The number of edge types, if the graph is labeled.
        channels: The width C of the values. Without it there is no b.
        edge_dim: The width of `edge_attr`, if the graph has it.

    Shapes: query [N, C], key and value [M, C] -> [N, C]
    """

    def __init__(
        self, heads: int, dropout: float = 0.0, num_relations: int = 0, channels: int = 0, edge_dim: int | None = None
    ) -> None:
        super().__init__()
        self.heads = heads
        self.num_relations = num_relations
        self.edge_dim = edge_dim
        self.dropout = Dropout(dropout)
        width = channels // heads
        self.label_score = create_optional_parameter(num_relations, 2, num_relations, heads)
        self.label_value = create_optional_parameter(num_relations and width, 2, num_relations, heads, width)
        self.attr_score = create_optional_parameter(edge_dim, 2, edge_dim or 0, heads)
        self.attr_value = create_optional_parameter(edge_dim and width, 2, edge_dim or 0, heads, width)
        self.reset_parameters()

    def named_axes(self) -> Axes:
        return dict.fromkeys(("label_score", "label_value"), Axis("labels", dim=1))

    def reset_parameters(self) -> None:
        reset_edge_terms(self)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, graph: CompleteGraph | LabelledGraph) -> Tensor:
        query = query.unflatten(1, (self.heads, -1))
        key = key.unflatten(1, (1, self.heads, -1))
        value = value.unflatten(1, (1, self.heads, -1))
        if isinstance(graph, CompleteGraph):
            return self.attend_complete((query, key, value), graph, None, self.dropout.rate).flatten(1)
        graph.edges.check_attributes(self.edge_dim)
        score = EdgeTerm(self.label_score, self.attr_score)
        message = EdgeTerm(self.label_value, self.attr_value)
        return self.attend_labeled((query, key, value), graph, score, message, self.dropout.rate).flatten(1)
