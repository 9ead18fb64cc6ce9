"""Fast paths for three of torch's optimizers. Their states are the same as torch's."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_CHUNK_SIZE = 2**17  # elements per tensor, so that all tensors of an update fit in the CPU's cache
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_MUON_MOMENTUM = 0.95

Group = dict[str, Any]


class ElementwiseOptimizer(torch.optim.Optimizer):
    """An optimizer whose update is a sequence of elementwise operations on weights, gradients and moments.

    On a GPU, each operation covers all parameters. On a CPU, all operations run on one cache-sized chunk at a time.
    """

    moments: tuple[str, ...]

    def update(self, group: Group, step: float, weights: list[Tensor], grads: list[Tensor], *moments: Any) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None, scale: Tensor | None = None) -> Any:
        """Update the parameters with their gradients times `scale`. This overwrites the gradients."""
        for group in self.param_groups:
            by_step = defaultdict(list)  # a parameter that once had no gradient has a lower step count
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self._advance_state(parameter)
                    tensors = [parameter, parameter.grad, *(state[name] for name in self.moments)]
                    by_step[float(state["step"])].append(tensors)
            for step, tensor_lists in by_step.items():
                for weights, grads, *moments in _split_chunks(tensor_lists):
                    if scale is not None:
                        torch._foreach_mul_(grads, scale)
                    if group["weight_decay"]:
                        torch._foreach_add_(grads, weights, alpha=group["weight_decay"])
                    self.update(group, step, weights, grads, *moments)

    def _advance_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state.update({name: torch.zeros_like(parameter) for name in self.moments}, step=torch.zeros(()))
        state["step"] += 1
        return state


def _split_chunks(tensor_lists: list[list[Tensor]]) -> list[list[list[Tensor]]]:
    """Regroup each parameter's [weight, gradient, *moments] into each chunk's [weights, gradients, *moments]."""
    if not tensor_lists[0][0].is_cpu:
        return [[list(tensors) for tensors in zip(*tensor_lists, strict=True)]]
    chunks = []
    for tensors in tensor_lists:
        if all(tensor.is_contiguous() for tensor in tensors):
            slices = zip(*(tensor.view(-1).split(_CHUNK_SIZE) for tensor in tensors), strict=True)
            chunks += [[[tensor] for tensor in chunk] for chunk in slices]
        else:
            chunks.append([[tensor] for tensor in tensors])
    return chunks


class Adamax(ElementwiseOptimizer, torch.optim.Adamax):
    moments = "exp_avg", "exp_inf"

    def update(self, group: Group, step: float, weights: list[Tensor], grads: list[Tensor], *moments: Any) -> None:
        beta1, beta2 = group["betas"]
        means, infinity_norms = moments
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_abs_(grads)
        torch._foreach_add_(grads, group["eps"])
        torch._foreach_mul_(infinity_norms, beta2)
        torch._foreach_maximum_(infinity_norms, grads)
        torch._foreach_addcdiv_(weights, means, infinity_norms, value=-group["lr"] / (1 - beta1**step))


class RMSprop(ElementwiseOptimizer, torch.optim.RMSprop):
    moments = ("square_avg",)

    def update(self, group: Group, step: float, weights: list[Tensor], grads: list[Tensor], *moments: Any) -> None:
        (squares,) = moments
        torch._foreach_mul_(squares, group["alpha"])
        torch._foreach_addcmul_(squares, grads, grads, value=1 - group["alpha"])
        # MKL's square root is many times slower at zero, where the rows of unused words are.
        roots = torch._foreach_clamp_min(squares, 1e-36)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_addcdiv_(weights, grads, roots, value=-group["lr"])


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [count, rows, columns] close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum (Jordan et al., 2024) for the groups marked `hidden`, and AdamW for the rest.

    torch's Muon always computes in bf16, which processors without those instructions emulate many times slower.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Fused AdamW skips a step that overflowed by itself. The hidden matrices need the GradScaler to skip it.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        hidden_grads = {}
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if group["hidden"] and weight.grad is not None:
                    by_shape[weight.shape].append(weight)
                    hidden_grads[weight] = weight.grad
            for weights in by_shape.values():
                self._update_matrices(group, weights)
        super().step()
        for weight, grad in hidden_grads.items():  # a captured step reuses these tensors
            weight.grad = grad

    def _update_matrices(self, group: Group, weights: list[Any]) -> None:
        """Update `weights` of one shape together, and clear their gradients so that AdamW skips them."""
        grads = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
            if not self.state[weight]:  # AdamW requires `step` in every state that it loads
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - _MUON_MOMENTUM)
        torch._foreach_lerp_(grads, momenta, _MUON_MOMENTUM)
        update_scale = 0.2 * max(weights[0].shape) ** 0.5  # matches AdamW's update RMS, so that both share `lr`
        updates = _orthogonalize_matrices(torch.stack(grads)).contiguous().mul_(group["lr"] * update_scale)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates.unbind())
