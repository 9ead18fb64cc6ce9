"""The signed square root of bilinear pooling, with a third of autograd's elementwise operations."""

from typing import Any

import torch
from torch import Tensor


class SignedRoot(torch.autograd.Function):
    """x / sqrt(|x| + e), whose derivative is r (1 + e r^2) / 2 with r = 1 / sqrt(|x| + e)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        inverse_root = x.abs().add_(epsilon).rsqrt_()
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, inverse_root)
        return x * inverse_root

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, inverse_root = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs r as a function of x
            inverse_root = (x.abs() + ctx.epsilon).rsqrt()
        slope = inverse_root.square().mul_(ctx.epsilon / 2).add_(0.5).mul_(inverse_root)
        return slope.mul_(grad), None
