"""Multimodal factorized bilinear and high-order pooling (Yu et al., ICCV 2017 and TNNLS 2018)."""

from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.nn.fusion.base import Fusion, FusionInput
from relvqa.nn.fusion.bilinear import FactorizedBilinear, ScaledLinear, power_normalize
from relvqa.nn.linear import MLP
from relvqa.nn.pooling import pool


class MFBFusion(Fusion):
    """With mfb = power_normalize(FactorizedBilinear), concatenated over the orders:

        a_gi = softmax_i( MLP(mfb(v_i, q))_g )           J = mfb'( concat_g sum_i a_gi v_i, q )

    Args:
        width: The width of each pooling's output.
        factors: The rank of each output's bilinear form.
        order: The order of the last pooling. MFH's is 2.
        hidden: The width of the MLP.
        glimpses: The number of attention maps.
        normalise: Whether the first pooling has unit norm for each image or for each region.
        gain: Multiplies the scores and the classifier's input, which the normalization leaves small.
        score_dropout: The dropout probability of the MLP's hidden layer.
        dropout: The dropout probability of the question's projections.
    """

    small = {"width": 128, "factors": 3, "hidden": 64, "gain": 10.0}

    def __init__(
        self,
        region_channels: int,
        question_channels: int,
        channels: int,
        *,
        width: int = 1000,
        factors: int = 5,
        order: int = 1,
        hidden: int = 512,
        glimpses: int = 2,
        normalise: Literal["image", "region"] = "image",
        gain: float = 1.0,
        score_dropout: float = 0.0,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.out_channels = order * width
        self.gain = gain
        self.across_regions = normalise == "image"
        self.attention = FactorizedBilinear(region_channels, question_channels, width, factors, 1, dropout)
        self.score = MLP(width, hidden, glimpses, score_dropout)
        self.joint = FactorizedBilinear(glimpses * region_channels, question_channels, width, factors, order, dropout)

    def forward(self, inputs: FusionInput) -> tuple[Tensor, Tensor]:
        regions = inputs.regions
        (pooled,) = self.attention(inputs.x, inputs.question, regions)
        scores = self.score(power_normalize(pooled, regions if self.across_regions else None))
        attended, weight = pool(inputs.x, scores * self.gain, regions)
        orders = self.joint(attended, inputs.question)
        return torch.cat([power_normalize(part) for part in orders], dim=1), weight

    def classifier(self, answers: int, dropout: float) -> nn.Module:
        return ScaledLinear(self.out_channels, answers, self.gain)


class MFHFusion(MFBFusion):
    """MFB whose last pooling is of second order."""

    paper = {"order": 2}
