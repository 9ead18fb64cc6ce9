"""Reading pickles with an allow-list of container and array types, so that they cannot execute code."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy._core import multiarray, numeric

from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_json

_MAX_PICKLE_BYTES = 2**30


def _create_plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biufSUO":
        raise pickle.UnpicklingError(f"arrays of {dtype} are not allowed")
    return dtype


_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # bytes in protocols 0 to 2
    ("numpy", "ndarray"): None,  # an argument of _reconstruct; never callable
    ("numpy", "dtype"): _create_plain_dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.int8),  # filled by __setstate__
    ("numpy.core.multiarray", "scalar"): multiarray.scalar,
    ("numpy.core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
}


class _RestrictedUnpickler(pickle.Unpickler):
    location: object

    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name
        if key not in _ALLOWED_GLOBALS:
            raise InputError(f"{self.location}: refused to call {module}.{name}; a pickle may contain only data")
        return _ALLOWED_GLOBALS[key]


def load_pickle(content: IO[bytes] | bytes, location: object) -> Any:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    with wrap_read_errors(location):
        unpickler = _RestrictedUnpickler(file, encoding="latin1")
        unpickler.location = location
        return unpickler.load()


def read_json_or_pickle(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return read_json(path)
    with wrap_read_errors(path):
        if path.stat().st_size > _MAX_PICKLE_BYTES:
            raise InputError(f"{path}: is larger than {_MAX_PICKLE_BYTES >> 30} GiB, the limit for a pickle")
        content = path.read_bytes()
    if not content.startswith(b"\x80") and content.count(b"\n") == content.count(b"\r\n"):
        content = content.replace(b"\r\n", b"\n")  # Python 2's text protocol, after a Windows checkout
    return load_pickle(content, path)


def read_npy(path: Path) -> Any:
    """The array in `path`. An object array is unwrapped to its only item, or to a list."""
    with wrap_read_errors(path), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        if read_header(file)[2].hasobject:
            content = load_pickle(file, path)
            return content.item() if content.size == 1 else content.tolist()
        return np.load(path)
