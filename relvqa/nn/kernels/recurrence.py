"""Fast paths of the recurrent layers: the hidden-state product on the CPU, and cuDNN on a GPU."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relvqa.nn.fast import get_compute_dtype, is_cpu_fast_path
from relvqa.nn.kernels.matmul import compute_weight_gradient, multiply_rows

_RNN_OPTIONS = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": True}


class _DeferredWeightGradient(torch.autograd.Function):
    """The identity on the offsets of all steps. Their gradient gives that of W in a single product."""

    @staticmethod
    def forward(ctx: Any, offsets: Tensor, weight: Tensor, states: list[Tensor]) -> Tensor:
        ctx.states = states  # filled by the steps, after this call
        ctx.save_for_backward(weight)
        return offsets.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if torch.is_grad_enabled() or not ctx.needs_input_grad[1]:
            return grad, None, None
        (weight,) = ctx.saved_tensors
        if not ctx.states:
            return grad, torch.zeros_like(weight), None
        states = torch.cat(ctx.states)
        return grad, compute_weight_gradient(grad[len(grad) - len(states) :], states, weight), None


class _Step(torch.autograd.Function):
    """offset + h W^T. It computes the gradient of W only for a second derivative."""

    @staticmethod
    def forward(ctx: Any, offset: Tensor, state: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(state, weight)
        return multiply_rows(state, weight.T).add_(offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        state, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return grad, grad @ weight, grad.T @ state
        return grad, multiply_rows(grad, weight), None


class StepProducts:
    """offset_t + h W^T, for each time step t in turn.

    Autograd would compute and accumulate a full-size gradient of W at every step. The fast path computes one.

    Args:
        weight: W.
        offsets: The offsets of all steps, in order of time.
        steps: The number of rows in each step.
    """

    def __init__(self, weight: Tensor, offsets: Tensor, steps: Sequence[int]) -> None:
        self.fast_path = is_cpu_fast_path(weight)
        self.weight = weight.to(get_compute_dtype(weight))
        self.states: list[Tensor] = []
        offsets = offsets.to(self.weight.dtype)
        if self.fast_path:
            offsets = _DeferredWeightGradient.apply(offsets, self.weight, self.states)
        self.offsets = offsets.split(list(steps))

    def __call__(self, time: int, state: Tensor | None) -> Tensor:
        """Compute step `time`. Steps must be called once each, in order. The first `state` may be None, for zeros."""
        if state is None:
            return self.offsets[time]
        state = state.to(self.weight.dtype)
        if not self.fast_path:
            return self.offsets[time] + nn.functional.linear(state, self.weight)
        self.states.append(state.detach())
        return _Step.apply(self.offsets[time], state, self.weight)


def run_fused_rnn(cell: str, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The states of a "gru" or an "lstm" from torch's fused kernel: x [B, T, in_channels] -> [B, T, channels]

    `weights` are in torch's order. On a GPU, the saved kernel launches outweigh the cost of the padding.
    """
    initial_state = x.new_zeros(1, len(x), weights[1].shape[1])
    hidden = (initial_state, initial_state) if cell == "lstm" else initial_state
    kernel: Any = torch.lstm if cell == "lstm" else torch.gru
    # Autocast would run cuDNN in float16, whose gradients underflow without a loss scale.
    with torch.autocast(x.device.type, enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # packing them is one small copy
        return kernel(x, hidden, list(weights), train=torch.is_grad_enabled(), **_RNN_OPTIONS)[0]
