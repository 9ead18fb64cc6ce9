"""Pooling the rows of each graph by attention."""

import torch
from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.linear import Linear
from relvqa.utils.packing import Segments


def pool(x: Tensor, scores: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """concat_g sum_i softmax_i(scores)_ig x_i

    Shapes: x [N, C], scores [N, G] -> [B, G * C], and the weights [N, G]
    """
    weight = segments.softmax(scores)
    return segments.sum_weighted(x, weight), weight


class AttentionPool(nn.Module):
    """`pool` with scores from a network of the rows themselves.

    Args:
        score: The scoring network, [N, C] -> [N, G].

    Shapes: x [N, C] -> [B, G * C], and the weights [N, G]
    """

    def __init__(self, score: nn.Module) -> None:
        super().__init__()
        self.score = score

    def forward(self, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        return pool(x, self.score(x), segments)


class GuidedAttention(nn.Module):
    """`pool` with scores that depend on a guide g, such as the question.

        additive:  w . tanh(W x_i + W' g)            with `product`:  w . ( tanh(W x_i) * tanh(W' g) )

    Args:
        hidden: The width of the tanh.
        glimpses: The number of attention maps.
        product: Use the second form.
        dropout: The dropout probability before w.

    Shapes: x [N, channels], guide [B, guide_channels] -> [B, glimpses * channels], and the weights [N, glimpses]
    """

    def __init__(
        self,
        channels: int,
        guide_channels: int,
        hidden: int,
        glimpses: int = 1,
        product: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.product = product
        self.row = Linear(channels, hidden)
        self.guide = Linear(guide_channels, hidden)
        self.score = nn.Sequential(Dropout(dropout), Linear(hidden, glimpses))

    def compute_scores(self, x: Tensor, guide: Tensor, segments: Segments) -> Tensor:
        """x may be [..., N, channels], to score several sets of rows under one guide."""
        if self.product:
            return self.score(self.row(x).tanh() * segments.spread(self.guide(guide).tanh()))
        return self.score((self.row(x) + segments.spread(self.guide(guide))).tanh())

    def forward(self, x: Tensor, guide: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        return pool(x, self.compute_scores(x, guide, segments), segments)


class GlimpseProjections(nn.ModuleList):
    """concat_g activation(W_g glimpse_g)

    Args:
        glimpses: The number of glimpses, each with a separate matrix.
        activation: The class of the activation.

    Shapes: [B, glimpses * in_channels] -> [B, glimpses * out_channels]
    """

    def __init__(
        self, in_channels: int, out_channels: int, glimpses: int, activation: type[nn.Module] = nn.Tanh
    ) -> None:
        super().__init__(nn.Sequential(Linear(in_channels, out_channels), activation()) for _ in range(glimpses))

    def forward(self, attended: Tensor) -> Tensor:
        parts = zip(self, attended.chunk(len(self), dim=1), strict=True)
        return torch.cat([project(part) for project, part in parts], dim=1)
