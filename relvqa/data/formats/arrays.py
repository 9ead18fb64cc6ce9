"""One file for each image: OpenVQA's, ROSITA's and ImageCaptioning's .npz, and MMF's and Pythia's .npy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.data.file_index import FileIndex
from relvqa.data.formats.pickles import read_npy
from relvqa.data.formats.records import BOX_KEYS, FEATURE_KEYS, convert_record, get_field, is_grid
from relvqa.data.regions.search import RegionSearch, find_nearest_path, group_by_directory
from relvqa.data.store import Image, RegionFile
from relvqa.utils.errors import InputError, wrap_read_errors

BoxFiles = dict[str, Path]  # one directory's box files, by the stem of their feature file

_ARRAY_FILE = r"(?!glove|imdb_|tfidf).*(?<!_info)\.np[yz]"
_BOX_SUFFIX = re.compile(r"[_.-]b?box(es)?$")
_BOX_DIRECTORY = re.compile(r"(.*[_. -])?b?box(es)?(_?\d+|_(train|val|test)\w*)?", re.IGNORECASE)
_SAMPLE_SIZE = 8


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    directories = search.group_files(_ARRAY_FILE)
    box_directories = _find_box_files(search, directories)
    unmatched_directories = box_directories.keys() & directories.keys()
    for directory, paths in directories.items():
        box_paths = set(box_directories.get(directory, {}).values())
        paths = [path for path in paths if path not in box_paths]
        sample = [_read_record(path) for path in paths[:: max(1, len(paths) // _SAMPLE_SIZE)]]
        if sample and all("question_str" in record for record in sample):
            search.skip_files(paths, "MMF's copies of the questions")
        elif any(np.ndim(get_field(record, FEATURE_KEYS)) >= 2 for record in sample):  # not pooled image vectors
            box_directory = _select_box_directory(box_directories, paths[0])
            unmatched_directories.discard(box_directory)
            box_files = box_directories[box_directory] if box_directory else {}
            as_grid = not box_files and all(is_grid(record) for record in sample)
            infos = [directory / name for name in search.region_index.names[directory] if name.endswith("_info.npy")]
            inputs = [*paths, *infos, *box_files.values()]
            images = _read_images(paths, box_files, _get_id_format(search, directory), as_grid)
            yield search.convert_images(directory, inputs, images, "grid" if as_grid else "regions")
    if unmatched_directories:
        raise InputError(
            f"{min(unmatched_directories)}: holds arrays of boxes, but no feature directory has files with the same "
            "names; select the features with --regions"
        )


def _find_box_files(search: RegionSearch, directories: dict[Path, list[Path]]) -> dict[Path, BoxFiles]:
    """Separate box files by directory: `cocobu_box/42.npy`, or `42_boxes.npy` next to `42.npy`."""
    candidates = dict(directories)
    if search.is_explicit:  # the specified path may exclude a sibling directory of boxes
        for parent in {directory.parent for directory in directories}:
            for sibling in filter(Path.is_dir, parent.glob("*box*")):
                if _BOX_DIRECTORY.fullmatch(sibling.name):
                    candidates = group_by_directory(FileIndex(sibling).list_matches(_ARRAY_FILE)) | candidates
    box_directories = {}
    for directory, paths in candidates.items():
        is_named_for_boxes = any(map(_BOX_DIRECTORY.fullmatch, directory.parts[-2:]))
        if not (is_named_for_boxes and _is_box_file(paths[0])):
            paths = [path for path in paths if "box" in path.name and _BOX_SUFFIX.search(path.stem)]
        if paths and _is_box_file(paths[0]):
            box_directories[directory] = {_BOX_SUFFIX.sub("", path.stem): path for path in paths}
    return box_directories


def _select_box_directory(box_directories: dict[Path, BoxFiles], feature_path: Path) -> Path | None:
    """Splits may repeat file names, so boxes/val is preferred for features/val."""
    candidates = [directory for directory, files in box_directories.items() if feature_path.stem in files]
    same_name = [directory for directory in candidates if directory.name == feature_path.parent.name]
    return find_nearest_path(same_name or candidates, feature_path) if candidates else None


def _is_box_file(path: Path) -> bool:
    shape = np.shape(_get_single_array(_read_record(path)))
    return len(shape) == 2 and 4 <= shape[1] <= 6


def _get_single_array(record: dict[str, Any]) -> Any:
    """The boxes or the features of `record`; None if it has both or neither."""
    arrays = [array for keys in (FEATURE_KEYS, BOX_KEYS) if (array := get_field(record, keys)) is not None]
    return arrays[0] if len(arrays) == 1 else None


def _get_id_format(search: RegionSearch, directory: Path) -> str | None:
    """OpenVQA names CLEVR's files by their index within the split."""
    questions = rf"CLEVR_{re.escape(directory.name)}_questions\.json"
    is_clevr = directory.name in ("train", "val", "test") and search.data_index.list_matches(questions)
    return f"CLEVR_{directory.name}_{{:06d}}" if is_clevr else None


def _read_images(paths: Sequence[Path], box_files: BoxFiles, id_format: str | None, as_grid: bool) -> Iterator[Image]:
    for path in paths:
        record = _read_record(path)
        if box_files:
            if path.stem not in box_files:
                raise InputError(f"{path}: has no file of boxes in {next(iter(box_files.values())).parent}")
            if get_field(record, BOX_KEYS) is not None:
                raise InputError(f"{path}: holds boxes, and so does {box_files[path.stem]}; keep one of the two")
            box_record = _read_record(box_files[path.stem])
            boxes = _get_single_array(box_record)
            metadata = {key: value for key, value in box_record.items() if value is not boxes}
            record = metadata | record | {"boxes": boxes}
        image_id = id_format.format(int(path.stem)) if id_format and path.stem.isdigit() else path.stem
        with wrap_read_errors(path):
            yield convert_record(image_id, record, str(path), as_grid)


def _read_record(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        if path.suffix.lower() == ".npz":
            return _read_npz(path)
        content = read_npy(path)
        if isinstance(content, list) and isinstance(content[-1], dict):
            return content[-1]  # a list of records, such as MMF's questions, may start with a header
        record = content if isinstance(content, dict) else {"features": content}
        info_path = path.with_name(f"{path.stem}_info.npy")
        return read_npy(info_path) | record if info_path.exists() else record


def _read_npz(path: Path) -> dict[str, Any]:
    record = {}
    with path.open("rb") as file, np.load(file) as archive:
        for key in archive:
            with suppress(ValueError):  # NumPy rejects pickled entries, such as the `info` that some extractors add
                record[key] = archive[key]
    return record
