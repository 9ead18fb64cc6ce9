"""Operators on the pairs of rows within each graph, without padding. Triton is imported when the first one runs.

`offsets` [3, B + 1] holds the first query row, the first key row and the first pair of each graph, and then the totals.
Every row belongs to a graph. A graph's pairs form a row-major matrix [queries, keys], and a tensor of pairs is [H, P]
in float32. P is a constant capacity: the elements after the last graph's are never read, and are zero in an output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def compute_pair_offsets(query_counts: Tensor, key_counts: Tensor) -> Tensor:
    """[B] and [B] -> `offsets`"""
    counts = torch.stack([query_counts, key_counts, query_counts * key_counts])
    return torch.nn.functional.pad(counts, (1, 0)).cumsum(1)


@custom_op("relvqa::compute_products", mutates_args=())
def compute_products(query: Tensor, key: Tensor, offsets: Tensor, pair_capacity: int, scale: float) -> Tensor:
    """scale query_i . key_j: [N, H, D] and [M, H, D], of one dtype -> [H, P]"""
    query, key = _make_rows_contiguous(query), _make_rows_contiguous(key)
    out = _allocate_products(query, key, offsets, pair_capacity, scale)
    arguments = query, key, out, *offsets, query.stride(0), key.stride(0), pair_capacity, scale
    _launch_kernel("compute_products_kernel", (offsets.shape[1] - 1, len(out)), arguments, _get_product_options(query))
    return out


@custom_op("relvqa::aggregate_values", mutates_args=())
def aggregate_values(
    weight: Tensor, value: Tensor, offsets: Tensor, row_count: int, scale: float, transposed: bool
) -> Tensor:
    """scale sum_j weight_ij value_j for each query i, or if `transposed`, scale sum_i weight_ij value_i for each key j.

    Shapes: weight [H, P], value [keys or queries, H, D] -> [row_count, H, D], in the dtype of `value`
    """
    weight, value = weight.contiguous(), _make_rows_contiguous(value)
    out = _allocate_sums(weight, value, offsets, row_count, scale, transposed)
    options = _get_product_options(value) | {"TRANSPOSED": transposed}
    grid = offsets.shape[1] - 1, len(weight), -(-value.shape[2] // options["BLOCK_WIDTH"])
    ordered = (offsets[1], offsets[0], offsets[2]) if transposed else offsets
    arguments = weight, value, out, *ordered, value.stride(0), out.stride(0), weight.shape[1], scale
    _launch_kernel("aggregate_values_kernel", grid, arguments, options)
    return out


@custom_op("relvqa::softmax_segments", mutates_args=())
def softmax_segments(scores: Tensor, row_offsets: Tensor) -> Tensor:
    """Softmax over each `scores[h, row_offsets[i] : row_offsets[i + 1]]`. A segment of -inf gets zeros."""
    return _launch_on_segments("softmax_kernel", [scores], row_offsets)


@custom_op("relvqa::softmax_segments_backward", mutates_args=())
def softmax_segments_backward(weight: Tensor, grad: Tensor, row_offsets: Tensor) -> Tensor:
    """The gradient of the scores, from the output `weight` of `softmax_segments` and its gradient `grad`."""
    return _launch_on_segments("softmax_backward_kernel", [weight, grad], row_offsets)


def _launch_on_segments(name: str, inputs: list[Tensor], row_offsets: Tensor) -> Tensor:
    out = _allocate_pairs(inputs[0])
    heads, pair_capacity = out.shape
    arguments = *(tensor.contiguous() for tensor in inputs), out, row_offsets, pair_capacity
    options = {"HEADS": heads, "BLOCK_HEADS": _round_up_to_power_of_2(heads), "BLOCK": 64}
    _launch_kernel(name, (len(row_offsets) - 1,), arguments, options)
    return out


def _launch_kernel(name: str, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    from relvqa.nn.kernels import packed_triton

    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
        getattr(packed_triton, name)[grid](*arguments, **options, num_warps=2, num_stages=1)


def _get_product_options(rows: Tensor) -> dict[str, Any]:
    width = rows.shape[2]
    block_width = min(max(_round_up_to_power_of_2(width), 16), 64)  # `tl.dot` needs at least 16
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return {"WIDTH": width, "BLOCK_WIDTH": block_width, "BLOCK": 32, "PRECISION": precision}


def _round_up_to_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _make_rows_contiguous(rows: Tensor) -> Tensor:
    """Copy `rows` [N, H, D] unless each row is contiguous, as in a slice of a fused projection."""
    if rows.dtype not in _DTYPES:
        raise TypeError(f"the packed kernels take float32, bfloat16 or float16, not {rows.dtype}")
    return rows if rows[:1].is_contiguous() else rows.contiguous()


def _allocate_products(query: Tensor, key: Tensor, offsets: Tensor, pair_capacity: int, scale: float) -> Tensor:
    return query.new_zeros(query.shape[1], pair_capacity, dtype=torch.float32)


def _allocate_sums(weight: Tensor, value: Tensor, offsets: Tensor, row_count: int, *_: Any) -> Tensor:
    return value.new_empty(row_count, *value.shape[1:])


def _allocate_pairs(pairs: Tensor, *_: Any) -> Tensor:
    return pairs.new_zeros(pairs.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[4:]


def _differentiate_products(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    query, key, offsets = ctx.saved_tensors
    (scale,) = ctx.options
    grad = grad.contiguous()
    grad_query = grad_key = None
    if ctx.needs_input_grad[0]:
        grad_query = aggregate_values(grad, key, offsets, query.shape[0], scale, False)
    if ctx.needs_input_grad[1]:
        grad_key = aggregate_values(grad, query, offsets, key.shape[0], scale, True)
    return grad_query, grad_key, None, None, None


def _differentiate_sums(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, value, offsets = ctx.saved_tensors
    scale, transposed = ctx.options
    grad_weight = grad_value = None
    if ctx.needs_input_grad[0]:
        query, key = (value, grad) if transposed else (grad, value)
        grad_weight = compute_products(query, key, offsets, weight.shape[1], scale)
    if ctx.needs_input_grad[1]:
        grad_value = aggregate_values(weight, grad, offsets, value.shape[0], scale, not transposed)
    return grad_weight, grad_value, None, None, None, None


def _save_softmax_output(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


def _differentiate_softmax(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    weight, row_offsets = ctx.saved_tensors
    return softmax_segments_backward(weight, grad, row_offsets), None


compute_products.register_fake(_allocate_products)
aggregate_values.register_fake(_allocate_sums)
softmax_segments.register_fake(_allocate_pairs)
softmax_segments_backward.register_fake(_allocate_pairs)
compute_products.register_autograd(_differentiate_products, setup_context=_save_inputs)
aggregate_values.register_autograd(_differentiate_sums, setup_context=_save_inputs)
softmax_segments.register_autograd(_differentiate_softmax, setup_context=_save_softmax_output)
