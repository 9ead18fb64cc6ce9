"""The simulated device's tensors, and the rules that a real device enforces."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_cuda import streams

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value from the device to finish these.
_WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


@dataclass
class State:
    backing: str = "cpu"  # where the values are; "meta" keeps only their shapes
    bf16: bool = True  # whether the device has bf16 instructions
    free_bytes: int = 80 * 2**30
    cached_bytes: int = 0  # of those, what torch's allocator holds unused
    refuse_waits: bool = False
    waits: Counter = field(default_factory=Counter)  # by line and cause
    watcher: Callable | None = None  # called as (op, args, kwargs, out) for each operation on the device


state = State()


def calling_line():
    """The innermost line of relvqa that is running."""
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("relvqa."):
            return f"{module.removeprefix('relvqa.')}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


def wait(cause):
    state.waits[f"{calling_line()} {cause}"] += 1
    if state.refuse_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause} at {calling_line()}")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class CudaTensor(torch.Tensor):
    """A tensor that says it is on the GPU. Its values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        torch._C._set_conj(self, host.is_conj())
        torch._C._set_neg(self, host.is_neg())
        self.host = host
        return self

    def __repr__(self):
        return f"CudaTensor({self.host!r})"

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        streams.record(self.host, stream)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Factories(TorchDispatchMode):
    """Catches the calls that name the device but have no tensor on it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def _on_device(tensor):
    return isinstance(tensor, CudaTensor)


def _check_copy(source, to_device, non_blocking):
    if _on_device(source) != to_device and not non_blocking:
        wait("copy to the device" if to_device else "copy to the host")


def _check_operands(op, args, tensors):
    """A GPU reads host tensors only as scalars or as indices."""
    packet = op.overloadpacket
    on_host = [tensor for tensor in tensors if not _on_device(tensor)]
    if packet in _INDEXING and _on_device(args[0]):
        if any(index.dtype == torch.bool or not _on_device(index) for index in tensors_in(args[1])):
            wait("indexing by a mask or by host indices")
        on_host = [values for values in tensors_in(args[2:]) if not _on_device(values)]
    writes_to_host = on_host and op._schema.is_mutable and not _on_device(tensors[0])
    if writes_to_host or any(tensor.dim() for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu, in {op}")


def run(op, args, kwargs):
    """Check an operation as a GPU would, and run it on the values."""
    packet = op.overloadpacket
    tensors = tensors_in((args, kwargs))
    from_device = any(map(_on_device, tensors))
    target = kwargs.get("device")
    to_device = from_device if target is None else target.type == "cuda"
    if not from_device and not to_device:
        kwargs.pop("pin_memory", None)  # pinned memory needs a GPU
        return op(*args, **kwargs)
    if packet is not aten.lift_fresh and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        with Factories():  # where autograd is off, nothing has decomposed it yet
            return op._op_dk(_COMPOSITE, *args, **kwargs)

    if packet is aten._to_copy:
        _check_copy(args[0], to_device, kwargs.get("non_blocking"))
    elif packet is aten.copy_:
        to_device = _on_device(args[0])
        _check_copy(args[1], to_device, kwargs.get("non_blocking") or any(args[2:]))
    else:
        _check_operands(op, args, tensors)
    if packet in _WAITING or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        wait(packet.__name__)

    host_args, host_kwargs = tree_map_only(CudaTensor, lambda tensor: tensor.host, (args, kwargs))
    if target is not None:
        host_kwargs["device"] = torch.device(state.backing if to_device else "cpu")
    out = op(*host_args, **host_kwargs)
    if not op.is_view:
        streams.check([tensor.host for tensor in tensors if _on_device(tensor)], tensors_in(out))
    if state.watcher:
        state.watcher(op, host_args, host_kwargs, out)
    if not to_device:
        return args[0] if packet is aten.copy_ else out
    out = tree_map_only(torch.Tensor, CudaTensor, out)
    return return_and_correct_aliasing(op, args, kwargs, out) if from_device else out
