"""Two ways to pool the outer product of a region and a question, and the normalization that follows both."""

import torch
from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fast import is_fast_path
from relvqa.nn.kernels.contraction import contract_factors, should_contract
from relvqa.nn.kernels.signed_root import SignedRoot
from relvqa.nn.linear import Linear
from relvqa.utils.packing import Segments, promote_to_float32

_EPSILON = 1e-6  # keeps the square root's gradient finite at zero


def power_normalize(x: Tensor, across: Segments | None = None) -> Tensor:
    """l2( sign(x) sqrt|x| ), for each row, or with `across` over all of an image's rows at once."""
    # In bf16 a sum often cancels to exactly 0, where the root's steep slope would dominate every other gradient.
    x = promote_to_float32(x * (x != 0))
    rooted = SignedRoot.apply(x, _EPSILON) if is_fast_path() else x * (x.abs() + _EPSILON).rsqrt()
    squares = (rooted * rooted).sum(1, keepdim=True)
    if across is not None:
        squares = across.spread(across.sum(squares))
    return rooted * (squares + _EPSILON**2).rsqrt()


class CompactBilinear(nn.Module):
    """The count sketch of an outer product, as ifft( fft(sketch(x)) * fft(sketch'(q)) ). Nothing in it is trained.

    The question is passed as `compute_spectrum(question, 1)`, so that it is transformed once for all its regions.

    Shapes: x [N, in_channels], and a spectrum for each row or one for all -> [N, out_channels]
    """

    bucket: Tensor
    sign: Tensor

    def __init__(self, in_channels: int, question_channels: int, out_channels: int) -> None:
        super().__init__()
        self.widths = [in_channels, question_channels]
        self.out_channels = out_channels
        self.register_buffer("bucket", torch.empty(sum(self.widths), dtype=torch.long))
        self.register_buffer("sign", torch.empty(sum(self.widths)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.bucket.random_(self.out_channels)
        self.sign.random_(2).mul_(2).sub_(1)

    def compute_spectrum(self, rows: Tensor, side: int) -> Tensor:
        """fft(sketch(rows)), where `side` is 0 for regions and 1 for questions."""
        signed = promote_to_float32(rows) * self.sign.split(self.widths)[side]
        bucket = self.bucket.split(self.widths)[side].expand_as(signed)
        sketch = signed.new_zeros(len(signed), self.out_channels).scatter_add_(1, bucket, signed)
        return torch.fft.rfft(sketch)

    def forward(self, x: Tensor, question: Tensor) -> Tensor:
        return torch.fft.irfft(self.compute_spectrum(x, 0) * question, self.out_channels)


class FactorizedBilinear(nn.Module):
    """e_j = e_{j-1} * (U_j x) * dropout(V_j q) from e_0 = 1, each then summed over its groups.

    Args:
        factors: The number of groups, each `out_channels` wide, that are summed.
        order: The last j.
        dropout: The dropout probability of V_j q.

    Shapes: x [N, in_channels], question [B, question_channels] -> for j = 1..order, [N, out_channels].
    Without `regions`, x has one row for each question.
    """

    def __init__(
        self,
        in_channels: int,
        question_channels: int,
        out_channels: int,
        factors: int,
        order: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.factors = factors
        self.dropout = Dropout(dropout)
        self.regions = nn.ModuleList(Linear(in_channels, factors * out_channels) for _ in range(order))
        self.questions = nn.ModuleList(Linear(question_channels, factors * out_channels) for _ in range(order))

    def forward(self, x: Tensor, question: Tensor, regions: Segments | None = None) -> list[Tensor]:
        groups = self.factors, -1
        question_factors = [self.dropout(project(question)) for project in self.questions]
        if regions is not None and len(question_factors) == 1:
            first = self.regions[0]
            assert isinstance(first, Linear)
            if should_contract(x, first.weight, self.factors, regions):
                factors = question_factors[0].unflatten(1, groups)
                return [contract_factors(x, first.weight, first.bias, factors, regions)]

        pooled = []
        expanded = None
        for project, factor in zip(self.regions, question_factors, strict=True):
            product = project(x) * (factor if regions is None else regions.spread(factor))
            expanded = product if expanded is None else expanded * product
            pooled.append(expanded.unflatten(1, groups).sum(1))
        return pooled


class ScaledLinear(Linear):
    """W (input_gain x) + b, for inputs of unit norm, from which a plain layer learns slowly."""

    def __init__(self, in_channels: int, out_channels: int, input_gain: float) -> None:
        super().__init__(in_channels, out_channels)
        self.input_gain = input_gain

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.input_gain)
