"""Selects between a layer's fast path and its plain form. Both compute the same function."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relvqa.utils.tracing import is_func_transformed

_enabled = True


@contextmanager
def plain() -> Iterator[None]:
    """Within this context, every layer runs its plain form: its equation, written with torch's operators."""
    global _enabled
    previous = _enabled
    _enabled = False
    try:
        yield
    finally:
        _enabled = previous


def is_fast_path() -> bool:
    """False inside `plain()`, and wherever torch traces or transforms the code."""
    if not _enabled or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not is_func_transformed()


def is_cpu_fast_path(tensor: torch.Tensor) -> bool:
    """Whether to run a CPU fast path, which may read values and minimizes memory traffic instead of launches."""
    return tensor.is_cpu and is_fast_path()


def get_compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype to which a matrix product would cast `tensor` under the current autocast state."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype
