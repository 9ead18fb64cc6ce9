"""Dropout, with a fast path for the CPU, where random number generation dominates its cost."""

import numpy as np
import torch
from torch import Tensor, nn

from relvqa.nn.fast import is_cpu_fast_path

_RANDOM_LEVELS = 2**16  # each 64-bit random number serves four elements


def _sample_mask(x: Tensor, p: float) -> Tensor:
    """Return a tensor like `x` that is 0 with probability `p` (to within 2^-16), and otherwise 1 / (1 - p)."""
    # NumPy's generator is faster than torch's. It is seeded from torch's, so torch.manual_seed determines the mask.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    samples = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
    keep_mask = samples >= min(round(p * _RANDOM_LEVELS), _RANDOM_LEVELS - 1)
    mask = torch.from_numpy(keep_mask.view(np.uint8)).view(x.shape)  # torch converts bytes faster than bools
    return mask.to(x.dtype).mul_(1 / (1 - p))


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and divide the rest by 1 - p."""
    if p == 0:
        return x
    if is_cpu_fast_path(x):
        return x * _sample_mask(x, p)
    return nn.functional.dropout(x, p)


class Dropout(nn.Module):
    """`dropout` in training, and the identity in evaluation.

    Args:
        p: The probability that an element is dropped.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {p}")
        self.p = p

    @property
    def rate(self) -> float:
        """`p` in training, and 0 in evaluation."""
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate)

    def extra_repr(self) -> str:
        return f"p={self.p}"
