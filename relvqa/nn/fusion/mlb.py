"""Low-rank bilinear pooling (Kim, On, Lim, Kim, Ha and Zhang, ICLR 2017)."""

from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.linear import Linear
from relvqa.nn.pooling import GlimpseProjections, GuidedAttention


class MLBFusion(Fusion):
    """a_gi = softmax_i( p_g . (tanh(U q) * tanh(V v_i)) )        J = tanh(W q) * concat_g tanh(V_g sum_i a_gi v_i)

    Args:
        hidden: The width of the attention's product, and of each glimpse in J.
        glimpses: The number of attention maps.
        dropout: The dropout probability of the question and of the glimpses.
    """

    small = {"hidden": 128, "dropout": 0.0}

    def __init__(
        self,
        region_channels: int,
        question_channels: int,
        channels: int,
        *,
        hidden: int = 1200,
        glimpses: int = 2,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.out_channels = glimpses * hidden
        self.attention = GuidedAttention(region_channels, question_channels, hidden, glimpses, product=True)
        self.glimpses = GlimpseProjections(region_channels, hidden, glimpses)
        self.question = Linear(question_channels, self.out_channels)
        self.dropout = Dropout(dropout)

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        attended, weight = self.attention(inputs.x, self.dropout(inputs.question), inputs.regions)
        question = self.question(self.dropout(inputs.question)).tanh()
        return question * self.glimpses(self.dropout(attended)), weight

    def classifier(self, answers: int, dropout: float) -> nn.Module:
        return nn.Sequential(Dropout(dropout), Linear(self.out_channels, answers))
