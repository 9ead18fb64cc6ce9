"""Plug-in instances that are passed from Python. Each is pickled into the cache, and then treated as a plug-in file."""

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from relvqa.plugins.source import is_library_file
from relvqa.plugins.specs import PICKLE_SUFFIX
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import get_or_build_cache_entry, hash_values

_registered_instances: dict[str, object] = {}  # by spec, within `register_instance`
_IGNORED_NAMES = {"__module__", "__dict__", "__weakref__", "__doc__", "_abc_impl", "__slotnames__", "__firstlineno__"}


@contextmanager
def register_instance(instance: object) -> Iterator[Any]:
    """Yield a spec for `instance`. A spec, a path or None is yielded unchanged, as a string or None."""
    if instance is None or isinstance(instance, str | Path):
        yield instance and str(instance)
        return
    encoder = _StateEncoder()
    identity = hash_values(encoder.encode(instance))
    name = getattr(instance, "__name__", type(instance).__name__).strip("<>")
    spec = str(
        get_or_build_cache_entry(name + PICKLE_SUFFIX, identity, partial(_pickle_instance, instance, encoder.modules))
    )
    _registered_instances[spec] = instance
    try:
        yield spec
    finally:
        _registered_instances.pop(spec, None)


def load_instance(spec: str) -> object:
    """Unpickling runs code, so the user must have passed `spec`, or must trust it."""
    if spec in _registered_instances:
        return _registered_instances[spec]
    with wrap_read_errors(spec):
        return cloudpickle.loads(Path(spec).read_bytes())


def hash_state(instance: object) -> str:
    """Hash the state of `instance` and its local code. Unlike a pickle, the digest is the same in every process."""
    return hash_values(_StateEncoder().encode(instance))


def _pickle_instance(instance: object, modules: set[types.ModuleType], path: Path) -> None:
    """Pickle the classes and functions of `modules` by value, so that loading does not need their files."""
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        content = cloudpickle.dumps(instance)
    except Exception as error:
        raise InputError(f"{instance!r} cannot be saved with the run: {error}; name its file instead") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    path.write_bytes(content)


class _StateEncoder:
    """Converts an object to plain data, and collects in `modules` the local modules that it refers to."""

    def __init__(self) -> None:
        self.modules: set[types.ModuleType] = set()
        self._visited: dict[int, object] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple):
            return [self.encode(item) for item in value]
        if id(value) in self._visited:
            return "as above"
        self._visited[id(value)] = value
        if isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                return "lazy"
            return self.encode(value.detach().cpu().to_dense().double().numpy())
        if isinstance(value, np.ndarray) and value.dtype != object:
            return [value.shape, hash_values(value)]
        if isinstance(value, Mapping):
            return [[self.encode(key), self.encode(item)] for key, item in value.items()]
        if isinstance(value, list | np.ndarray):
            return [self.encode(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(str(self.encode(item)) for item in value)
        if isinstance(value, types.ModuleType | types.FunctionType | types.CodeType | type):
            return self._encode_code(value)
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return self.encode((value.__func__, getattr(value, "__self__", None)))
        if isinstance(value, property):
            return self.encode(value.fget)
        text = repr(value)
        return self.encode((type(value), getattr(value, "__dict__", None), "" if " at 0x" in text else text))

    def _encode_code(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, self.encode(value.co_consts)]
        module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
        if module is not None and _is_library_module(module):
            return [module.__name__, value.__name__]
        if module is not None:
            self.modules.add(module)
        if isinstance(value, types.FunctionType):
            namespace = value.__globals__
            global_values = {name: namespace[name] for name in _list_code_names(value.__code__) if name in namespace}
            closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
            return self.encode((value.__code__, value.__defaults__, value.__kwdefaults__, closure, global_values))
        if isinstance(value, type):
            members = {name: member for name, member in sorted(vars(value).items()) if name not in _IGNORED_NAMES}
            return self.encode((value.__name__, value.__bases__, members))
        return self.encode({name: member for name, member in vars(value).items() if not name.startswith("__")})


def _is_library_module(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return module.__name__ != "__main__" and (file is None or is_library_file(Path(file).resolve()))


def _list_code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_code_names(constant)
