"""Matrix products on the CPU, in a small, fixed set of shapes.

oneDNN runs the bf16 products, and builds and keeps a kernel for each shape that is new to it. Every batch has
different numbers of regions and words, so a product's rows are padded with zeros, which changes no result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relvqa.nn.fast import get_compute_dtype, is_cpu_fast_path
from relvqa.nn.kernels.second_order import compute_reference_gradients
from relvqa.utils.packing import promote_to_float32

_CPU = torch.cpu.get_capabilities()
# torch's float32 products go to MKL, which leaves the AVX-512 units of AMD's processors unused.
_PREFER_ONEDNN = bool(
    _CPU.get("avx512_f") and "AMD" in _CPU.get("cpu_name", "") and torch.backends.mkldnn.is_available()
)
_MIN_ONEDNN_MULTIPLICATIONS = 2**24  # multiplications in a float32 product
_MIN_ROW_STEP = 8
# Replaces a scale of zero, by which the gain's gradient would be divided.
_MIN_SCALE = 1e-20


def round_row_count(rows: int) -> int:
    """Round `rows` up to one of a fixed set of counts. It adds 2% on average at 400 rows, and about 1% at 2,000.

    A batch's row count varies by about its square root. Steps of that size leave about 15 shapes at any batch size.
    """
    step = max(_MIN_ROW_STEP, 2 ** (rows.bit_length() // 2))
    return -(-rows // step) * step


def _uses_onednn(rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return _PREFER_ONEDNN and round_row_count(rows) * weight.numel() >= _MIN_ONEDNN_MULTIPLICATIONS
    return dtype in (torch.bfloat16, torch.float16)


def _pad_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Cast `x` to the dtype of `weight`, and pad its rows with zeros if their product runs on oneDNN."""
    rows = round_row_count(len(x)) if _uses_onednn(len(x), weight, weight.dtype) else len(x)
    if rows == len(x):
        return x.to(weight.dtype).contiguous()
    padded = weight.new_empty(rows, x.shape[1])
    padded[: len(x)] = x
    padded[len(x) :] = 0
    return padded


def _truncate_rows(padded: Tensor, rows: int) -> Tensor:
    """Truncate `padded` without a copy. Autograd would forbid in-place changes to a view from a custom function."""
    return padded.resize_(rows, padded.shape[1])


def _multiply_matrices(left: Tensor, right: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """scale * left @ right + bias"""
    if left.dtype == torch.float32 and _uses_onednn(len(left), right, left.dtype):
        if scale == 1:
            return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
        out = _multiply_matrices(left, right, 1).mul_(scale)
        return out if bias is None else out.add_(bias)
    if bias is None:
        return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)
    return torch.addmm(bias, left, right, alpha=scale)


def multiply_rows(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix, outside autograd."""
    return _truncate_rows(_multiply_matrices(_pad_rows(x, matrix), matrix, 1), len(x))


def compute_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, scale: float = 1) -> Tensor:
    """scale * grad^T x, outside autograd."""
    grad = _pad_rows(grad, weight)
    x = _pad_rows(x, weight)
    if weight.dtype == torch.float32 and _uses_onednn(len(x), weight, weight.dtype):
        out = torch.ops.aten.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]
        return out if scale == 1 else out.mul_(scale)
    return torch.addmm(x.new_empty(()), grad.T, x, beta=0, alpha=scale)


def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """The sum of a * b, in one pass."""
    return torch.dot(a.reshape(-1), b.reshape(-1))


def normalize_weight(weight: Tensor, gain: Tensor) -> Tensor:
    """gain * weight / ||weight||_F"""
    return weight * (gain / torch.linalg.vector_norm(weight))


def _compute_plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gain: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight if gain is None else normalize_weight(weight, gain), bias)


class _Affine(torch.autograd.Function):
    """x W^T + b. With a gain g, W is g M / ||M||, and that scale is folded into the products.

    Weight normalization through autograd traverses M a dozen times, which for a few rows costs more than the products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gain: Tensor | None) -> Tensor:
        ctx.scale = 1.0
        if gain is not None:
            ctx.norm = float(compute_inner_product(weight, weight)) ** 0.5 or 1.0
            ctx.scale = float(gain) / ctx.norm or _MIN_SCALE
        cast = weight.to(get_compute_dtype(weight))
        padded = _pad_rows(x, cast)
        ctx.save_for_backward(cast, padded, x, weight, bias, gain)
        out = _multiply_matrices(padded, cast.T, ctx.scale, None if bias is None else bias.to(cast.dtype))
        return _truncate_rows(out, len(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cast, padded, x, weight, bias, gain = ctx.saved_tensors
        if torch.is_grad_enabled():
            with torch.autocast("cpu", cast.dtype, enabled=cast.dtype.itemsize == 2):
                return tuple(compute_reference_gradients(_compute_plain_linear, (x, weight, bias, gain), grad))

        needs_x, needs_weight, needs_bias, needs_gain = ctx.needs_input_grad
        grad_x = grad_weight = grad_bias = grad_gain = None
        grad = _pad_rows(grad, cast)
        if needs_x:
            grad_x = _truncate_rows(_multiply_matrices(grad, cast, ctx.scale), len(x))
        if needs_bias:
            grad_bias = grad.sum(0)
        if needs_weight or needs_gain:
            grad_weight = compute_weight_gradient(grad, padded, cast, ctx.scale).to(weight.dtype)
            if gain is not None:  # the component along M is the gain's gradient
                radial_grad = float(compute_inner_product(grad_weight, weight)) / ctx.norm
                grad_weight.add_(weight, alpha=-radial_grad / ctx.norm)
                grad_gain = gain.new_tensor(radial_grad / ctx.scale)
        return grad_x, grad_weight, grad_bias, grad_gain


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gain: Tensor | None = None) -> Tensor:
    """x W^T + b, for an `x` whose row count varies between batches. With a `gain`, W is `normalize_weight`'s."""
    if not (is_cpu_fast_path(x) and _should_use_affine(x, weight, gain)):
        return _compute_plain_linear(x, weight, bias, gain)
    if x.dim() == 2:
        return _Affine.apply(x, weight, bias, gain)
    return _Affine.apply(x.reshape(-1, x.shape[-1]), weight, bias, gain).view(*x.shape[:-1], -1)


def _should_use_affine(x: Tensor, weight: Tensor, gain: Tensor | None) -> bool:
    dtype = get_compute_dtype(weight)
    if get_compute_dtype(x) != dtype or x.shape[-1] != weight.shape[1] or not x.numel():
        return False  # torch's operator reports a mismatched input
    return gain is not None or _uses_onednn(x.shape[:-1].numel(), weight, dtype)


def apply_on_padded_rows(layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `layers(x)` for row-wise `layers`, padding the rows once instead of in each of the wider hidden layers."""
    if not (is_cpu_fast_path(x) and x.dim() == 2 and get_compute_dtype(x).itemsize == 2):
        return layers(x)
    pad_count = round_row_count(len(x)) - len(x)
    return layers(torch.nn.functional.pad(x.to(get_compute_dtype(x)), (0, 0, 0, pad_count)))[: len(x)]


def cast_block_operand(block: Tensor) -> Tensor:
    """Cast `block` as `multiply_blocks` does: on the CPU to float32, which needs no new kernel for a new shape."""
    return promote_to_float32(block) if is_cpu_fast_path(block) else block


def multiply_blocks(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for small blocks that differ in several dimensions from batch to batch."""
    right = cast_block_operand(right)
    if not is_cpu_fast_path(right):
        return left.to(right.dtype) @ right
    with torch.autocast("cpu", enabled=False):
        return left.to(right.dtype) @ right
