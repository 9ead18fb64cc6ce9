"""Reading text, writing atomically, and the cache of derived files."""

import codecs
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml
from filelock import FileLock, Timeout

from relvqa.utils.errors import InputError, wrap_read_errors

CACHE_VERSION = 5  # raise it when the same inputs should give other cached files


def read_text(path: Path) -> str:
    with wrap_read_errors(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, schema: Any = Any) -> Any:
    with wrap_read_errors(path):
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.DecodeError:
            content.decode()  # another encoding is the more useful thing to report
            raise


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    with wrap_read_errors(path):
        return yaml.load(read_text(path), _UniqueKeyLoader)


@contextmanager
def write_atomically(path: Path, last: str = "") -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` when the block succeeds.

    An existing directory may be a mount point, which cannot be renamed onto. It is filled entry by entry instead,
    ending with the one named `last`.
    """
    into_directory = bool(last) and path.is_dir()
    partial = path / ".partial" if into_directory else path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_path(partial)
        yield partial
        if partial.is_file():
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        if into_directory:
            for entry in sorted(partial.iterdir(), key=lambda entry: entry.name == last):
                entry.replace(path / entry.name)
        else:
            partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        _remove_path(partial)


@contextmanager
def acquire_write_lock(lock_file: Path, error_message: str) -> Iterator[None]:
    try:
        lock = FileLock(lock_file, timeout=0).acquire()
    except Timeout:
        raise InputError(error_message) from None
    except OSError as error:
        raise InputError(f"{lock_file.parent}: cannot be written: {error.strerror}") from error
    with lock:
        yield


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=1, default=str).encode() + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    with write_atomically(path) as partial, partial.open("wb") as file:
        np.save(file, array)


def hash_values(*parts: Any) -> str:
    """A short hash of bytes, arrays and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            part = part.tobytes()
        hasher.update(part if isinstance(part, bytes) else json.dumps(part, default=str).encode())
    return hasher.hexdigest()[:20]


def hash_file(path: Path) -> str:
    with wrap_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def hash_file_stats(paths: Iterable[Path]) -> str:
    """A hash of the paths, sizes and modification times. The files are not read."""
    stats = []
    for path in paths:
        with wrap_read_errors(path):
            stat = path.stat()
        stats.append((str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return hash_values(stats)


def get_cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RELVQA_CACHE") or home / "relvqa").absolute()


def get_cache_path(name: str, key: object) -> Path:
    return get_cache_directory() / f"{hash_values(CACHE_VERSION, key)}-{name}"


@contextmanager
def lock_cache_entry(path: Path) -> Iterator[None]:
    """Wait until no other process is writing this entry of the cache."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".lock-{path.name}")).acquire()
    except OSError as error:
        raise InputError(
            f"{path.parent}: the cache cannot be written: {error.strerror}; set RELVQA_CACHE to another directory"
        ) from error
    with lock:
        yield


def get_or_build_cache_entry(name: str, key: object, build: Callable[[Path], object]) -> Path:
    """The cache's file or directory for `key`, created by `build` under a lock if it is absent."""
    path = get_cache_path(name, key)
    if not path.exists():
        with lock_cache_entry(path):
            if not path.exists():
                with write_atomically(path) as partial:
                    build(partial)
    return path


def require_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(f"{path}: has format version {version}, newer than {max_version}; upgrade relvqa to open it")


def map_array(path: Path, dtype: Any, width: int) -> np.ndarray:
    """Memory-map a raw binary file as [rows, width]."""
    if path.stat().st_size == 0:  # which cannot be mapped
        return np.zeros((0, width), dtype)
    return np.asarray(np.memmap(path, dtype, "r")).reshape(-1, width)
