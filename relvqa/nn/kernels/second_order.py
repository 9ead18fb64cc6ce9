"""Second derivatives through the fast paths.

A hand-written backward pass is not differentiable. Autograd enables grad mode in a backward pass only under
`create_graph=True`, so in that case each fast path differentiates its plain form instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def compute_reference_gradients(
    equation: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor
) -> list[Tensor | None]:
    """Return a differentiable gradient of `equation` for each of its `inputs`, or None where none is required."""
    # Without the aliases, an input that was computed from another would propagate its gradient to that one twice.
    aliases = [value if value is None else value.view_as(value) for value in inputs]
    targets = [alias for alias in aliases if alias is not None and alias.requires_grad]
    out = equation(*aliases)
    gradients = torch.autograd.grad(out, targets, grad.to(out.dtype), create_graph=True, allow_unused=True)
    by_alias = dict(zip(targets, gradients, strict=True))
    return [by_alias.get(alias) for alias in aliases]


class TwiceDifferentiable(torch.autograd.Function):
    """Gives `out`, which equals `equation(*inputs)` but has no second derivative, that of `equation`."""

    @staticmethod
    def forward(ctx: Any, equation: Callable[..., Tensor], out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.equation = equation
        ctx.save_for_backward(*inputs)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, *compute_reference_gradients(ctx.equation, inputs, grad)
        return None, grad, *(None for _ in inputs)
