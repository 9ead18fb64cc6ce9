"""The base class of ReGAT's two layers (Li et al., ICCV 2019)."""

from collections.abc import Sequence

from torch import Tensor
from torch_geometric.nn.inits import reset

from relvqa.nn.attention.complete import QueryKeyValue
from relvqa.nn.attention.message_passing import AttentionPassing
from relvqa.nn.kernels.fused_linear import apply_fused, can_fuse
from relvqa.nn.linear import ConditionedLinear
from relvqa.utils.packing import Segments


class RelationConv(AttentionPassing):
    """The projections U, V and W of u_i = [x_i; q]. V and W come in `kinds` copies."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        question_channels: int,
        heads: int,
        kinds: int,
        scored: bool,
        weight_norm: bool,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.kinds = kinds

        def build_projection(copies: int) -> ConditionedLinear:
            return ConditionedLinear(in_channels, question_channels, copies * heads * out_channels, weight_norm)

        self.query = build_projection(1) if scored else None
        self.key = build_projection(kinds) if scored else None
        self.value = build_projection(kinds)

    @property
    def question_channels(self) -> int:
        return 0 if self.value.question is None else self.value.question.in_features

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def project_nodes(self, x: Tensor, question: Tensor, nodes: Segments, rows: Tensor | None) -> QueryKeyValue:
        """U u [N, H, D], and V u and W u [N, kinds, H, D]. Without scores, the first two are zeros of width 1."""
        shape = (self.kinds, self.heads, self.out_channels)
        if self.query is None or self.key is None:
            value = self.value(x, question, nodes, rows).unflatten(1, shape)
            zeros = value.new_zeros(*value.shape[:3], 1)
            return zeros[:, 0], zeros, value
        query, key, value = _project_conditioned([self.query, self.key, self.value], x, question, nodes, rows)
        return query.unflatten(1, shape[1:]), key.unflatten(1, shape), value.unflatten(1, shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"


def _project_conditioned(
    layers: Sequence[ConditionedLinear], x: Tensor, question: Tensor, nodes: Segments, rows: Tensor | None
) -> Sequence[Tensor]:
    """Return each layer's output for the same arguments, from fused products if possible."""
    node_layers = [layer.node for layer in layers]
    question_layers = [layer.question for layer in layers if layer.question is not None]
    if rows is not None or not can_fuse(x, node_layers + question_layers):
        return [layer(x, question, nodes, rows) for layer in layers]
    out = apply_fused(x, node_layers)
    if question_layers:
        out = out + nodes.spread(apply_fused(question, question_layers))
    return out.split([layer.out_features for layer in node_layers], dim=1)
