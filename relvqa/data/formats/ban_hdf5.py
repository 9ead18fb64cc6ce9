"""The HDF5 files of BAN and ReGAT, fixed and adaptive, with their image id indexes."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.data.formats.pickles import read_json_or_pickle
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.search import RegionSearch, find_nearest_path
from relvqa.data.store import Image, RegionFile, map_dataset, open_hdf5
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.ragged import compute_offsets, concat_ranges

_ADJACENCY_DATASETS = {"spatial": "image_adj_matrix", "semantic": "semantic_adj_matrix"}


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    fixed: list[Path] = []
    adaptive: list[Path] = []
    for path in search.list_files(r"(?!gqa_(objects|spatial)_\d).*\.(h5|hdf5)"):
        with open_hdf5(path) as file:
            if "image_features" in file:
                layout = fixed if file["image_features"].ndim == 3 else adaptive
                layout.append(path)
    # ReGAT's download holds every image in both layouts.
    adaptive_names = {path.stem for path in adaptive}
    duplicates = [path for path in fixed if re.sub(r"_?36$", "", path.stem) in adaptive_names]
    if duplicates:
        shares_directory = any(duplicates[0].parent in path.parents for path in adaptive)
        pattern = shlex.quote(str(duplicates[0].with_stem("*36") if shares_directory else duplicates[0].parent))
        log_message(f"Using the adaptive regions; for the fixed ones pass --regions {pattern}")
        search.skip_files(duplicates, "fixed regions, as the adaptive ones are used")
        search.fallbacks += [partial(_open_file, search, path) for path in duplicates]
    for path in adaptive + [path for path in fixed if path not in duplicates]:
        search.claim_files([path, _find_index(search, path)])
        yield _open_file(search, path)


def _find_index(search: RegionSearch, path: Path) -> Path:
    for suffix in ("pkl", "json"):
        sibling = path.with_name(f"{path.stem}_imgid2idx.{suffix}")
        if sibling.exists():
            return sibling
        pattern = re.escape(sibling.name)
        if candidates := search.data_index.list_matches(pattern) + search.region_index.list_matches(pattern):
            return find_nearest_path(candidates, path)
    raise InputError(f"{path}: expected its index, {path.stem}_imgid2idx.pkl or .json, in {search.data_index.root}")


def _open_file(search: RegionSearch, path: Path) -> RegionFile:
    index_path = _find_index(search, path)
    with open_hdf5(path) as file:
        features = file["image_features"]
        if features.ndim == 3:
            counts = np.full(len(features), features.shape[1])
            starts = compute_offsets(counts)[:-1]
        else:
            bounds = file["pos_boxes"][:].astype(np.int64)
            starts = bounds[:, 0]
            counts = bounds[:, 1] - starts
        ids, rows = _read_index(index_path, path, len(starts))
        boxes = file["image_bb"][:].reshape(-1, 4).astype(np.float32, copy=False) if "image_bb" in file else None
        _validate_index_coverage(index_path, path, rows, starts, counts, boxes)
        starts = starts[rows]
        counts = counts[rows]
        sizes = _compute_image_sizes(file, boxes, starts, counts)

        def read_images() -> Iterator[Image]:
            for image_id, row, start, count, size in zip(ids, rows, starts, counts, sizes.tolist(), strict=True):
                span = slice(start, start + count)
                with wrap_read_errors(f"{path}, image {image_id}"):
                    image_features = features[row if features.ndim == 3 else span]
                yield Image(image_id, image_features, None if boxes is None else boxes[span], tuple(size), str(path))

        if (mapped := map_dataset(path, features)) is not None:
            region_file = RegionFile(path, ids, starts, counts, mapped, boxes, sizes, origin=str(path))
        else:
            region_file = search.convert_images(path, [path, index_path], read_images())
        matrices = {graph: path for graph, name in _ADJACENCY_DATASETS.items() if name in file}
        return replace(region_file, adjacency=matrices, adjacency_rows=rows)


def _read_index(index_path: Path, path: Path, image_count: int) -> tuple[list[str], np.ndarray]:
    index = read_json_or_pickle(index_path)
    if not isinstance(index, dict) or not all(isinstance(row, int | np.integer) for row in index.values()):
        raise InputError(f"{index_path}: expected a dictionary from image id to row")
    entries = sorted(index.items(), key=lambda entry: entry[1])
    rows = np.array([row for _, row in entries], np.int64)
    if len(rows) == 0 or rows[0] < 0 or rows[-1] >= image_count:
        last_row = f"row {rows[-1]}" if len(rows) else "no row"
        raise InputError(f"{index_path}: belongs to another file: it lists {last_row}; {path} has {image_count} images")
    for (image_id, row), (next_id, next_row) in pairwise(entries):
        if row == next_row:
            raise InputError(f"{index_path}: images {image_id} and {next_id} both map to row {row}")
    return [normalize_image_id(image_id) for image_id, _ in entries], rows


def _validate_index_coverage(
    index_path: Path, path: Path, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, boxes: np.ndarray | None
) -> None:
    """Reject an index that omits many non-empty images: the converters leave unused rows zeroed."""
    unindexed = np.setdiff1d(np.flatnonzero(counts > 0), rows)
    if boxes is not None:
        unindexed = unindexed[boxes[starts[unindexed]].any(1)]
    if len(unindexed) > max(2, len(starts) // 20):
        raise InputError(
            f"{index_path}: belongs to another file: it lists {len(rows)} images, "
            f"but {path} holds {len(rows) + len(unindexed)}"
        )


def _compute_image_sizes(file: Any, boxes: np.ndarray | None, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The files record no image size, so it is computed as the ratio of pixel to normalized box coordinates."""
    sizes = np.ones((len(starts), 2), np.float32)
    if boxes is not None and len(rows := concat_ranges(starts, counts)):
        is_nonempty = counts > 0
        offsets = compute_offsets(counts)[:-1][is_nonempty]
        corner = np.maximum.reduceat(boxes[rows, 2:], offsets)
        if "spatial_features" in file:
            normalized = file["spatial_features"][:].reshape(len(boxes), -1)[rows, 2:4]
            normalized_corner = np.maximum.reduceat(normalized, offsets)
            corner = np.divide(corner, normalized_corner, out=corner, where=normalized_corner > 0)
        sizes[is_nonempty] = corner.round().clip(min=1)
    return sizes


def read_adjacency(file: RegionFile, graph: str) -> Iterator[np.ndarray]:
    """For each image, the row, column and value [E, 3] of the non-zero off-diagonal entries of `graph`'s matrix."""
    path, name = file.adjacency[graph], _ADJACENCY_DATASETS[graph]
    assert file.adjacency_rows is not None
    with open_hdf5(path) as hdf5_file:
        matrices = hdf5_file[name]
        for image_id, row, count in zip(file.ids, file.adjacency_rows.tolist(), file.counts.tolist(), strict=True):
            matrix = matrices[row, :count, :count]
            if len(matrix) < count or (matrix < 0).any() or (matrix != np.round(matrix)).any():
                raise InputError(f"{path}, image {image_id}: expected {count}x{count} integer labels in {name}")
            np.fill_diagonal(matrix, 0)
            subject, target = matrix.nonzero()
            yield np.stack([subject, target, matrix[subject, target].astype(np.int64)], axis=1)
