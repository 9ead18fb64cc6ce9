"""Bottom-up top-down attention, in its multiplicative form."""

from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.linear import FC, Linear
from relvqa.nn.pooling import pool
from relvqa.utils.packing import Segments


class TopDownAttention(nn.Module):
    """sum_i a_i v_i, with a_i = softmax_i( WN(dropout(FC(v_i) * FC(q))) )

    Args:
        channels: The width of the product.
        dropout: The dropout probability of the product.
        weight_norm: Normalize the three matrices, as in `Linear`.

    Shapes: x [N, region_channels], question [B, question_channels] -> [B, region_channels], a [N, 1]
    """

    def __init__(
        self, region_channels: int, question_channels: int, channels: int, dropout: float, weight_norm: bool = True
    ) -> None:
        super().__init__()
        self.region = FC(region_channels, channels, weight_norm=weight_norm)
        self.question = FC(question_channels, channels, weight_norm=weight_norm)
        self.score = nn.Sequential(Dropout(dropout), Linear(channels, 1, weight_norm=weight_norm))

    def forward(self, x: Tensor, question: Tensor, regions: Segments) -> tuple[Tensor, Tensor]:
        product = self.region(x) * regions.spread(self.question(question))
        return pool(x, self.score(product), regions)


class BUTDFusion(Fusion):
    """J = FC(sum_i a_i v_i) * FC(q), with the a of `TopDownAttention`.

    Args:
        dropout: The dropout probability before the attention scores.
    """

    small = {"dropout": 0.0}

    def __init__(self, region_channels: int, question_channels: int, channels: int, *, dropout: float = 0.2) -> None:
        super().__init__()
        self.out_channels = channels
        self.attention = TopDownAttention(region_channels, question_channels, channels, dropout)
        self.region = FC(region_channels, channels)
        self.question = FC(question_channels, channels)

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        attended, weight = self.attention(inputs.x, inputs.question, inputs.regions)
        return self.region(attended) * self.question(inputs.question), weight
