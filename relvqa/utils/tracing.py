"""Whether torch is tracing or transforming the running code."""

import torch


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on the CPU in eager mode, where its values can be read without synchronization."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_func_transformed()


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11, `is_exporting()` is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_func_transformed() -> bool:
    """Whether a `torch.func` transform is active."""
    return torch._C._are_functorch_transforms_active()
