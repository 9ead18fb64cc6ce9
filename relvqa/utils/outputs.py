"""Where a command may write: never over one of its inputs, nor over a file of a run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from relvqa.utils.errors import InputError
from relvqa.utils.files import get_cache_path, get_or_build_cache_entry, hash_file

# For each kind of stored directory: its marker file, and the names reserved in it.
_RESERVED_NAMES = {
    "run.json": {
        *("run.json", "vocabulary.json", "seen.npz", "result.json", "metrics.jsonl", "curves.png"),
        *("weights.safetensors", "checkpoint.pt", "relations", "plugins", "members", "tensorboard", "probes.json"),
    },
    "classifier.json": {"classifier.json", "weights.safetensors"},
}


def require_outside_runs(path: Path) -> None:
    """Refuse a path that belongs to a run or to a relation classifier, even if it is yet to be written."""
    resolved = path.resolve()
    for directory in resolved.parents:
        name = resolved.relative_to(directory).parts[0].lower()
        if any(name in names and (directory / marker).is_file() for marker, names in _RESERVED_NAMES.items()):
            raise InputError(f"{path}: is one of the own files of {directory}; choose another name")


def require_empty(path: Path) -> None:
    """Refuse an output directory that exists and is not empty."""
    require_outside_runs(path)
    if path.exists() and (not path.is_dir() or any(entry.name != ".partial" for entry in path.iterdir())):
        raise InputError(f"{path}: exists and is not an empty directory; choose another --out")
    if path.exists() and path.samefile("."):
        raise InputError(f"{path}: is the current directory; choose another --out")


def require_not_input(path: Path, inputs: Callable[[], Iterable[Path]]) -> None:
    """Refuse to replace one of `inputs`, or any file in a directory among them that is not an earlier output."""
    require_outside_runs(path)
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name a file")
    if not path.exists():
        return
    parents = {*path.resolve().parents, *path.parent.resolve().parents, path.parent.resolve()}
    for source in filter(Path.exists, inputs()):
        if path.samefile(source):
            raise InputError(f"{path}: is an input of this command, and would be overwritten; choose another name")
        if source.resolve() in parents and not get_cache_path("output", hash_file(path)).exists():
            raise InputError(
                f"{path}: is a file of the data in {source}, and would be overwritten; choose another name"
            )


@contextmanager
def guard_output_file(path: str | Path | None, inputs: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """Validate `path` before the block writes it. Then record it as an output, which a later command may replace."""
    if path is None:
        yield
        return
    require_not_input(Path(path), inputs)
    yield
    get_or_build_cache_entry("output", hash_file(Path(path)), Path.touch)
