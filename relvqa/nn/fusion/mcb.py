"""Multimodal compact bilinear pooling (Fukui, Park, Yang, Rohrbach, Darrell and Rohrbach, EMNLP 2016)."""

from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.fusion.bilinear import CompactBilinear, ScaledLinear, power_normalize
from relvqa.nn.linear import MLP
from relvqa.nn.pooling import pool


class MCBFusion(Fusion):
    """With mcb = dropout(power_normalize(CompactBilinear)):

        a_gi = softmax_i( MLP(mcb(v_i, q))_g )           J = mcb'( concat_g sum_i a_gi v_i, q )

    Args:
        width: The width of both sketches, and of J.
        hidden: The width of the MLP.
        glimpses: The number of attention maps.
        gain: Multiplies the scores and the classifier's input, which the normalization leaves small.
        dropout: The dropout probability of each pooling's output.
    """

    small = {"width": 512, "hidden": 64, "gain": 10.0}

    def __init__(
        self,
        region_channels: int,
        question_channels: int,
        channels: int,
        *,
        width: int = 16_000,
        hidden: int = 512,
        glimpses: int = 2,
        gain: float = 1.0,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.out_channels = width
        self.gain = gain
        self.dropout = Dropout(dropout)
        self.attention = CompactBilinear(region_channels, question_channels, width)
        self.score = MLP(width, hidden, glimpses)
        self.joint = CompactBilinear(glimpses * region_channels, question_channels, width)

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        def pool_regions(x: Tensor, spectrum: Tensor) -> Tensor:
            return self.dropout(power_normalize(self.attention(x, spectrum)))

        spectrum = self.attention.compute_spectrum(inputs.question, 1)
        pooled = inputs.regions.map_rows(pool_regions, self.out_channels, inputs.x, spectrum)
        attended, weight = pool(inputs.x, self.score(pooled) * self.gain, inputs.regions)
        joint = self.joint(attended, self.joint.compute_spectrum(inputs.question, 1))
        return self.dropout(power_normalize(joint)), weight

    def classifier(self, answers: int, dropout: float) -> nn.Module:
        return ScaledLinear(self.out_channels, answers, self.gain)
