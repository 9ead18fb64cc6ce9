"""The scene graphs of a dataset as arrays of indices, in one HDF5 file."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import h5py
import numpy as np

from relvqa.data.questions.text_column import TextColumn
from relvqa.data.store import open_hdf5
from relvqa.utils.ragged import compute_offsets, concat_ranges

_SEPARATOR = "\0"  # between an object's name and its attributes


@dataclass(kw_only=True)
class SceneChunk:
    """Consecutive scenes, as a reader yields them. The objects, and the triples, of all of them are concatenated."""

    ids: list[str]
    sizes: list[tuple[float, float]]
    scene_attributes: list[list[str]]
    object_counts: list[int]
    boxes: np.ndarray  # [K, 4]
    object_terms: list[tuple[str, ...]]  # each object's name, then its attributes
    name_prefix: str = ""  # distinguishes the feature column of a name from that of an equal attribute
    triple_counts: list[int]
    subjects: Sequence[int] | np.ndarray  # indices within the scene
    predicates: Iterable[str]
    objects: Sequence[int]  # indices within the scene; -1 drops the triple


class _ColumnBuilder:
    """Builds a `TextColumn` with only its distinct strings in memory."""

    def __init__(self) -> None:
        self.index: dict[str, int] = defaultdict(count().__next__)
        self.codes = array("i")
        self.counts = array("i")

    def add_rows(self, strings: Iterable[str], counts: list[int]) -> None:
        """`strings` are those of all rows, concatenated."""
        self.codes.fromlist(list(map(self.index.__getitem__, strings)))  # several times faster than `extend`
        self.counts.fromlist(counts)

    def to_column(self) -> TextColumn:
        return TextColumn(list(self.index), np.asarray(self.codes), np.asarray(self.counts))


def write_scene_table(path: Path, chunks: Iterable[tuple[int, SceneChunk]]) -> None:
    """Write `chunks`, which yields each chunk after the index of its source file."""
    ids = []
    arrays: dict[str, bytearray] = defaultdict(bytearray)
    scene_attributes = _ColumnBuilder()
    joined_terms = _ColumnBuilder()
    predicates = _ColumnBuilder()
    name_prefix = ""
    for file_index, chunk in chunks:
        ids += chunk.ids
        name_prefix = chunk.name_prefix
        arrays["file_indices"] += np.full(len(chunk.ids), file_index, np.int32).tobytes()
        arrays["sizes"] += np.array(chunk.sizes, np.float32).tobytes()
        arrays["boxes"] += chunk.boxes.astype(np.float32).tobytes()
        arrays["subjects"] += np.array(chunk.subjects, np.int32).tobytes()
        arrays["objects"] += np.array(chunk.objects, np.int32).tobytes()
        scene_attributes.add_rows(chain(*chunk.scene_attributes), list(map(len, chunk.scene_attributes)))
        joined_terms.add_rows(map(_SEPARATOR.join, chunk.object_terms), chunk.object_counts)
        predicates.add_rows(chunk.predicates, chunk.triple_counts)
    with h5py.File(path, "w") as file:
        file["ids"] = np.array(ids, h5py.string_dtype())
        file["file_indices"] = np.frombuffer(arrays["file_indices"], np.int32)
        file["sizes"] = np.frombuffer(arrays["sizes"], np.float32).reshape(-1, 2)
        file["boxes"] = np.frombuffer(arrays["boxes"], np.float32).reshape(-1, 4)
        _write_objects(file, joined_terms.to_column(), scene_attributes.to_column(), name_prefix)
        subjects, objects = (np.frombuffer(arrays[name], np.int32) for name in ("subjects", "objects"))
        _write_triples(file, subjects, predicates.to_column(), objects)


def _write_objects(file: h5py.File, joined_terms: TextColumn, scene_attributes: TextColumn, name_prefix: str) -> None:
    """`joined_terms` has a row for each scene, with a string for each object."""
    prefixed = replace(joined_terms, table=[name_prefix + text for text in joined_terms.table])
    _write_column(file, "tags", _split_strings(prefixed))
    _write_column(file, "names", prefixed.map_strings(lambda text: text.replace(_SEPARATOR, " ")))
    parts = _split_strings(joined_terms), scene_attributes.select_rows(joined_terms.get_row_indices())
    interleaved = TextColumn.concat(parts).select_rows(np.arange(2 * len(joined_terms.codes)).reshape(2, -1).T.ravel())
    _write_column(file, "terms", replace(interleaved, counts=parts[0].counts + parts[1].counts))


def _split_strings(column: TextColumn) -> TextColumn:
    """A row for each string of `column`, with the parts between its separators."""
    builder = _ColumnBuilder()
    parts = chain.from_iterable(text.split(_SEPARATOR) for text in column.table)
    builder.add_rows(parts, [text.count(_SEPARATOR) + 1 for text in column.table])
    return builder.to_column().select_rows(column.codes)


def _write_triples(file: h5py.File, subjects: np.ndarray, predicates: TextColumn, objects: np.ndarray) -> None:
    keep_mask = objects >= 0
    dropped_scenes = np.searchsorted(np.cumsum(predicates.counts), np.flatnonzero(~keep_mask), side="right")
    counts = predicates.counts - np.bincount(dropped_scenes, minlength=len(predicates.counts))
    file["subjects"] = subjects[keep_mask]
    file["objects"] = objects[keep_mask]
    _write_column(file, "predicates", TextColumn(predicates.table, predicates.codes[keep_mask], counts))


def _write_column(file: h5py.File, name: str, column: TextColumn) -> None:
    file[f"{name}/table"] = np.array(column.table, h5py.string_dtype())
    file[f"{name}/codes"] = column.codes
    file[f"{name}/counts"] = column.counts


class SceneTable:
    """A file that `write_scene_table` wrote. A scene index is a position in `ids`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_hdf5(path) as file:
            self.ids: list[str] = file["ids"].asstr()[:].tolist()
            self.file_indices: np.ndarray = file["file_indices"][:]
            self.sizes: np.ndarray = file["sizes"][:]
            self.boxes: np.ndarray = file["boxes"][:]
            self.counts: np.ndarray = file["names/counts"][:].astype(np.int64)  # of objects
        self.starts = compute_offsets(self.counts)[:-1]

    def get_object_rows(self, scenes: np.ndarray) -> np.ndarray:
        return concat_ranges(self.starts[scenes], self.counts[scenes])

    def read_column(self, name: str) -> TextColumn:
        """Read "terms" or "tags", with a row for each object, or "names" or "predicates", with one for each scene."""
        with open_hdf5(self.path) as file:
            group = file[name]
            return TextColumn(group["table"].asstr()[:].tolist(), group["codes"][:], group["counts"][:])

    def read_endpoints(self) -> tuple[np.ndarray, np.ndarray]:
        """The subject and the object of each string in "predicates", as indices within its scene."""
        with open_hdf5(self.path) as file:
            return file["subjects"][:], file["objects"][:]
