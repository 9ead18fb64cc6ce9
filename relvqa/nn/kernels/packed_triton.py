"""The Triton kernels of `packed_ops`, which describes their arguments. Only that module imports this one.

Sizes are read on the device, so one CUDA graph serves every batch. Each program writes only its own elements, so
there are no atomic operations and the results are deterministic.
"""

# Triton treats an annotation as a type of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _load_range(offsets):
    """The start and the length of this program's segment."""
    start = tl.load(offsets + tl.program_id(0))
    return start, (tl.load(offsets + tl.program_id(0) + 1) - start).to(tl.int32)


@triton.jit
def _locate_tile(rows, columns, row_count, column_count, row_stride, column_stride):
    """The element offsets of a tile of a matrix, and the mask of those within the matrix."""
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return rows[:, None] * row_stride + columns[None, :] * column_stride, mask


@triton.jit
def _load_tile(matrix, rows, columns, row_count, column_count, row_stride, column_stride):
    index, mask = _locate_tile(rows, columns, row_count, column_count, row_stride, column_stride)
    return tl.load(matrix + index, mask, other=0.0)


@triton.jit
def compute_products_kernel(
    query, key, out, query_offsets, key_offsets, pair_offsets, query_stride, key_stride, pair_capacity, scale,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (graphs, heads)."""
    head = tl.program_id(1).to(tl.int64)
    query_start, query_count = _load_range(query_offsets)
    key_start, key_count = _load_range(key_offsets)
    query += query_start * query_stride + head * WIDTH
    key += key_start * key_stride + head * WIDTH
    out += head * pair_capacity + tl.load(pair_offsets + tl.program_id(0))
    for first_row in range(0, query_count, BLOCK):
        rows = first_row + tl.arange(0, BLOCK)
        for first_column in range(0, key_count, BLOCK):
            columns = first_column + tl.arange(0, BLOCK)
            products = tl.zeros([BLOCK, BLOCK], tl.float32)
            for first_channel in range(0, WIDTH, BLOCK_WIDTH):
                channels = first_channel + tl.arange(0, BLOCK_WIDTH)
                queries = _load_tile(query, rows, channels, query_count, WIDTH, query_stride, 1)
                keys = _load_tile(key, columns, channels, key_count, WIDTH, key_stride, 1)
                products = tl.dot(queries, tl.trans(keys), products, input_precision=PRECISION)
            index, mask = _locate_tile(rows, columns, query_count, key_count, key_count, 1)
            tl.store(out + index, products * scale, mask)


@triton.jit
def aggregate_values_kernel(
    weight, value, out, out_offsets, value_offsets, pair_offsets, value_stride, out_stride, pair_capacity, scale,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Grid: (graphs, heads, blocks of channels)."""
    head = tl.program_id(1).to(tl.int64)
    channels = tl.program_id(2) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    out_start, out_count = _load_range(out_offsets)
    value_start, value_count = _load_range(value_offsets)
    weight += head * pair_capacity + tl.load(pair_offsets + tl.program_id(0))
    value += value_start * value_stride + head * WIDTH
    out += out_start * out_stride + head * WIDTH
    for first_row in range(0, out_count, BLOCK):
        rows = first_row + tl.arange(0, BLOCK)
        sums = tl.zeros([BLOCK, BLOCK_WIDTH], tl.float32)
        for first_column in range(0, value_count, BLOCK):
            columns = first_column + tl.arange(0, BLOCK)
            if TRANSPOSED:
                weights = _load_tile(weight, rows, columns, out_count, value_count, 1, out_count)
            else:
                weights = _load_tile(weight, rows, columns, out_count, value_count, value_count, 1)
            values = _load_tile(value, columns, channels, value_count, WIDTH, value_stride, 1)
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision=PRECISION)
        index, mask = _locate_tile(rows, channels, out_count, WIDTH, out_stride, 1)
        tl.store(out + index, (sums * scale).to(out.dtype.element_ty), mask)


@triton.jit
def softmax_kernel(
    scores, out, offsets, pair_capacity, HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr
):
    """Grid: (segments,)."""
    start, count = _load_range(offsets)
    heads = tl.arange(0, BLOCK_HEADS).to(tl.int64)
    maximum = tl.full([BLOCK_HEADS], -1e30, tl.float32)  # finite, so that a segment of -inf gives no NaN
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    for first in range(0, count, BLOCK):
        index, mask = _locate_tile(heads, first + tl.arange(0, BLOCK), HEADS, count, pair_capacity, 1)
        tile = tl.load(scores + start + index, mask, other=float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(tile, 1))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(tile - new_maximum[:, None]), 1)
        maximum = new_maximum
    total = tl.where(total == 0, 1.0, total)
    for first in range(0, count, BLOCK):
        index, mask = _locate_tile(heads, first + tl.arange(0, BLOCK), HEADS, count, pair_capacity, 1)
        tile = tl.load(scores + start + index, mask, other=float("-inf"))
        tl.store(out + start + index, tl.exp(tile - maximum[:, None]) / total[:, None], mask)


@triton.jit
def softmax_backward_kernel(
    weight, grad, out, offsets, pair_capacity, HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr
):
    """Grid: (segments,)."""
    start, count = _load_range(offsets)
    heads = tl.arange(0, BLOCK_HEADS).to(tl.int64)
    mean_grad = tl.zeros([BLOCK_HEADS], tl.float32)
    for first in range(0, count, BLOCK):
        index, mask = _locate_tile(heads, first + tl.arange(0, BLOCK), HEADS, count, pair_capacity, 1)
        weights = tl.load(weight + start + index, mask, other=0.0)
        mean_grad += tl.sum(weights * tl.load(grad + start + index, mask, other=0.0), 1)
    for first in range(0, count, BLOCK):
        index, mask = _locate_tile(heads, first + tl.arange(0, BLOCK), HEADS, count, pair_capacity, 1)
        centered = tl.load(grad + start + index, mask, other=0.0) - mean_grad[:, None]
        tl.store(out + start + index, tl.load(weight + start + index, mask, other=0.0) * centered, mask)
