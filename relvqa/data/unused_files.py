"""The files of a data directory that no reader used."""

from functools import cache
from pathlib import Path

from relvqa.data.file_index import FileIndex

_DEFAULT_REASON = "not used"
_MAX_NAMED_FILES = 8  # more files of one type in one directory are counted instead
_MAX_ENTRIES = 40


def list_unused_files(data_index: FileIndex, others: list[FileIndex], read_paths: list[Path]) -> dict[str, list[str]]:
    """The files of `data_index` and `others` that are in neither `data_index.used` nor `read_paths`, by reason."""
    resolve = cache(Path.resolve)  # several paths may lead to one directory
    visited = {(resolve(path.parent), path.name) for path in (*data_index.used_files, *read_paths)}
    reasons = {(resolve(path.parent), path.name): reason for path, reason in data_index.skip_reasons.items()}
    groups: dict[str, dict[tuple[Path, str], list[str]]] = {}
    for file_index in (data_index, *others):
        for directory, names in file_index.names.items():
            for name in names:
                file = resolve(directory), name
                if file not in visited:
                    visited.add(file)
                    by_type = groups.setdefault(reasons.get(file, _DEFAULT_REASON), {})
                    by_type.setdefault((directory, Path(name).suffix), []).append(name)
    return {reason: _summarize_files(by_type) for reason, by_type in groups.items()}


def _summarize_files(by_type: dict[tuple[Path, str], list[str]]) -> list[str]:
    entries: list[tuple[str, int]] = []
    for (directory, suffix), names in by_type.items():
        if len(names) > _MAX_NAMED_FILES:
            entries.append((f"{directory / f'*{suffix}'} ({len(names):,} files)", len(names)))
        else:
            entries += [(str(directory / name), 1) for name in names]
    lines = [text for text, _ in entries[:_MAX_ENTRIES]]
    omitted_count = sum(count for _, count in entries[_MAX_ENTRIES:])
    return [*lines, f"and {omitted_count:,} more files"] if omitted_count else lines
