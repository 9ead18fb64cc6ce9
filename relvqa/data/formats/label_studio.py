"""The rectangles and polygons of Label Studio's JSON and JSON-MIN exports, in percent of the image size."""

import math
import mmap
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from relvqa.data.formats.image_sizes import PHOTO_FILE
from relvqa.data.formats.label_studio_questions import UPLOAD_PREFIX, list_active_annotations
from relvqa.data.manifest import as_list
from relvqa.data.regions.classes import ClassList, LabeledBox, normalize_class_name
from relvqa.data.regions.label_store import UNKNOWN_SIZE, LabeledImage, describe_items, write_label_store
from relvqa.data.regions.options import get_declared_path
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import read_json

JsonObject = dict[str, Any]

_FILE_NAME = r"project-\d+-at-.*\.json"
_LABEL_KEYS = "rectanglelabels", "polygonlabels", "labels"
_UPLOAD_PATH = re.compile(rf".*upload/(?:\d+/)?{UPLOAD_PREFIX}(.+)")
_DEFAULT_CLASS = "object"


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    """The exports of all splits share one class list."""
    for path in filter(_is_export, search.list_files(_FILE_NAME if search.region_index.root.is_dir() else r".*\.json")):
        class_file = get_declared_path(search.manifest, "class_names", path)
        exports = [] if class_file else list(filter(_is_export, search.list_all_files(r".*\.json")))
        write = partial(_write_store, path, exports, class_file)
        yield search.convert_labels(path, [path, *exports, *as_list(class_file)], write)


def _is_export(path: Path) -> bool:
    """Whether `path` is a JSON list with Label Studio's `original_width`, rather than COCO's `category_id`."""
    with wrap_read_errors(path), path.open("rb") as file:
        if not re.match(rb"\W*?\[\s*\{", file.read(1024)):
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            match = re.search(rb'"(original_width|category_id)"\s*:', content)
            return match is not None and match[1] == b"original_width"


def _write_store(path: Path, exports: list[Path], class_file: Path | None, target: Path) -> None:
    images, notes = _read_export(path)
    all_images = images + [image for other in exports if other != path for image in _read_export(other)[0]]
    classes = ClassList.from_names((box for image in all_images for box in image.boxes), class_file)
    write_label_store(target, path.parent, images, classes, notes)


def _read_export(path: Path) -> tuple[list[LabeledImage], list[str]]:
    """The images, and notes that count what was omitted. Predictions are used only if there are no annotations."""
    tasks = read_json(path, list[JsonObject])
    use_predictions = not any(task.get("annotations") or task.get("completions") for task in tasks)
    images: dict[str, LabeledImage] = {}
    unlabeled, other_shapes = [], []
    for task_number, task in enumerate(tasks, 1):
        location = f"{path}, task {task.get('id', task_number)}"
        with wrap_read_errors(location):
            image_path = _get_image_path(task.get("data", task), location)
            annotations = _list_annotations(task, use_predictions)
            if not annotations:
                unlabeled.append(image_path)
            for shapes in annotations:
                other_shapes += [image_path for shape in shapes if not _has_box(shape)]
                image = _build_image(image_path, shapes, path)
                previous = images.get(image_path)
                if previous is None or not previous.boxes:
                    images[image_path] = image
                elif image.boxes and set(image.boxes) != set(previous.boxes):
                    raise InputError(
                        f"{location}: {image_path} has two annotations with different boxes; expected one. "
                        "Mark one as ground truth, or delete the other, and export as JSON again"
                    )
    notes = describe_items("tasks without an annotation left out", unlabeled)
    notes += describe_items("shapes other than rectangles and polygons left out", other_shapes)
    return list(images.values()), notes


def _get_image_path(data: JsonObject, location: str) -> str:
    """The path in the only field of `data` that names a photo. Local storage URLs have it in the parameter `d`."""
    paths = set()
    for value in data.values():
        if isinstance(value, str):
            path = value
            if re.match(r"/data/|\w+://", value):
                url = urlsplit(value)
                path = parse_qs(url.query).get("d", [unquote(url.path)])[0]
            if re.fullmatch(PHOTO_FILE, path, re.IGNORECASE):
                paths.add(path)
    if len(paths) != 1:
        raise InputError(
            f"{location}: expected one field with a photo's path; got {format_list(sorted(paths)) or 'none'}"
        )
    return paths.pop()


def _list_annotations(task: JsonObject, use_predictions: bool) -> list[list[JsonObject]]:
    """The shapes of each annotation, flattened as in JSON-MIN, which has one annotation in each record."""
    if "data" not in task:
        items = (item for value in task.values() if isinstance(value, list) for item in value)
        return [[item for item in items if isinstance(item, dict) and "original_width" in item]]
    annotations = task.get("predictions") if use_predictions else task.get("annotations") or task.get("completions")
    annotations = list_active_annotations(annotations or [])
    annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    return [
        [
            result | result["value"] | {"score": result.get("score", 1.0) if use_predictions else None}
            for result in annotation["result"]
            if "original_width" in result
        ]
        for annotation in annotations
    ]


def _has_box(shape: JsonObject) -> bool:
    return "points" in shape or {"x", "y", "width", "height"} <= shape.keys()


def _build_image(image_path: str, shapes: list[JsonObject], source: Path) -> LabeledImage:
    """A shape is repeated for each control tag that describes it, so equal boxes are merged."""
    labels_by_box: dict[tuple[float, ...], dict[str, None]] = {}
    scores = {}
    for shape in filter(_has_box, shapes):
        corners = _compute_corners(shape)
        labels = (normalize_class_name(label) for key in _LABEL_KEYS for label in shape.get(key, ()))
        labels_by_box.setdefault(corners, {}).update(dict.fromkeys(labels))
        scores[corners] = shape.get("score")
    boxes = [
        LabeledBox(name, corners, scores[corners])
        for corners, names in labels_by_box.items()
        for name in names or [_DEFAULT_CLASS]
    ]
    size = (shapes[0]["original_width"], shapes[0]["original_height"]) if shapes else UNKNOWN_SIZE
    upload = _UPLOAD_PATH.fullmatch(image_path)
    return LabeledImage(image_path, boxes, size, source, upload[1] if upload else "")


def _compute_corners(shape: JsonObject) -> tuple[float, ...]:
    """The enclosing box in pixels. A rectangle is rotated clockwise about its top left corner."""
    scale = np.array([shape["original_width"], shape["original_height"]], float) / 100
    if "points" in shape:
        points = np.array(shape["points"], float) * scale
    else:
        angle = math.radians(shape.get("rotation") or 0)
        rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        offsets = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * [shape["width"], shape["height"]] * scale
        points = np.array([shape["x"], shape["y"]]) * scale + offsets @ rotation
    return (*points.min(0).tolist(), *points.max(0).tolist())
