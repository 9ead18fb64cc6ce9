"""Multimodal Tucker fusion (Ben-younes, Cadène, Cord and Thome, ICCV 2017)."""

from typing import Literal

from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.linear import MLP, Linear
from relvqa.nn.pooling import GlimpseProjections, pool
from relvqa.utils.packing import Segments


class Tucker(nn.Module):
    """sum_{r=1..rank} (M_r q') * (N_r v'),  with q' = dropout(act(W_q q)) and v' = dropout(act(W_v v))

    Args:
        hidden: The width of q' and v'.
        rank: The number of products that are summed.
        activation: The function act.
        dropout: The dropout probability of q' and v'.

    Shapes: x [N, in_channels], question [B, question_channels] -> [N, out_channels].
    Without `regions`, x has one row for each question.
    """

    def __init__(
        self,
        in_channels: int,
        question_channels: int,
        hidden: int,
        out_channels: int,
        rank: int,
        activation: Literal["none", "tanh"] = "none",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        act = nn.Tanh if activation == "tanh" else nn.Identity

        def build_branch(channels: int) -> nn.Module:
            return nn.Sequential(
                Linear(channels, hidden),
                act(),
                Dropout(dropout),
                Linear(hidden, rank * out_channels),
                nn.Unflatten(1, (rank, out_channels)),
            )

        self.region = build_branch(in_channels)
        self.question = build_branch(question_channels)

    def forward(self, x: Tensor, question: Tensor, regions: Segments | None = None) -> Tensor:
        question = self.question(question)
        if regions is not None:
            question = regions.spread(question)
        return (self.region(x) * question).sum(1)


class MutanFusion(Fusion):
    """One `Tucker` block scores the regions, and a second joins the question with the glimpses.

        a_gi = softmax_i( head(tucker(v_i, q))_g )           J = tucker'( concat_g P_g sum_i a_gi v_i, q )

    The defaults are ReGAT's, where the head is 1200 -> 360 -> 512 -> G and P is the identity.

    Args:
        hidden: The width of each block's two projections.
        product: The width of each block's output, and so of J.
        rank: The rank of each block's core.
        glimpses: The number of attention maps.
        glimpse_channels: The width of each P_g. With 0, P is the identity.
        head_channels: The width of the head's first layer. With 0, the head is linear.
        activation: The function after each block's projections.
        dropout: The dropout probability of those projections.
    """

    small = {"hidden": 128, "product": 128, "rank": 3, "head_channels": 0, "dropout": 0.0}

    def __init__(
        self,
        region_channels: int,
        question_channels: int,
        channels: int,
        *,
        hidden: int = 1200,
        product: int = 1200,
        rank: int = 15,
        glimpses: int = 2,
        glimpse_channels: int = 0,
        head_channels: int = 360,
        activation: Literal["none", "tanh"] = "none",
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.out_channels = product

        def build_block(in_channels: int) -> Tucker:
            return Tucker(in_channels, question_channels, hidden, product, rank, activation, dropout)

        self.attention = build_block(region_channels)
        self.head: nn.Module = Linear(product, head_channels or glimpses)
        if head_channels:
            self.head = nn.Sequential(self.head, MLP(head_channels, 512, glimpses))
        self.glimpses: nn.Module = nn.Identity()
        if glimpse_channels:
            self.glimpses = GlimpseProjections(region_channels, glimpse_channels, glimpses)
        self.joint = build_block(glimpses * (glimpse_channels or region_channels))

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        scores = self.head(self.attention(inputs.x, inputs.question, inputs.regions))
        attended, weight = pool(inputs.x, scores, inputs.regions)
        return self.joint(self.glimpses(attended), inputs.question), weight

    def classifier(self, answers: int, dropout: float) -> nn.Module:
        return Linear(self.out_channels, answers)
