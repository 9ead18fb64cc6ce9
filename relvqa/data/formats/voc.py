"""Pascal VOC annotations: an XML file for each image."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from relvqa.data.formats.image_sizes import PHOTO_FILE, PhotoIndex, index_photos, infer_image_size
from relvqa.data.image_ids import get_image_name
from relvqa.data.manifest import Manifest, as_list
from relvqa.data.regions.classes import ClassList, LabeledBox, normalize_class_name
from relvqa.data.regions.label_store import LabeledImage, describe_items, write_label_store
from relvqa.data.regions.options import create_ambiguity_error, get_declared_path, get_relative_path
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile
from relvqa.utils.errors import InputError, format_list, wrap_read_errors

_FILE_NAME = r".*\.xml"
_PHOTO_DIRECTORIES = "JPEGImages", "images"  # beside the directory of the XML files
_CORNER_TAGS = "xmin", "ymin", "xmax", "ymax"


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    """The files of all splits share one class list."""
    if not (paths := search.list_files(_FILE_NAME)):
        return
    class_file = get_declared_path(search.manifest, "class_names", search.region_index.root)
    other_paths = [] if class_file else sorted(set(search.list_all_files(_FILE_NAME)) - set(paths))
    photos = search.data_index.list_matches(PHOTO_FILE)

    def write_store(target: Path) -> None:
        images, notes = _read_images(paths, index_photos(photos), search.manifest)
        boxes = [box for image in images for box in image.boxes]
        boxes += [box for path in other_paths for box in _read_boxes(path, _parse_xml(path))]
        write_label_store(target, search.manifest.path.parent, images, ClassList.from_names(boxes, class_file), notes)

    inputs = [*paths, *other_paths, *photos, *as_list(class_file)]
    yield search.convert_labels(search.region_index.root, inputs, write_store)


def _read_images(paths: list[Path], photos: PhotoIndex, manifest: Manifest) -> tuple[list[LabeledImage], list[str]]:
    images, skipped, difficult, parts = [], [], [], []
    for path in paths:
        root = _parse_xml(path)
        if root.tag != "annotation":
            skipped.append(f"{path.name} is CVAT's own XML" if root.tag == "annotations" else path.name)
            continue
        images.append(_read_image(path, root, photos, manifest))
        difficult += [path.name for flag in root.iterfind("object/difficult") if (flag.text or "").strip() == "1"]
        parts += [path.name for _ in root.iterfind("object/part")]
    if not images:
        raise InputError(
            f"{paths[0].parent}: expected Pascal VOC files, with the root element <annotation>; got none "
            f"({format_list(skipped, 3)}). Export the boxes as Pascal VOC, COCO or YOLO"
        )
    _require_distinct_ids(images, manifest)
    notes = describe_items("objects marked difficult, which are kept", difficult)
    notes += describe_items("parts of objects left out", parts)
    notes += describe_items("XML files that are not Pascal VOC", skipped)
    return images, notes


def _parse_xml(path: Path) -> ElementTree.Element:
    with wrap_read_errors(path):
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_image(path: Path, root: ElementTree.Element, photos: PhotoIndex, manifest: Manifest) -> LabeledImage:
    """An image's id is the name of its XML file, as in the VOC devkit, and `<filename>` is an alias."""
    file_name = root.findtext("filename", "").strip()
    name = file_name if file_name and manifest.settings.image_key == "file_name" else path.stem
    image_id = get_image_name(name)
    photo_paths = (path.parent.with_name(part) / file_name for part in _PHOTO_DIRECTORIES if path.parent.name)
    directory = get_relative_path(manifest, next(filter(Path.is_file, photo_paths), path).parent).split("/")
    image_path = "/".join([*(part for part in directory if part.lower() != "annotations"), name])
    alias = get_image_name(file_name) if manifest.settings.image_key is None else ""
    boxes = _read_boxes(path, root)
    width, height = (_read_number(path, root, f"size/{tag}", default="0") for tag in ("width", "height"))
    if not (width and height):  # LabelImg writes 0 for a photo that it fails to measure
        width, height = infer_image_size(boxes, photos.get(image_id))
    return LabeledImage(image_path, boxes, (width, height), path, "" if alias == image_id else alias)


def _read_boxes(path: Path, root: ElementTree.Element) -> list[LabeledBox]:
    """Only the direct children of `<object>` are read: a `<part>` has its own name and box."""
    boxes: list[LabeledBox] = []
    for element in root.iterfind("object"):
        name = normalize_class_name(element.findtext("name", ""))
        if not name:
            raise InputError(f"{path}: expected a <name> in each <object>; object {len(boxes) + 1} has none")
        x1, y1, x2, y2 = (_read_number(path, element, f"bndbox/{tag}") for tag in _CORNER_TAGS)
        # Coordinates are 1-based and inclusive, but some tools write 0.
        corners = max(min(x1, x2) - 1, 0), max(min(y1, y2) - 1, 0), max(x1, x2), max(y1, y2)
        boxes.append(LabeledBox(name, corners))
    return boxes


def _read_number(path: Path, element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = element.findtext(tag, "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{path}: expected a number in {element.tag}/{tag}; got {text!r}") from None


def _require_distinct_ids(images: list[LabeledImage], manifest: Manifest) -> None:
    sources = {get_image_name(image.path): image.source for image in images}
    for image in images:
        if image.alias in sources:
            raise create_ambiguity_error(
                manifest,
                f"{image.source}: its <filename> is {image.alias}, which is also the name of {sources[image.alias]}. "
                "Images can be identified by <filename> (file_name) or by the XML file's name (id)",
                ["image_key: file_name", "image_key: id"],
            )
