"""Image sizes, for region files that do not record them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from relvqa.data.questions.text_column import PHOTO_SUFFIX, normalize_image_id
from relvqa.data.regions.classes import LabeledBox
from relvqa.utils.errors import wrap_read_errors

PhotoIndex = dict[str, Path]  # by image id

PHOTO_FILE = f".+{PHOTO_SUFFIX}"
_TRANSPOSED_ORIENTATIONS = 5, 6, 7, 8  # the EXIF orientations that swap width and height


def index_photos(paths: Iterable[Path]) -> PhotoIndex:
    return {normalize_image_id(path.name): path for path in paths}


def read_photo_size(path: Path) -> tuple[float, float]:
    """The width and height in the file's header, after applying the EXIF orientation."""
    with wrap_read_errors(path), Image.open(path) as photo:
        is_transposed = photo.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return (photo.height, photo.width) if is_transposed else photo.size


def compute_extent(boxes: np.ndarray) -> tuple[float, float]:
    """The maximum x2 and y2 of `boxes` [N, 4], each at least 1."""
    width, height = boxes[:, 2:4].max(0, initial=1).tolist()
    return width, height


def infer_image_size(boxes: Iterable[LabeledBox], photo: Path | None = None) -> tuple[float, float]:
    """The size of `photo` if there is one, and otherwise the extent of `boxes`."""
    return read_photo_size(photo) if photo else compute_extent(np.reshape([box.box for box in boxes], (-1, 4)))
