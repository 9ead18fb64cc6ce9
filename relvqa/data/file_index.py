"""An index of the files in a data directory, which records the files that are used."""

import filecmp
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from relvqa.utils.errors import InputError, format_list, wrap_read_errors

MAX_FILES = 5_000_000
ARCHIVE_PATTERN = r".*\.(zip|tar|tgz|7z|rar|gz|xz|bz2|zst)"
_NON_DATA_MARKERS = {"run.json", "classifier.json", "pyvenv.cfg"}  # a directory with one of these is skipped


class FileSet:
    """A set of paths, stored by directory, so that membership tests need no `Path` object for each file name."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            directory, name = os.path.split(path)
            self._names.setdefault(directory or ".", set()).add(name)

    def get_names(self, directory: Path) -> set[str]:
        return self._names.get(str(directory), set())

    def __iter__(self) -> Iterator[Path]:
        return (Path(directory, name) for directory, names in self._names.items() for name in names)


class FileIndex:
    """Every file below `root`, at any depth and through symlinks. `root` may also be a file, or contain `*`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names: dict[Path, list[str]] = {}
        self.used_files = FileSet()
        self.skip_reasons: dict[Path, str] = {}  # why a reader skipped a file
        self._visited: set[Path] = set()
        self._file_count = 0
        for path in _expand_wildcards(root):
            if path.is_dir():
                self._index_directory(path)
            else:
                self.names.setdefault(path.parent, []).append(path.name)

    def _index_directory(self, top: Path) -> None:
        for name, children, names in os.walk(top, followlinks=True):
            directory = Path(name)
            if directory.resolve() in self._visited or (_NON_DATA_MARKERS.intersection(names) and directory != top):
                children.clear()
                continue
            self._visited.add(directory.resolve())
            children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
            self.names[directory] = sorted(name for name in names if not name.startswith("."))
            self._file_count += len(names)
            if self._file_count > MAX_FILES:
                raise InputError(f"{self.root}: holds more than {MAX_FILES:,} files; give --data a narrower directory")

    def list_matches(self, pattern: str, excluded: FileSet | None = None) -> list[Path]:
        """The files whose whole name matches the regular expression `pattern`. They are not marked as used."""
        fullmatch = re.compile(pattern, re.IGNORECASE).fullmatch
        paths = []
        for directory, names in self.names.items():
            excluded_names = excluded.get_names(directory) if excluded else ()
            paths += [directory / name for name in names if name not in excluded_names and fullmatch(name)]
        return paths

    def find_all(self, pattern: str) -> list[Path]:
        """As `list_matches`, and marks the files as used."""
        paths = self.list_matches(pattern)
        self.used_files.add(paths)
        return paths

    def find_one(self, pattern: str) -> Path | None:
        """The file that matches `pattern`, which is marked as used. Several matches must have identical content."""
        paths = self.list_matches(pattern)
        if len(paths) > 1 and paths[0].suffix.lower() in (".yaml", ".yml"):
            # A manifest has relative paths, so identical manifests in two directories describe two datasets.
            paths = [path for path in paths if path.parent == self.root] or paths
            if len({path.parent.resolve() for path in paths}) > 1:
                raise InputError(f"{self.root}: holds several datasets: {format_list(paths)}; choose one with --data")
        if not all(_has_same_content(paths[0], other) for other in paths[1:]):
            raise InputError(
                f"{self.root}: holds differing copies of one file: {format_list(paths)}; "
                "keep one, or give --data the directory of the one that you mean"
            )
        self.used_files.add(paths)
        return paths[0] if paths else None

    def format_archive_hint(self) -> str:
        """The suffix of an error message about missing files, if they may be in an archive."""
        names = format_list(path.name for path in self.list_matches(ARCHIVE_PATTERN))
        return f". Archives are not opened; unzip {names} first" if names else ""


def _expand_wildcards(root: Path) -> list[Path]:
    if root.exists():
        return [root]
    # Only the star is special, as brackets are common in the names of directories.
    pattern = "*".join(map(glob.escape, str(root.relative_to(root.anchor)).split("*")))
    paths = sorted(Path(root.anchor).glob(re.sub(r"\*+", "*", pattern)))
    paths = [path for path in paths if not path.name.startswith(".")]
    if not paths:
        raise InputError(f"{root}: no such file or directory")
    return paths


def _has_same_content(first: Path, second: Path) -> bool:
    with wrap_read_errors(f"{first} or {second}"):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
