"""The `runs` argument of `report`, `probe` and `ensemble`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from relvqa.utils.errors import InputError


def parse_run_paths(runs: str | Path | Iterable[str | Path]) -> list[Path]:
    """Convert one path or several to a list. A loaded run is an error, since these commands read run directories."""
    items = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    for item in items:
        if not isinstance(item, str | Path):
            raise InputError(f"`runs` takes the paths of run directories, not a {type(item).__name__}")
    return list(map(Path, items))


def shorten_paths(paths: Sequence[Path]) -> list[str]:
    """`paths` relative to their common parent directory."""
    resolved = [path.resolve() for path in paths]
    common_path = os.path.commonpath([path.parent for path in resolved])
    return [path.relative_to(common_path).as_posix() for path in resolved]
