"""Recording the data files that a plug-in opens, so that its cached output is invalidated when they change."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from relvqa.plugins.imports import add_audit_hook
from relvqa.plugins.loading import list_runtime_imports
from relvqa.plugins.source import is_library_file
from relvqa.utils.files import get_cache_directory

_recorders: list[set[str]] = []


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if _recorders and event == "open":
        path, _, flags = arguments
        if isinstance(path, str) and not flags & (os.O_WRONLY | os.O_RDWR):
            _recorders[-1].add(path)


@contextmanager
def record_opened_files(opened: set[str]) -> Iterator[None]:
    """Add to `opened` every path that Python opens for reading within the block."""
    add_audit_hook(_record_open)
    _recorders.append(opened)
    try:
        yield
    finally:
        _recorders.pop()


def filter_data_files(opened: set[str]) -> list[Path]:
    """Drop code, library, cache and system files from `opened`, and add the plug-ins' run-time imports."""
    paths = sorted({Path(name).resolve() for name in opened})
    ignored = {get_cache_directory().resolve(), Path("/proc"), Path("/sys")}
    local_paths = [path for path in paths if not is_library_file(path) and ignored.isdisjoint(path.parents)]
    data_paths = [path for path in local_paths if path.suffix not in (".py", ".pyc")]
    return [path for path in [*data_paths, *sorted(list_runtime_imports())] if path.is_file()]
