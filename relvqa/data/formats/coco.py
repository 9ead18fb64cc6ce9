"""COCO annotation files and detection results."""

import mmap
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from relvqa.data.file_index import FileIndex
from relvqa.data.formats.image_sizes import PHOTO_FILE, index_photos, infer_image_size
from relvqa.data.manifest import Manifest
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.classes import ClassList, LabeledBox
from relvqa.data.regions.label_store import LabeledImage, describe_items, write_label_store
from relvqa.data.regions.options import create_ambiguity_error, format_path_line, get_declared_path
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import read_json

BoxesByImage = dict[str, list[LabeledBox]]

_JSON_FILE = r".*\.json"
_FILE_NAME = r".*(instances|detections|\.coco).*\.json|result\.json"  # the last is Label Studio's
_CATALOG_NAME = r".*(instances|image_info|\.coco).*\.json|result\.json"
# A key that identifies each JSON format that has no boxes in COCO's layout.
_OTHER_FORMATS = {
    "segments_info": "a COCO panoptic file",
    "caption": "a COCO captions file",
    "shapes": "a LabelMe file",
    "coordinates": "a Create ML file",
    "regions": "a VIA or Visual Genome file",
}


class _Image(msgspec.Struct, gc=False):
    id: int | str
    width: float | None  # Label Studio writes null for an image that it cannot open
    height: float | None
    file_name: str = ""


class _Category(msgspec.Struct, frozen=True, gc=False):
    id: int
    name: str


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]  # left, top, width, height
    score: float | None = None
    iscrowd: bool | None = None


class _Catalog(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]


class _AnnotationFile(_Catalog):
    annotations: list[_Annotation]


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    is_directory = search.region_index.root.is_dir()
    paths = search.list_files(_get_file_pattern(search.region_index))
    paths = paths or [path for path in search.list_files(_JSON_FILE) if _has_keys(path, "categories", "bbox")]
    result_paths = [path for path in paths if _is_json_list(path)]
    for path in result_paths if result_paths and is_directory else paths:
        if path in result_paths:
            catalogs = _find_catalogs(search, path)
            photos = [] if catalogs else search.data_index.list_matches(PHOTO_FILE)
            siblings = [other for other in _list_results(search) if _find_catalogs(search, other) == catalogs]
            write = partial(_write_results, path, siblings, catalogs, photos, search.manifest)
            yield search.convert_labels(path, [path, *siblings, *catalogs, *photos], write)
        else:
            yield search.convert_labels(path, [path], partial(_write_annotations, path, search.manifest))


def _get_file_pattern(region_index: FileIndex) -> str:
    return _FILE_NAME if region_index.root.is_dir() else _JSON_FILE


def _list_results(search: RegionSearch) -> list[Path]:
    """The results files of all splits."""
    paths = (path for index in search.all_region_indices for path in index.list_matches(_get_file_pattern(index)))
    return list(filter(_is_json_list, paths))


def _has_keys(path: Path, *keys: str) -> bool:
    """Whether `path` is a JSON object that contains each of `keys`, at any depth. The file is not parsed."""
    if not path.stat().st_size or _is_json_list(path):
        return False
    with wrap_read_errors(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return all(data.find(f'"{key}"'.encode()) >= 0 for key in keys)


def _is_json_list(path: Path) -> bool:
    with wrap_read_errors(path), path.open(encoding="utf-8-sig") as file:
        return file.read(1024).lstrip().startswith("[")


def _find_catalogs(search: RegionSearch, results: Path) -> list[Path]:
    """The candidate catalogs for `results`: COCO files with the image sizes and class names that results lack."""
    if declared := get_declared_path(search.manifest, "coco_catalog", results):
        return [declared]
    siblings = [path for path in sorted(results.parent.iterdir()) if re.fullmatch(_CATALOG_NAME, path.name)]
    paths = {path.resolve(): path for path in siblings + search.data_index.list_matches(_CATALOG_NAME)}
    named = [path for path in paths.values() if not _is_json_list(path)]
    json_paths = search.data_index.list_matches(_JSON_FILE)
    return named or [path for path in json_paths if _has_keys(path, "categories", "images", "file_name")]


def _read_coco(path: Path, schema: Any, expected: str) -> Any:
    """Decode `path` as `schema`. Valid JSON with another structure raises an error that names `expected`."""
    try:
        return read_json(path, schema)
    except InputError as error:
        if not isinstance(error.__cause__, msgspec.ValidationError):
            raise
        content = path.read_bytes()
        formats = [name for key, name in _OTHER_FORMATS.items() if re.search(rb'"%b"\s*:' % key.encode(), content)]
        hint = f". If it is {formats[0]}, export the boxes as COCO instances, YOLO or Pascal VOC" if formats else ""
        raise InputError(f"{path}: expected {expected}: {error.__cause__}{hint}") from error


def _write_annotations(path: Path, manifest: Manifest, target: Path) -> None:
    content = _read_coco(path, _AnnotationFile, "COCO annotations with a `bbox` each")
    boxes, notes = _group_boxes(content.annotations)
    images = _join_catalog(path, content, boxes, manifest)
    unsized = [image.id for image in content.images if not (image.width and image.height)]
    notes += describe_items("images without a size, which get the extent of their boxes", unsized)
    write_label_store(target, path.parent, images, _build_class_list(path, content), notes)


def _write_results(
    path: Path, siblings: list[Path], catalogs: list[Path], photos: list[Path], manifest: Manifest, target: Path
) -> None:
    """`siblings` are the results files with the same `catalogs`. An image belongs to the one that detects it."""
    boxes, notes = _group_boxes(_read_coco(path, list[_Annotation], "COCO detection results"))
    if catalogs:
        catalog_path, catalog = _select_catalog(path, catalogs, boxes, manifest)
        classes = _build_class_list(path, catalog)
        listed_ids = {normalize_image_id(image.id) for image in catalog.images}
        empty_ids = listed_ids - boxes.keys()
        for sibling in set(siblings) - {path}:
            detections = _read_coco(sibling, list[_Annotation], "COCO detection results")
            if (sibling_ids := {normalize_image_id(item.image_id) for item in detections}) <= listed_ids:
                empty_ids -= sibling_ids
        # The detector may have been run on a small part of a catalog that the user did not declare.
        if get_declared_path(manifest, "coco_catalog", path) is None and 2 * len(empty_ids) > len(listed_ids):
            line = format_path_line(manifest, "coco_catalog", path, catalog_path)
            notes.append(f"images without detections left out: {len(empty_ids):,}. To keep them, set:\n  {line}")
            empty_ids = set()
        kept_ids = empty_ids | boxes.keys()
        catalog.images = [image for image in catalog.images if normalize_image_id(image.id) in kept_ids]
        images = _join_catalog(path, catalog, boxes, manifest)
        notes += describe_items("images without detections", [image.path for image in images if not image.boxes])
    else:
        photos_by_id = index_photos(photos)
        classes = ClassList.from_indices(chain.from_iterable(boxes.values()), path)
        images = [
            LabeledImage(image_id, rows, infer_image_size(rows, photos_by_id.get(image_id)), path)
            for image_id, rows in boxes.items()
        ]
    write_label_store(target, path.parent, images, classes, notes)


def _select_catalog(
    path: Path, catalog_paths: list[Path], boxes: BoxesByImage, manifest: Manifest
) -> tuple[Path, _Catalog]:
    """The catalog that lists every image in `boxes`. If several do, they must agree on those images and classes."""
    matches: dict[Path, _Catalog] = {}
    interpretations = set()
    for catalog_path in catalog_paths:
        catalog = _read_coco(catalog_path, _Catalog, "a COCO file with `images` and `categories`")
        entries = {
            image_id: (normalize_image_id(image.file_name), image.width, image.height)
            for image in catalog.images
            if (image_id := normalize_image_id(image.id)) in boxes
        }
        if len(entries) == len(boxes):
            matches[catalog_path] = catalog
            interpretations.add((frozenset(entries.items()), frozenset(catalog.categories)))
    if not matches:
        raise InputError(
            f"{path}: none of {format_list(catalog_paths)} lists all of its images; "
            f"set `coco_catalog: FILE` in {manifest.path} to the COCO file that does"
        )
    if len(interpretations) > 1:
        raise create_ambiguity_error(
            manifest,
            f"{path}: its image ids are listed by {format_list(matches)}, which differ in images or categories",
            [format_path_line(manifest, "coco_catalog", path, catalog_path) for catalog_path in matches],
        )
    return next(iter(matches.items()))


def _group_boxes(annotations: list[_Annotation]) -> tuple[BoxesByImage, list[str]]:
    """The boxes by image id, and notes that count the omitted and the inverted boxes."""
    boxes: BoxesByImage = {}
    crowds, inverted = [], []
    for annotation in annotations:
        image_id = normalize_image_id(annotation.image_id)
        image_boxes = boxes.setdefault(image_id, [])
        if annotation.iscrowd:
            crowds.append(f"image {image_id}")
            continue
        x, y, width, height = annotation.bbox
        if width < 0 or height < 0:  # labeling tools write this for a box that is drawn from another corner
            inverted.append(f"image {image_id}")
        corners = min(x, x + width), min(y, y + height), max(x + width, x), max(y + height, y)
        image_boxes.append(LabeledBox(annotation.category_id, corners, annotation.score))
    notes = describe_items("crowd annotations (iscrowd) left out", crowds)
    return boxes, notes + describe_items("boxes with a negative width or height, read from their corners", inverted)


def _build_class_list(path: Path, catalog: _Catalog) -> ClassList:
    names = {category.id: category.name for category in catalog.categories}
    for category in catalog.categories:
        if names[category.id] != category.name:
            raise InputError(f"{path}: two different categories have the same id, {category.id}")
    return ClassList(names)


def _join_catalog(path: Path, catalog: _Catalog, boxes: BoxesByImage, manifest: Manifest) -> list[LabeledImage]:
    """Combine `catalog` and `boxes`. An image is stored under its `file_name`, with its `id` as an alias."""
    entries = {normalize_image_id(image.id): image for image in catalog.images}
    for image in catalog.images:
        if entries[normalize_image_id(image.id)] != image:
            raise InputError(f"{path}: two different images have the same id, {image.id}")
    if unlisted := [image_id for image_id in boxes if image_id not in entries]:
        raise InputError(f"{path}: has annotations of images that it does not list: {format_list(unlisted)}")

    image_key = manifest.settings.image_key  # if set, only that field identifies an image
    images = []
    for image_id, entry in entries.items():
        file_name = entry.file_name.strip() if image_key != "id" else ""
        image_boxes = boxes.get(image_id, [])
        size = (entry.width, entry.height) if entry.width and entry.height else infer_image_size(image_boxes)
        alias = image_id if image_key is None else ""
        images.append(LabeledImage(file_name or image_id, image_boxes, size, path, alias))
    return images
