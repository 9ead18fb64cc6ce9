"""CUDA graphs. A capture records the device's operations and changes no value; a replay repeats them in place."""

import sys
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simulated_cuda.tensor import CudaTensor, state, tensors_in


def _is_inside_fused_kernel():
    frame = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "simulated_cuda.kernels":
        frame = frame.f_back
    return frame is not None


def _list_written_tensors(op, args, kwargs):
    values = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return tensors_in([values.get(argument.name) for argument in op._schema.arguments if argument.is_write])


def _get_host(tensor):
    return tensor.host if isinstance(tensor, CudaTensor) else tensor


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []  # each written tensor, with its previous values

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        written = map(_get_host, _list_written_tensors(op, args, kwargs))
        previous_values = [(tensor.detach(), tensor.clone()) for tensor in written]
        out = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return out
        on_device = any(isinstance(tensor, CudaTensor) for tensor in tensors_in((args, kwargs, out)))
        if on_device or _is_inside_fused_kernel():
            # A kernel holds the value of a host tensor, and the address of a device tensor.
            def freeze_argument(tensor):
                return tensor.clone() if on_device and not isinstance(tensor, CudaTensor) else tensor.detach()

            arguments = tree_map_only(torch.Tensor, freeze_argument, (args, kwargs))
            outputs = [] if previous_values else [_get_host(tensor).detach() for tensor in tensors_in(out)]
            self.operations.append((op, *arguments, outputs))
            self.overwritten += previous_values
        return out


class CUDAGraph:
    @torch.enable_grad()  # or the CPU's LSTM would not fill the workspace that its backward pass reads
    def replay(self):
        for op, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=False):
                output.data.copy_(_get_host(value))


@contextmanager
def capture_graph(graph, **_):
    refused_waits = state.refuse_waits
    state.refuse_waits = True
    try:
        with _Recorder() as recorder:
            yield
    finally:
        state.refuse_waits = refused_waits
    for tensor, values in reversed(recorder.overwritten):
        tensor.data.copy_(values)
    graph.operations = recorder.operations
