"""Predicted scene graphs: Scene-Graph-Benchmark's custom_prediction.json, and the output of `relvqa draw --json`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from relvqa.data.formats.image_sizes import compute_extent
from relvqa.data.image import find_invalid_box
from relvqa.data.regions.classes import ClassList, LabeledBox
from relvqa.data.regions.label_store import LabeledImage, write_label_store
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile
from relvqa.graphs.predicates import normalize_predicate
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_json

_INFO_FILE = "custom_data_info.json"
_MAX_SGB_EDGES = 50  # Scene-Graph-Benchmark ranks all pairs, and has no threshold

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Side = Annotated[float, msgspec.Meta(gt=0)]
_Box = tuple[float, float, float, float]


class Relation(msgspec.Struct, gc=False):
    subject: _Index
    predicate: str
    object: _Index
    score: float = 1.0


class _Object(msgspec.Struct, gc=False):
    box: _Box


class _DrawnGraph(msgspec.Struct, gc=False):
    objects: list[_Object]
    relations: list[Relation]
    size: tuple[_Side, _Side] | None = None


class _SgbGraph(msgspec.Struct, gc=False):
    bbox: list[_Box]
    bbox_labels: list[_Index]
    bbox_scores: list[float]
    rel_pairs: list[tuple[_Index, _Index]]
    rel_labels: list[_Index]
    rel_scores: list[float]


class _SgbInfo(msgspec.Struct):
    idx_to_files: list[str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]


@dataclass
class PredictedGraph:
    image: str  # an image id, or the path of a photo
    boxes: np.ndarray  # [K, 4]
    relations: list[Relation]  # in descending order of confidence
    size: tuple[float, float] | None = None  # the image size that `boxes` refer to, if it is recorded
    max_edges: int | None = None


def list_graph_files(path: Path) -> list[Path]:
    """Return `path`, and Scene-Graph-Benchmark's lists of photos and labels if they are beside it."""
    return [path, *filter(Path.exists, [path.with_name(_INFO_FILE)])]


def read_predicted_graphs(path: Path) -> Iterator[PredictedGraph]:
    entries = read_json(path, dict[str, msgspec.Raw])
    if {"objects", "relations"} <= entries.keys():
        raise InputError(f'{path}: holds one scene graph; key each graph by its image id, as in {{"42": {{...}}}}')
    with wrap_read_errors(path):
        is_sgb = any("rel_pairs" in msgspec.json.decode(entry, type=dict) for entry in list(entries.values())[:1])
    for graph in _read_sgb_graphs(path, entries) if is_sgb else _read_drawn_graphs(path, entries):
        location = f"{path}, image {graph.image}"
        if invalid_box := find_invalid_box(graph.boxes):
            raise InputError(f"{location}: {invalid_box[1]}")
        for relation in graph.relations:
            if (index := max(relation.subject, relation.object)) >= len(graph.boxes):
                raise InputError(f"{location}: a relation refers to object {index}, and there are {len(graph.boxes)}")
        yield graph


def _read_drawn_graphs(path: Path, entries: dict[str, msgspec.Raw]) -> Iterator[PredictedGraph]:
    for image, content in entries.items():
        with wrap_read_errors(f"{path}, image {image}"):
            graph = msgspec.json.decode(content, type=_DrawnGraph, strict=False)
        for relation in graph.relations:
            relation.predicate = normalize_predicate(relation.predicate)
            if not relation.predicate:
                raise InputError(f"{path}, image {image}: a relation has an empty `predicate`")
        boxes = np.array([item.box for item in graph.objects], np.float32).reshape(-1, 4)
        yield PredictedGraph(image, boxes, sorted(graph.relations, key=lambda relation: -relation.score), graph.size)


def _read_sgb_info(path: Path) -> _SgbInfo:
    if not (info_path := path.with_name(_INFO_FILE)).exists():
        raise InputError(f"{path}: needs {_INFO_FILE} beside it, for the names of its photos and predicates")
    return read_json(info_path, _SgbInfo)


def _decode_sgb_entries(path: Path, entries: dict[str, msgspec.Raw], info: _SgbInfo) -> Iterator[tuple[str, _SgbGraph]]:
    """Yield each photo's path and its validated entry."""
    for key, content in entries.items():
        location = f"{path}, entry {key}"
        with wrap_read_errors(location):
            graph = msgspec.json.decode(content, type=_SgbGraph, strict=False)
        if not key.isdecimal() or int(key) >= len(info.idx_to_files):
            raise InputError(f"{location}: is not an index into the {len(info.idx_to_files)} photos of {_INFO_FILE}")
        for names in (("bbox", "bbox_labels", "bbox_scores"), ("rel_pairs", "rel_labels", "rel_scores")):
            if len(set(lengths := [len(getattr(graph, name)) for name in names])) > 1:
                raise InputError(f"{location}: expected {', '.join(names)} of equal length; got {lengths}")
        for name, indices, count in (
            ("bbox_labels", graph.bbox_labels, len(info.ind_to_classes)),
            ("rel_labels", graph.rel_labels, len(info.ind_to_predicates)),
            ("rel_pairs", map(max, graph.rel_pairs), len(graph.bbox)),
        ):
            if (index := max(indices, default=-1)) >= count:
                raise InputError(f"{location}: expected indices below {count} in {name}; got {index}")
        yield info.idx_to_files[int(key)], graph


def _read_sgb_graphs(path: Path, entries: dict[str, msgspec.Raw]) -> Iterator[PredictedGraph]:
    info = _read_sgb_info(path)
    predicates = list(map(normalize_predicate, info.ind_to_predicates))
    for photo, graph in _decode_sgb_entries(path, entries, info):
        columns = zip(graph.rel_pairs, graph.rel_labels, graph.rel_scores, strict=True)
        relations = [Relation(s, predicates[label], o, score) for (s, o), label, score in columns if label]
        box_scores = graph.bbox_scores
        relations.sort(key=lambda item: -item.score * box_scores[item.subject] * box_scores[item.object])
        yield PredictedGraph(photo, np.array(graph.bbox, np.float32).reshape(-1, 4), relations, None, _MAX_SGB_EDGES)


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    """Scene-Graph-Benchmark's detections as regions. It records no image sizes, so each is the extent of the boxes."""
    for path in search.list_files(r"custom_prediction\.json"):
        yield search.convert_labels(path, list_graph_files(path), partial(_write_sgb_store, path=path))


def _write_sgb_store(target: Path, path: Path) -> None:
    info = _read_sgb_info(path)
    images = []
    for photo, graph in _decode_sgb_entries(path, read_json(path, dict[str, msgspec.Raw]), info):
        boxes = list(map(LabeledBox, graph.bbox_labels, graph.bbox, graph.bbox_scores))
        images.append(LabeledImage(photo, boxes, compute_extent(np.reshape(graph.bbox, (-1, 4))), path))
    write_label_store(target, path.parent, images, ClassList(dict(enumerate(info.ind_to_classes))), [])
