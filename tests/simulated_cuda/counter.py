"""Counting the kernels that the simulated device would launch, the bytes they move and the memory they hold."""

import math
import weakref
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from simulated_cuda.tensor import aten, calling_line, state, tensors_in

_NO_KERNEL = {
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.lift_fresh,
    aten.new_empty,
    aten.new_empty_strided,
}
# These never read their first argument.
_WRITE_ONLY = {
    aten._foreach_copy_,
    aten.copy_,
    aten.fill_,
    aten.full_like,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
    aten.ones_like,
    aten.zero_,
    aten.zeros_like,
}
_GATHERS = {aten.embedding, aten.gather, aten.index, aten.index_select}


def _count_elements(tensor):
    """A broadcast dimension is read once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _count_bytes(tree):
    return sum(tensor.element_size() * _count_elements(tensor) for tensor in tensors_in(tree))


def _bytes_moved(op, args, kwargs, out):
    if isinstance(op, str):
        return _count_bytes(args) + _count_bytes(out)
    packet = op.overloadpacket
    if packet in _GATHERS:
        return min(_count_bytes(args[0]), _count_bytes(out)) + _count_bytes(args[1:]) + _count_bytes(out)
    read = args[1:] if packet in _WRITE_ONLY else args
    if packet in (aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_):  # they write all but the gradients
        return 2 * _count_bytes(read) - _count_bytes(args[1])
    written = args[0] if out is None else out
    return _count_bytes(read) + _count_bytes(written)


def _count_launches(op, args):
    """A multi-tensor operation falls back to a kernel for each tensor unless its lists have the same layouts."""
    if not str(op).startswith("aten._foreach"):
        return 1
    lists = [tensors_in(arg) for arg in args if isinstance(arg, list | tuple) and tensors_in(arg)]
    layouts = {tuple((tensor.shape, tensor.is_contiguous()) for tensor in tensors) for tensors in lists}
    return 1 if len(layouts) == 1 else len(lists[0])


class Counts(TorchFunctionMode):
    """Within `with Counts() as counts:`, each kernel is counted under the line of relvqa that caused it.

    A call to cuDNN, or a multi-tensor operation, counts as one. Memory that was held before the block is counted
    from when the block first uses it.
    """

    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self.bytes = Counter()
        self.peak = 0
        self._held = 0
        self._storages = set()

    def restart(self):
        """Forget the counts so far, such as a first step's, but not the memory that is still held."""
        self.operations.clear()
        self.bytes.clear()
        self.peak = self._held

    def __enter__(self):
        state.watcher = self._record_operation
        return super().__enter__()

    def __exit__(self, *exception):
        state.watcher = None
        return super().__exit__(*exception)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        """Marks the autograd nodes of each call, so that the backward pass is put down to the same line."""
        out = function(*args, **(kwargs or {}))
        nodes = [tensor.grad_fn for tensor in tensors_in((out, args[:1]))]
        while nodes:
            node = nodes.pop()
            if node is not None and "line" not in node.metadata:
                node.metadata["line"] = calling_line()
                nodes += [previous for previous, _ in node.next_functions]
        return out

    def _record_operation(self, op, args, kwargs, out):
        for tensor in tensors_in((args, out)):
            if tensor.device.type == state.backing:
                self._track_allocation(tensor.untyped_storage())
        if not isinstance(op, str) and (
            op.is_view or op.overloadpacket in _NO_KERNEL or torch.Tag.inplace_view in op.tags
        ):
            return
        node = torch._C._current_autograd_node()
        line = calling_line()
        if node is not None and line == "elsewhere":
            line = node.metadata.get("line", line)
        self.operations[line] += _count_launches(op, args)
        self.bytes[line] += _bytes_moved(op, args, kwargs, out)

    def _track_allocation(self, storage):
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self._held += storage.nbytes()
            self.peak = max(self.peak, self._held)
            weakref.finalize(storage, self._release_allocation, storage._cdata, storage.nbytes())

    def _release_allocation(self, key, size):
        self._storages.remove(key)
        self._held -= size
