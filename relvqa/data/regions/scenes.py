"""Ground-truth scene graphs: objects with boxes, and the relations between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from relvqa.data.image import find_invalid_box
from relvqa.data.regions.regions import Regions
from relvqa.data.regions.scene_table import SceneChunk, SceneTable, write_scene_table
from relvqa.data.sparse_features import MultiHotFeatures
from relvqa.data.store import RegionFile
from relvqa.utils.boxes import box_iou
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import get_cache_directory, get_or_build_cache_entry, hash_file_stats, hash_values


@dataclass
class SceneGraph:
    id: str
    size: tuple[float, float]
    boxes: np.ndarray  # [K, 4]
    triples: Sequence[tuple[int, str, int]]  # subject, predicate, object
    terms: Sequence[Sequence[str]] = ()  # each object's name, then its attributes, then the scene's attributes

    def match_regions(self, regions: Regions, image: int, min_iou: float) -> np.ndarray:
        return match_boxes(self.boxes, self.size, regions, image, min_iou)


def match_boxes(boxes: np.ndarray, size: Sequence[float], regions: Regions, image: int, min_iou: float) -> np.ndarray:
    """For each box in a scene of `size`, the region of `image` with the highest IoU, or -1 if below `min_iou`."""
    region_boxes = regions.read_boxes(np.array([image]))
    boxes = boxes * np.tile(regions.sizes[image] / np.array(size, np.float64), 2)  # the photo may have been resized
    if boxes.shape == region_boxes.shape and np.allclose(boxes, region_boxes, atol=0.01):
        return np.arange(len(boxes))  # the regions are these objects, some of which may share a box
    iou, matches = box_iou(torch.from_numpy(boxes).unsqueeze(1), torch.from_numpy(region_boxes)).max(1)
    return np.where(iou.numpy() >= min_iou, matches.numpy(), -1)


def xywh_to_xyxy(xywh: Iterable[Sequence[float]]) -> np.ndarray:
    boxes = np.fromiter(chain.from_iterable(xywh), np.float32).reshape(-1, 4)
    boxes[:, 2:] = boxes[:, :2] + np.maximum(boxes[:, 2:], 0)
    return boxes


def _split_rows[T](values: Iterable[T], counts: Iterable[int]) -> Iterator[list[T]]:
    remaining = iter(values)
    return (list(islice(remaining, count)) for count in counts)


@dataclass
class SceneFiles:
    """The scene graph files of a dataset, and the function that reads one of them."""

    paths: list[Path]
    reader: Callable[[Path], Iterator[SceneChunk]]

    def _read_chunks(self) -> Iterator[tuple[int, SceneChunk]]:
        for file_index, path in enumerate(self.paths):
            log_message(f"Converting {path}, once, into {get_cache_directory()}")
            with wrap_read_errors(path):
                yield from ((file_index, chunk) for chunk in self.reader(path))

    def __iter__(self) -> Iterator[SceneGraph]:
        table = self.table
        terms = table.read_column("terms")
        term_rows = _split_rows(terms.to_list(), terms.counts.tolist())
        predicates = table.read_column("predicates")
        subjects, objects = table.read_endpoints()
        triples = zip(subjects.tolist(), predicates.to_list(), objects.tolist(), strict=True)
        for scene, scene_triples in enumerate(_split_rows(triples, predicates.counts.tolist())):
            boxes = table.boxes[table.starts[scene] :][: table.counts[scene]]
            size = tuple(table.sizes[scene].tolist())
            yield SceneGraph(table.ids[scene], size, boxes, scene_triples, list(islice(term_rows, len(boxes))))

    @cached_property
    def table(self) -> SceneTable:
        """All scenes. The files are parsed only on a cache miss."""

        def write_table(target: Path) -> None:
            write_scene_table(target, self._read_chunks())

        return SceneTable(get_or_build_cache_entry("scene-graphs.h5", hash_file_stats(self.paths), write_table))

    def get_training_mask(self) -> np.ndarray:
        """A mask of the scenes in `table` that names and predicates may be learned from."""
        is_training = np.array(["train" in path.name for path in self.paths])
        return (is_training | ~is_training.any())[self.table.file_indices]

    def list_predicates(self) -> list[str]:
        """The predicates of the training scenes, in descending order of frequency."""
        column = self.table.read_column("predicates")
        counts = np.bincount(column.codes[self.get_training_mask().repeat(column.counts)], minlength=len(column.table))
        ranking = sorted(zip((-counts).tolist(), column.table, strict=True))
        return [name for negated_count, name in ranking if negated_count and name]

    def to_regions(self) -> RegionFile:
        """Each object as a region whose features are a multi-hot encoding of its name and attributes."""
        table = self.table
        tags = table.read_column("tags")
        training_mask = self.get_training_mask().repeat(table.counts).repeat(tags.counts)
        column_names = sorted(tags.table[code] for code in np.flatnonzero(np.bincount(tags.codes[training_mask])))
        if not column_names:
            raise InputError(f"{self.paths[0].parent}: the training scene graphs have no objects")
        self._validate_geometry()
        features = MultiHotFeatures(tags, column_names)
        scenes = self._list_distinct_scenes(features)
        return RegionFile(
            table.path,
            ids=[table.ids[scene] for scene in scenes],
            starts=table.starts[scenes],
            counts=table.counts[scenes],
            features=features,
            boxes=table.boxes,
            sizes=table.sizes[scenes],
            extractor=f"scene-graph tags {hash_values(column_names)[:8]}",
            origin=str(self.paths[0].parent),
            is_validated=True,
            names=table.read_column("names"),
            terms=table.read_column("terms"),
            features_encode_terms=True,
            annotated=True,
        )

    def _create_error(self, scene: int, problem: str) -> InputError:
        return InputError(f"{self.paths[self.table.file_indices[scene]]}, image {self.table.ids[scene]}: {problem}")

    def _validate_geometry(self) -> None:
        table = self.table
        if invalid_box := find_invalid_box(table.boxes):
            row, problem = invalid_box
            raise self._create_error(int(np.searchsorted(table.starts, row, side="right")) - 1, problem)
        is_valid = (np.isfinite(table.sizes) & (table.sizes > 0)).all(1)
        if not is_valid.all():
            scene = int(is_valid.argmin())
            size = tuple(table.sizes[scene].tolist())
            raise self._create_error(scene, f"needs a positive width and height, not {size}")

    def _list_distinct_scenes(self, features: MultiHotFeatures) -> list[int]:
        """The first scene with each id. A later one must have the same boxes and `features`."""
        table = self.table
        first_scenes: dict[str, int] = {}
        for scene, image_id in enumerate(table.ids):
            if (first := first_scenes.setdefault(image_id, scene)) != scene:
                rows, first_rows = (table.get_object_rows(np.array([index])) for index in (scene, first))
                if not all(np.array_equal(values[rows], values[first_rows]) for values in (table.boxes, features)):
                    raise self._create_error(scene, "occurs twice, with different regions")
        return list(first_scenes.values())
