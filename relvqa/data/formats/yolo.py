"""YOLO label directories: a text file for each image, a class list, and the photos."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from relvqa.data.formats.image_sizes import PHOTO_FILE, PhotoIndex, index_photos, read_photo_size
from relvqa.data.formats.yolo_lines import KeypointShape, parse_lines, read_lines
from relvqa.data.manifest import Manifest
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.classes import YAML_SUFFIXES, ClassList, read_class_names
from relvqa.data.regions.label_store import UNKNOWN_SIZE, LabeledImage, describe_items, write_label_store
from relvqa.data.regions.options import create_ambiguity_error, format_path_line, get_declared_path, get_relative_path
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import read_text, read_yaml
from relvqa.utils.options import convert_value

_LABEL_FILE = r"(?!(classes|labels|train|val|valid|test|readme.*)\.txt).*\.txt"
_CLASS_FILES = "classes.txt", "obj.names", "labels.txt", "_darknet.labels"
_MAX_PARENT_LEVELS = 3  # from labels/train or train/labels to the dataset's directory


@dataclass
class _LabelDirectory:
    """`labels` and `photos` are keyed by image id. A photo without a label file has no objects."""

    path: Path
    labels: dict[str, Path]
    photos: PhotoIndex
    class_files: list[Path]
    manifest: Manifest

    def write_store(self, target: Path) -> None:
        class_names = self._read_class_names()
        lines = {image_id: read_lines(path) for image_id, path in self.labels.items()}
        all_lines = [line for file_lines in lines.values() for line in file_lines]
        boxes = parse_lines(all_lines, self._read_keypoint_shape(), self.manifest)
        classes = ClassList(class_names) if class_names else ClassList.from_indices(boxes, self.path)

        remaining_boxes = iter(boxes)
        boxes_by_image = {image_id: list(islice(remaining_boxes, len(lines[image_id]))) for image_id in lines}
        image_directory = get_relative_path(self.manifest, _get_image_directory(self.path))
        images = []
        for image_id, source in (self.photos | self.labels).items():
            photo = self.photos.get(image_id)
            path = get_relative_path(self.manifest, photo) if photo else f"{image_directory}/{source.stem}"
            size = read_photo_size(photo) if photo else UNKNOWN_SIZE  # boxes are scaled when the store is opened
            images.append(LabeledImage(path, boxes_by_image.get(image_id, []), size, source))

        unlabeled = [path.name for image_id, path in self.photos.items() if image_id not in self.labels]
        unmatched = [path.name for image_id, path in self.labels.items() if self.photos and image_id not in self.photos]
        notes = describe_items("photos without a label file, which have no regions", unlabeled)
        notes += describe_items("label files without a photo", unmatched)
        write_label_store(target, self.manifest.path.parent, images, classes, notes)

    def _read_class_names(self) -> dict[int, str]:
        class_lists = [read_class_names(path) for path in self.class_files]
        if any(names != class_lists[0] for names in class_lists):
            raise create_ambiguity_error(
                self.manifest,
                f"{self.path}: the class lists {format_list(self.class_files)} differ",
                [format_path_line(self.manifest, "class_names", self.path, path) for path in self.class_files],
            )
        return class_lists[0] if class_lists else {}

    def _read_keypoint_shape(self) -> KeypointShape | None:
        for path in self.class_files:
            if path.suffix.lower() in YAML_SUFFIXES and (shape := read_yaml(path).get("kpt_shape")):
                return convert_value(shape, KeypointShape, f"{path}: kpt_shape")
        return None


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    for directory, paths in search.group_files(_LABEL_FILE).items():
        class_files = _find_class_files(search, directory)
        resolved_class_files = {path.resolve() for path in class_files}
        paths = [path for path in paths if directory.resolve() / path.name not in resolved_class_files]
        # One file that begins with numbers identifies the format; all files must then be valid.
        if any(re.match(r"\s*\d[\d.]*[\s,;]+[-\d.]", read_text(path)) for path in paths):
            labels = _index_labels(paths)
            photos = _find_adjacent_photos(directory, labels) or _find_source_photos(search, labels)
            write = _LabelDirectory(directory, labels, photos, class_files, search.manifest).write_store
            yield search.convert_labels(directory, [*paths, *photos.values(), *class_files], write)


def _index_labels(paths: list[Path]) -> dict[str, Path]:
    labels: dict[str, Path] = {}
    for path in paths:
        if (previous := labels.setdefault(normalize_image_id(path.stem), path)) != path:
            raise InputError(f"{previous} and {path} are labels of one image; keep one")
    return labels


def _find_class_files(search: RegionSearch, directory: Path) -> list[Path]:
    """The declared class list, or else those in `directory` and its parents."""
    if declared := get_declared_path(search.manifest, "class_names", directory):
        return [declared]
    paths: list[Path] = []
    for parent in [directory, *directory.absolute().parents][: _MAX_PARENT_LEVELS + 1]:
        yaml_paths = sorted(parent.glob("[!.]*.y*ml"))
        paths += [path for path in yaml_paths if re.search(r"""^["']?names["']?\s*:""", read_text(path), re.MULTILINE)]
        paths += [parent / name for name in _CLASS_FILES if (parent / name).is_file()]
        if paths and search.manifest.path.parent.resolve().is_relative_to(parent.resolve()):
            break  # files above the data directory belong to other datasets
    return paths


def _get_image_directory(directory: Path) -> Path:
    """Ultralytics' convention: the last `labels` in the path is replaced by `images`."""
    prefix, separator, suffix = directory.absolute().as_posix().rpartition("/labels")
    return Path(f"{prefix}/images{suffix}") if separator else directory


def _find_adjacent_photos(directory: Path, labels: dict[str, Path]) -> PhotoIndex:
    directories = [path for path in (directory, _get_image_directory(directory)) if path.is_dir()]
    paths = (path for parent in directories for path in sorted(parent.glob("[!.]*")))
    photos = index_photos(path for path in paths if re.fullmatch(PHOTO_FILE, path.name, re.IGNORECASE))
    if photos and photos.keys().isdisjoint(labels):
        raise InputError(
            f"{directory}: no label file ({format_list((path.name for path in labels.values()), 2)}) matches a photo "
            f"({format_list(photos.values(), 2)}); expected NAME.txt for the photo NAME.jpg. Rename the label files"
        )
    return photos


def _find_source_photos(search: RegionSearch, labels: dict[str, Path]) -> PhotoIndex:
    """The photos of predictions, which are saved in another directory.

    `save_txt` writes no file for a photo without detections, so every photo in a matching directory is included.
    """
    paths = search.data_index.list_matches(PHOTO_FILE)
    directories = {path.parent for path in paths if normalize_image_id(path.name) in labels}
    other_labels = {normalize_image_id(path.stem) for path in search.list_all_files(_LABEL_FILE)} - labels.keys()
    photos: PhotoIndex = {}
    for path in paths:
        image_id = normalize_image_id(path.name)
        if path.parent in directories and image_id not in other_labels:
            previous = photos.setdefault(image_id, path)
            if previous != path and image_id in labels and read_photo_size(previous) != read_photo_size(path):
                raise InputError(
                    f"{labels[image_id]}: matches both {previous} and {path}, which differ in size; "
                    "move the label files into the directory of their photos"
                )
    return photos
