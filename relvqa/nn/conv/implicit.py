"""ReGAT's layer for the implicit graph (Li et al., ICCV 2019)."""

from torch import Tensor

from relvqa.nn.attention.listed import PairList
from relvqa.nn.attention.message_passing import ConvOutput
from relvqa.nn.attention.packed import create_complete_graph
from relvqa.nn.conv.box_bias import BoxBias
from relvqa.nn.conv.inputs import prepare_nodes
from relvqa.nn.conv.relation import RelationConv
from relvqa.utils.packing import Segments


class ImplicitRelationConv(RelationConv):
    """Attention over every pair of an image's regions, biased by their relative geometry.

        u_i      = [x_i; q]
        alpha_ij = softmax_j( (U u_i) . (V u_j) / sqrt(out_channels) + log max(w . e_ij, 1e-6) )
        out_i    = concat over heads of relu( sum_j alpha_ij W u_j )

    `e_ij` is the sinusoidal embedding of `BoxBias`. An explainer's edge mask applies if it has an entry for each
    edge of `ImplicitGraph`, where the edge j -> i carries the message from j to i.

    Args:
        in_channels: The width of x, or -1 to infer it from the first input.
        out_channels: The width of each head.
        question_channels: The width of q, or -1. With 0, the layer ignores the question.
        heads: The number of heads.
        box_bias: False drops the geometric term.
        scored: False drops the dot product, which leaves a graph convolution.
        max_neighbours: Only the first `max_neighbours` regions of an image send messages, as in the released code.
        weight_norm: Whether U, V and W are weight-normalized.
        activate: False leaves out the ReLU, for a caller that adds other terms first.

    Shapes:
        x [N, in_channels], box [N, 4] (xyxy, pixels), question [B, question_channels], batch [N]
        -> [N, heads * out_channels]
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        question_channels: int,
        heads: int = 16,
        *,
        box_bias: bool = True,
        scored: bool = True,
        max_neighbours: int | None = None,
        weight_norm: bool = False,
        activate: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, question_channels, heads, 1, scored, weight_norm)
        self.max_neighbours = max_neighbours
        self.activate = activate
        self.needs_boxes = box_bias
        self.box_bias = BoxBias(heads) if box_bias else None

    def forward(
        self,
        x: Tensor,
        box: Tensor | None,
        question: Tensor | None = None,
        batch: Tensor | Segments | None = None,
        rows: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> ConvOutput:
        """`rows` lets several graphs share the rows of `x`; see `ConditionedLinear`."""
        if return_attention_weights:
            return self._run_with_pyg_attention(x, box, question, batch, rows)
        nodes, question = prepare_nodes(x, question, batch, rows, self.question_channels)
        if self.box_bias is not None and (box is None or box.shape != (nodes.batch.shape[0], 4)):
            actual = None if box is None else list(box.shape)
            raise ValueError(f"`box` must be [{len(nodes.batch)}, 4], one (x1, y1, x2, y2) per node, not {actual}")
        qkv = self.project_nodes(x, question, nodes, rows)
        mask = self.get_pair_mask(nodes)
        if self.use_complete_graph(nodes) and mask is None:
            graph = create_complete_graph(nodes, nodes, max_senders=self.max_neighbours)
            bias = None if self.box_bias is None else self.box_bias(box, graph)
            out = self.attend_complete(qkv, graph, bias)
        else:
            pairs = PairList(nodes, mask, self.max_neighbours)
            bias = None if self.box_bias is None else self.box_bias(box, pairs)
            dense = self.use_dense_products(nodes)
            out = self.attend_dense(qkv, pairs, bias)[0] if dense else self.attend_listed(qkv, pairs, bias)
        out = out.flatten(1)
        return out.relu() if self.activate else out
