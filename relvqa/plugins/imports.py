"""The local Python files that a plug-in imports at run time.

`source.py` reads import statements. That misses a module found through a changed `sys.path`, `importlib`, `runpy` or
`exec`. An audit hook sees all of these.
"""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from relvqa.plugins.source import is_library_file, list_imported_modules
from relvqa.utils.errors import InputError

_STANDARD_LIBRARY = "<frozen ", sysconfig.get_path("stdlib")
_imports: dict[Path, set[Path]] = {}  # by importing file
_contents: dict[Path, bytes] = {}  # of each imported file, when it was last imported
_blocked: dict[tuple[Path, Path], str] = {}  # error messages, by the importer's directory and the imported file
add_audit_hook = cache(sys.addaudithook)  # Python cannot remove a hook, so each is added only once


def record_import(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook. It records the file that is executed or opened, or raises if `block_import` has blocked it."""
    if event == "exec":
        filename = getattr(arguments[0], "co_filename", None)
    elif event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        filename = arguments[0]
    else:
        return
    if not (isinstance(filename, str) and filename.endswith(".py")) or (path := _get_local_path(filename)) is None:
        return
    if event == "exec":
        _imports.pop(path, None)  # its previous version may have imported other files
    if (importer := _find_importer(sys._getframe().f_back)) is None:
        return
    for directory in importer.parents:
        if message := _blocked.get((directory, path)):
            raise InputError(message)
    _imports.setdefault(importer, set()).add(path)
    _contents[path] = path.read_bytes()


def _get_local_path(filename: str) -> Path | None:
    """Return None for a library's file, and for code without a file."""
    if filename.startswith(_STANDARD_LIBRARY):
        return None
    path = Path(filename).resolve()
    return path if path.is_file() and not is_library_file(path) else None


def _find_importer(frame: FrameType | None) -> Path | None:
    """Return the nearest caller outside the standard library, if it is local. PyG and Inductor also import files."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        filename = frame.f_code.co_filename
        if not (filename.startswith("<") or (package in sys.stdlib_module_names and not _get_local_path(filename))):
            return _get_local_path(filename)
        frame = frame.f_back
    return None


def _get_module_path(module: object) -> Path | None:
    """Return the file of a local module. Reading `__dict__` avoids the `__getattr__` of lazy modules."""
    filename = getattr(module, "__dict__", {}).get("__file__")
    return _get_local_path(filename) if isinstance(filename, str) else None


def find_runtime_imports(files: Iterable[Path]) -> dict[Path, bytes]:
    """Return the other local files that `files` have imported in this process, transitively, with their content."""
    static_files = {path.resolve() for path in files}
    visited = set(static_files)
    pending = [path for path in static_files if path.suffix == ".py"]
    while pending:
        path = pending.pop()
        # A module that was in `sys.modules` already raises no audit event.
        names = [*list_imported_modules(path.name, path), *_list_literal_imports(path)] if path.is_file() else []
        prefixes = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
        cached_files = {_get_module_path(sys.modules.get(name)) for name in prefixes - {"__main__"}}
        new_files = {file for file in _imports.get(path, set()) | cached_files if file and file not in visited}
        visited |= new_files
        pending += new_files
    for path in visited - static_files - _contents.keys():
        _contents[path] = path.read_bytes()
    return {path: _contents[path] for path in sorted(visited - static_files)}


def _list_literal_imports(path: Path) -> Iterator[str]:
    """List the module names in calls such as `importlib.import_module("name")`."""
    with suppress(SyntaxError, ValueError):  # importing the file reports these
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[ast.Constant(str(module)), *_]):
                    if name in ("import_module", "__import__"):
                        yield module


def list_hooked_imports(importers: Iterable[Path]) -> set[Path]:
    """List the files that the audit hook recorded as imported by `importers`, transitively."""
    imported: set[Path] = set()
    pending = list(importers)
    while pending:
        new_files = _imports.get(pending.pop(), set()) - imported
        imported |= new_files
        pending += new_files
    return imported


def unload_modules(files: set[Path]) -> None:
    """Remove the modules of `files` from `sys.modules`, so that the next import executes the current file."""
    names = {path.name for path in files}
    for name, module in list(sys.modules.items()) if files else ():
        filename = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and Path(str(filename)).name in names and _get_module_path(module) in files:
            del sys.modules[name]


def block_import(directory: Path, path: Path, message: str | None) -> None:
    """Raise `InputError(message)` if code in `directory` imports `path`. None removes the block."""
    if message is None:
        _blocked.pop((directory, path), None)
    else:
        _blocked[directory, path] = message
