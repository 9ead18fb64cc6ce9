"""The TSV files of VinVL and Oscar.

A row of `features.tsv` is an id, a count and the features, or an id and a JSON object of the last two. A row of
`predictions.tsv` or `label.tsv` is an id and the JSON of its objects. The detector's raw output is only
`predictions.tsv`, with a feature vector in each object.
"""

import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from relvqa.data.formats.base64_tables import decode_features, get_row_id, read_tsv_rows
from relvqa.data.formats.image_sizes import compute_extent
from relvqa.data.formats.records import has_box_columns
from relvqa.data.manifest import as_list
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import Image, RegionFile
from relvqa.utils.errors import InputError, wrap_read_errors

_Sizes = dict[str, tuple[float, float]]
_FEATURE_ROW = re.compile(rb'\d+\t(b\')?[A-Za-z0-9+/=]{16,}\'?|\{(?!.*"rect").*"features".*', re.DOTALL)
_PREDICTION_ROW = re.compile(rb'[\[{].*"rect".*', re.DOTALL)
_DETECTION_ROW = re.compile(rb'.*"feature".*')
_SAMPLE_SIZE = 20  # an image may have no objects


class _Features(msgspec.Struct, gc=False):
    num_boxes: int
    features: str


class _Object(msgspec.Struct, gc=False):
    rect: tuple[float, float, float, float]
    name: str = msgspec.field(default="", name="class")
    feature: str = ""


class _Prediction(msgspec.Struct, gc=False):
    objects: list[_Object]
    image_w: float = 0
    image_h: float = 0


class _Size(msgspec.Struct, gc=False):
    width: float
    height: float


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    for paths in search.group_files(r".*\.tsv").values():
        feature_files = [path for path in paths if _has_rows(path, _FEATURE_ROW)]
        prediction_files = [path for path in paths if _has_rows(path, _PREDICTION_ROW)]
        for path in feature_files:
            predictions = _find_sibling(path, paths, "prediction", "label")
            if predictions is None and len(feature_files) == len(prediction_files) == 1:
                predictions = prediction_files[0]
            sizes = _find_sibling(path, paths, "hw")
            inputs = [path, *as_list(predictions), *as_list(sizes)]
            yield search.convert_images(path, inputs, _read_features(path, predictions, sizes))
        for path in prediction_files:
            if not feature_files and _has_rows(path, _DETECTION_ROW):
                sizes = _find_sibling(path, paths, "hw")
                yield search.convert_images(path, [path, *as_list(sizes)], _read_detections(path, sizes))


def _has_rows(path: Path, pattern: re.Pattern[bytes]) -> bool:
    rows = islice(read_tsv_rows([path]), _SAMPLE_SIZE)
    return any(pattern.fullmatch(b"\t".join(cells[1:])) for _, cells in rows)


def _find_sibling(path: Path, paths: list[Path], *words: str) -> Path | None:
    """`val.label.tsv` for `val.feature.tsv`, or `hw.tsv` for `predictions.tsv`."""
    names = {re.sub("(feature|prediction)s?", word + ending, path.name) for word in words for ending in ("", "s")}
    return next((other for other in paths if other.name in names and other != path), None)


def _read_predictions(path: Path | None, sizes: _Sizes) -> Iterator[tuple[Image, list[_Object]]]:
    """Each image, without features, and its objects."""
    for location, cells in read_tsv_rows(as_list(path)):
        with wrap_read_errors(location):
            content = msgspec.json.decode(cells[1], type=_Prediction | list[_Object], strict=False)
        prediction = _Prediction(content) if isinstance(content, list) else content
        image_id = get_row_id(cells)
        boxes = np.array([item.rect for item in prediction.objects], np.float32).reshape(-1, 4)
        size = (prediction.image_w, prediction.image_h) if prediction.image_w else sizes.get(image_id)
        names = [sys.intern(item.name) for item in prediction.objects]
        yield Image(image_id, np.empty(0), boxes, size, location, names), prediction.objects


def _read_sizes(path: Path | None) -> _Sizes:
    sizes = {}
    for location, cells in read_tsv_rows(as_list(path)):
        with wrap_read_errors(location):
            content = msgspec.json.decode(cells[1], type=_Size | list[_Size])
            size = content[0] if isinstance(content, list) else content
        sizes[get_row_id(cells)] = size.width, size.height
    return sizes


def _read_detections(path: Path, size_file: Path | None) -> Iterator[Image]:
    for image, objects in _read_predictions(path, _read_sizes(size_file)):
        with wrap_read_errors(image.location):
            features = np.array([decode_features(1, item.feature)[0] for item in objects])
        yield _attach_features(image, features)


def _read_features(path: Path, prediction_file: Path | None, size_file: Path | None) -> Iterator[Image]:
    sizes = _read_sizes(size_file)
    predicted = {image.id: image for image, _ in _read_predictions(prediction_file, sizes)}
    for location, cells in read_tsv_rows([path]):
        image_id = get_row_id(cells)
        with wrap_read_errors(f"{location}, image {image_id}"):
            if len(cells) == 2:
                row = msgspec.json.decode(cells[1], type=_Features, strict=False)
                features = decode_features(row.num_boxes, row.features)
            else:
                features = decode_features(int(cells[1]), cells[2])
        image = predicted.get(image_id, Image(image_id, features, size=sizes.get(image_id)))._replace(location=location)
        feature_boxes = _extract_boxes(features)
        if not _are_feature_boxes(image.boxes, features, feature_boxes):
            if feature_boxes is None and prediction_file:
                raise InputError(f"{location}: {prediction_file} lacks the {len(features)} regions of image {image_id}")
            image = image._replace(boxes=feature_boxes, names=[""] * len(features) if prediction_file else None)
        yield _attach_features(image, features)


def _are_feature_boxes(boxes: np.ndarray | None, features: np.ndarray, feature_boxes: np.ndarray | None) -> bool:
    """Whether `boxes` belong to `features`. Oscar's labels may come from another detector."""
    if boxes is None or len(boxes) != len(features):
        return False
    if feature_boxes is None or len(boxes) == 0:
        return True
    extent = feature_boxes[:, 2:].max(0)
    return np.allclose(boxes / np.tile(compute_extent(boxes), 2) * np.tile(extent, 2), feature_boxes, atol=0.02)


def _extract_boxes(features: np.ndarray) -> np.ndarray | None:
    """The published features end with the normalized box and its width and height. Returns None for others."""
    if len(features) == 0:
        return np.zeros((0, 4))
    columns = features[:, -6:]
    return columns[:, :4] if columns.shape[1] == 6 and columns.any() and has_box_columns(columns) else None


def _attach_features(image: Image, features: np.ndarray) -> Image:
    size = image.size or (None if image.boxes is None else compute_extent(image.boxes))
    return image._replace(features=features, size=size)
