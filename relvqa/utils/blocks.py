"""Grouping graphs of similar size into padded blocks, and moving packed rows into and out of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa.utils.tracing import is_exporting, is_func_transformed

# The cost of one more block, in padded pairs. It is higher on a GPU, because of kernel launches.
_BLOCK_OVERHEAD = 3000
_GPU_BLOCK_OVERHEAD = 150_000


def group_by_size(counts: np.ndarray, device: torch.device | None = None) -> list[np.ndarray]:
    """Partition the graphs into blocks, minimizing the number of padded pairs plus an overhead for each block."""
    overhead = _BLOCK_OVERHEAD if device is None or device.type == "cpu" else _GPU_BLOCK_OVERHEAD
    order = np.argsort(-counts, kind="stable")
    sizes, starts = np.unique(-counts[order].astype(np.int64), return_index=True)
    starts = np.append(starts, len(counts))
    # cost[k] is the minimum for the graphs from the k-th largest size on. Their first group ends at size end[k].
    cost = np.zeros(len(starts), np.int64)
    end = np.full(len(starts), len(sizes))
    for k in reversed(range(len(sizes))):
        candidate_costs = overhead + (starts[k + 1 :] - starts[k]) * sizes[k] ** 2 + cost[k + 1 :]
        end[k] = k + 1 + candidate_costs.argmin()
        cost[k] = candidate_costs.min()
    split_indices = []
    k = end[0]
    while k < len(sizes):
        split_indices.append(starts[k])
        k = end[k]
    return np.split(order, split_indices)


def regroup_rows(rows: Tensor, index: Tensor, inverse: Tensor, row_mask: Tensor | None) -> Tensor:
    """Return `rows[index]`. `inverse` is the inverse of `index`; `row_mask` marks the selected rows (None for all)."""
    if is_func_transformed() or is_exporting():
        return _gather_rows(rows, index)
    return _Regroup.apply(rows, index, inverse, row_mask)


class _Regroup(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, which is several times faster than a scatter.

    The backward pass is made of torch's operators, so it can itself be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor, row_mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse, row_mask)
        return _gather_rows(rows, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, row_mask = ctx.saved_tensors
        grad = _gather_rows(grad.contiguous(), inverse)
        if row_mask is not None:
            grad = grad.mul_(row_mask.view(-1, *[1] * (grad.dim() - 1)))
        return grad, None, None, None


def _gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    if rows.shape[0] == 0:  # the output is all padding
        return rows.new_zeros(index.shape[0], *rows.shape[1:])
    flat = rows.reshape(rows.shape[0], -1)  # strided rows are gathered faster as a matrix
    return flat.index_select(0, index).view(index.shape[0], *rows.shape[1:])
