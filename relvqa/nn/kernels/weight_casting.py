"""Casting and normalizing all of a model's weights at once, on a GPU.

A GPU step is bound by kernel launches. Autocast launches 4 for each linear layer, and weight normalization 16.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relvqa.nn.fast import get_compute_dtype, is_fast_path
from relvqa.nn.kernels.matmul import normalize_weight
from relvqa.nn.kernels.second_order import compute_reference_gradients

_ROW_WIDTH = 1024

# Each layer's W and b, within `cast_weights`.
_operands: dict[nn.Module, tuple[Tensor, Tensor | None]] = {}


def _cast_tensors(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


class _Cast(torch.autograd.Function):
    """Casts float32 tensors to `dtype`, with one kernel in the forward pass and one in the backward pass."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # a layer that did not run gets no gradient
        return tuple(_cast_tensors(list(tensors), dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, *grads  # autograd casts them
        cast = iter(_cast_tensors([grad for grad in grads if grad is not None], torch.float32))
        return None, *(None if grad is None else next(cast) for grad in grads)


class _RowLayout:
    """A layout of several matrices in rows of one width, for one kernel to process. Each matrix starts a new row."""

    def __init__(self, shapes: tuple[torch.Size, ...], device: torch.device) -> None:
        self.shapes = shapes
        self.counts = [math.ceil(shape.numel() / _ROW_WIDTH) for shape in shapes]
        self.matrix_index = torch.repeat_interleave(torch.tensor(self.counts)).to(device, non_blocking=True)

    def pack_matrices(self, matrices: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """[rows, width], with zeros for a matrix that is None."""
        rows = torch.zeros(len(self.matrix_index), _ROW_WIDTH, dtype=dtype, device=self.matrix_index.device)
        views = [view for view, matrix in zip(self.unpack_matrices(rows), matrices, strict=True) if matrix is not None]
        if views:
            torch._foreach_copy_(views, [matrix for matrix in matrices if matrix is not None])
        return rows

    def unpack_matrices(self, rows: Tensor) -> list[Tensor]:
        parts = zip(rows.split(self.counts), self.shapes, strict=True)
        return [part.view(-1)[: shape.numel()].view(shape) for part, shape in parts]

    def expand_to_rows(self, per_matrix: Tensor) -> Tensor:
        """[matrices] -> [rows, 1]"""
        return per_matrix.index_select(0, self.matrix_index).unsqueeze(1)

    def compute_inner_products(self, a: Tensor, b: Tensor) -> Tensor:
        """[matrices], in float32."""
        per_row = torch.bmm(a.unsqueeze(1), b.unsqueeze(2)).view(-1).float()
        return per_row.new_zeros(len(self.shapes)).index_add_(0, self.matrix_index, per_row)


_get_row_layout = cache(_RowLayout)


class _Normalize(torch.autograd.Function):
    """`normalize_weight` in `dtype`, for float32 parameters given as M_1, g_1, M_2, g_2, ..."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        matrices = parameters[0::2]
        ctx.layout = layout = _get_row_layout(tuple(matrix.shape for matrix in matrices), matrices[0].device)
        norms = torch.stack(torch._foreach_norm(matrices))
        scales = layout.expand_to_rows(torch.stack(parameters[1::2]) / norms)
        rows = layout.pack_matrices(matrices, dtype)
        ctx.save_for_backward(rows, norms, scales, *parameters)
        return tuple(layout.unpack_matrices(torch.mul(rows, scales, out=torch.empty_like(rows))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, norms, scales, *parameters = ctx.saved_tensors
        results: list[Tensor | None] = [None]
        if torch.is_grad_enabled():
            for grad, *pair in zip(grads, parameters[0::2], parameters[1::2], strict=True):
                results += [None, None] if grad is None else compute_reference_gradients(normalize_weight, pair, grad)
            return tuple(results)

        layout = ctx.layout
        grad_rows = layout.pack_matrices(grads, rows.dtype)
        grad_gains = layout.compute_inner_products(grad_rows, rows) / norms  # the component along M
        grad_rows.addcmul_(rows, layout.expand_to_rows(grad_gains / norms), value=-1)
        for grad, *pair in zip(grads, layout.unpack_matrices(grad_rows * scales), grad_gains, strict=True):
            results += [None, None] if grad is None else pair
        return tuple(results)


def _is_trainable_on_gpu(weight: Tensor) -> bool:
    """False also for a lazy parameter, and for a weight that a hook or a parametrization computes."""
    if not isinstance(weight, nn.Parameter) or is_lazy(weight):
        return False
    return weight.is_cuda and weight.requires_grad and weight.dtype == torch.float32


class CastableLinear(nn.Linear):
    """A linear layer whose parameters `cast_weights` casts. With a `gain`, its weight is normalized."""

    gain: Tensor | None


class AutocastLayerNorm(nn.LayerNorm):
    """A `LayerNorm` that keeps autocast's precision within `cast_weights`.

    On a GPU autocast gives its output in float32, so a residual stream moves three times the bytes, and is cast
    before every product. The kernel computes its statistics in float32 either way.
    """

    gain = None

    def forward(self, x: Tensor) -> Tensor:
        operands = get_cast_operands(self)
        if operands is None:
            return super().forward(x)
        weight, bias = operands
        with torch.autocast("cuda", enabled=False):
            return nn.functional.layer_norm(x.to(weight.dtype), self.normalized_shape, weight, bias, self.eps)


def get_cast_operands(layer: CastableLinear | AutocastLayerNorm) -> tuple[Tensor, Tensor | None] | None:
    """Return W and b if `cast_weights` has cast them to the current autocast dtype, and otherwise None."""
    operands = _operands.get(layer) if is_fast_path() else None
    if operands is None or operands[0].dtype != get_compute_dtype(layer.weight):
        return None
    return operands


def _cast_values(tensors: dict[Any, Any], dtype: torch.dtype) -> dict[Any, Any]:
    if not tensors or dtype == torch.float32:
        return tensors
    return dict(zip(tensors, _Cast.apply(dtype, *tensors.values()), strict=True))


def _compute_operands(model: nn.Module) -> dict[nn.Module, tuple[Tensor, Tensor | None]]:
    candidates = (layer for layer in model.modules() if isinstance(layer, CastableLinear | AutocastLayerNorm))
    layers = [layer for layer in candidates if _is_trainable_on_gpu(layer.weight)]
    if not layers:
        return {}
    dtype = get_compute_dtype(layers[0].weight)
    weights = _cast_values({layer: layer.weight for layer in layers if layer.gain is None}, dtype)
    biases = _cast_values({layer: layer.bias for layer in layers if layer.bias is not None}, dtype)
    with_gain = [layer for layer in layers if layer.gain is not None]
    if with_gain:
        parameters = [parameter for layer in with_gain for parameter in (layer.weight, layer.gain)]
        weights.update(zip(with_gain, _Normalize.apply(dtype, *parameters), strict=True))
    return {layer: (weights[layer], biases.get(layer)) for layer in layers}


@contextmanager
def cast_weights(model: nn.Module) -> Iterator[None]:
    """Within this context, a model's linear layers and norms use weights that were cast and normalized together.

    Enter it inside autocast and around one forward pass. On the CPU and under `torch.compile` it does nothing.
    """
    operands = _compute_operands(model) if is_fast_path() else {}
    _operands.update(operands)
    try:
        yield
    finally:
        for layer in operands:
            _operands.pop(layer, None)
