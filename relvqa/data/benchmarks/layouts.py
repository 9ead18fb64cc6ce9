"""Question files that are recognized by their names: Hugging Face's layouts, VQA-RAD and SLAKE."""

import glob
import json
import re
from pathlib import Path

from relvqa.data.file_index import FileIndex
from relvqa.data.manifest import SPLITS
from relvqa.data.questions.splits import FILE_SPLIT_NAMES
from relvqa.utils.errors import InputError, format_list

_SUFFIX = r"\.(json|jsonl|ndjson|csv|parquet)"  # not .tsv, as train.tsv often holds region features
_SPLIT_STEM = re.compile(rf"(?:questions[_-])?({'|'.join(FILE_SPLIT_NAMES)})(?:[_-]?set|[_-]questions)?")
_SHARD_STEM = re.compile(r"(?P<prefix>.*?)(?P<index>\d+)(?:-of-(?P<count>\d+)(?:-[0-9a-f]+)?)?")
_UNSPLIT_FILE = re.compile(r"metadata\.(jsonl|csv|parquet)|(questions|vqa_rad[ _]dataset[ _]public)\.\w+")


def find_question_files(file_index: FileIndex) -> dict[str, list[Path]]:
    """The files of each split. Raises `InputError` if a split has two candidates, or lacks a shard."""
    # A candidate is one file or one series of shards, keyed by the glob that matches it.
    candidates: dict[str, dict[Path, list[Path]]] = {split: {} for split in SPLITS}
    for path in file_index.list_matches(f".*{_SUFFIX}"):
        shard = _SHARD_STEM.fullmatch(path.stem)
        if shard and not (shard["count"] or path.suffix.lower() == ".parquet"):
            continue  # such as train2017.json
        if split := _get_split(path, shard, file_index.root):
            pattern = path.with_name(f"{glob.escape(shard['prefix'])}*{path.suffix}") if shard else path
            candidates[split].setdefault(pattern, []).append(path)
    patterns = {split: next(iter(options)) for split, options in candidates.items() if options}
    settings = "\n".join(_format_setting(file_index.root, *item) for item in patterns.items())
    for split, options in candidates.items():
        if len(options) > 1:
            raise InputError(
                f"{file_index.root}: the {split} questions could be {format_list(options)}. "
                f"Name the files in dataset.yaml; to use the first:\n{settings}"
            )
    for split, pattern in patterns.items():
        _require_all_shards(split, pattern, candidates[split][pattern], settings)
    return {split: candidates[split][pattern] for split, pattern in patterns.items()}


def _get_split(path: Path, shard: re.Match[str] | None, root: Path) -> str | None:
    stem = (shard["prefix"].rstrip("-_.") if shard else path.stem).lower()
    if name := _SPLIT_STEM.fullmatch(stem):
        return FILE_SPLIT_NAMES[name[1]]
    parents = [parent for parent in path.parents if parent == path.parent or root in parent.parents]
    directory_split = next(filter(None, (FILE_SPLIT_NAMES.get(parent.name.lower()) for parent in parents)), None)
    if shard:
        return directory_split
    return (directory_split or "train") if _UNSPLIT_FILE.fullmatch(path.name.lower()) else None


def _require_all_shards(split: str, pattern: Path, paths: list[Path], settings: str) -> None:
    shards = [_SHARD_STEM.fullmatch(path.stem) for path in paths]
    counts = {int(shard["count"]) for shard in shards if shard and shard["count"]}
    if counts - {len(shards)}:
        raise InputError(
            f"{pattern}: matches {len(shards)} shards, but their names give a total of "
            f"{format_list(sorted(counts))}. Download exactly the shards of {split}, or to read these, "
            f"put these lines in dataset.yaml:\n{settings}"
        )


def _format_setting(root: Path, split: str, pattern: Path) -> str:
    pattern = pattern.relative_to(root) if root in pattern.parents else pattern.absolute()
    return f"  {split}: {json.dumps(pattern.as_posix(), ensure_ascii=False)}"
