"""Scaling a region file's boxes to pixels, and detecting boxes in the wrong format."""

from dataclasses import replace

import numpy as np

from relvqa.data.store import RegionFile
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import compute_offsets, concat_ranges

_MAX_NORMALIZED_COORDINATE = 1.5  # boxes from 0 to 1 may overshoot the image, as a detector's often do
_DEFAULT_IMAGE_SIZE = 640
_MAX_EMPTY_FRACTION = 0.5
_MAX_OUTSIDE_FRACTION = 0.1


def scale_boxes_to_pixels(file: RegionFile) -> RegionFile:
    """Scale the boxes of each image of `file` whose coordinates are normalized to [0, 1] by the size of that image."""
    nonempty = np.flatnonzero(file.counts > 0)
    if file.boxes is None or len(nonempty) == 0:
        return file
    corners = file.boxes[concat_ranges(file.starts, file.counts), 2:]
    max_coordinates = np.maximum.reduceat(corners, compute_offsets(file.counts)[nonempty]).max(1)
    normalized = nonempty[(max_coordinates > 0) & (max_coordinates <= _MAX_NORMALIZED_COORDINATE)]
    if len(normalized) == 0:
        return file

    sizes = file.sizes.astype(np.float32)
    unsized = normalized[sizes[normalized].max(1) <= _MAX_NORMALIZED_COORDINATE]
    if len(unsized):
        log_message(
            f"{file.origin}: {len(unsized):,} images have boxes from 0 to 1 and no size, so they are taken as square"
        )
        sizes[unsized] = _DEFAULT_IMAGE_SIZE
    boxes = file.boxes.astype(np.float32)
    counts = file.counts[normalized]
    boxes[concat_ranges(file.starts[normalized], counts)] *= np.tile(sizes[normalized], 2).repeat(counts, axis=0)
    return replace(file, boxes=boxes, sizes=sizes)


def require_plausible_boxes(file: RegionFile) -> None:
    """Refuse `file` if many boxes are empty or outside their image, which suggests another box format or unit."""
    if file.boxes is None:
        return
    boxes = file.boxes[concat_ranges(file.starts, file.counts)]
    sizes = file.sizes.repeat(file.counts, axis=0)
    area = _compute_area(boxes)
    visible_area = _compute_area(boxes.clip(0, np.tile(sizes, 2)))
    for is_implausible, max_fraction, problem in (
        (area == 0, _MAX_EMPTY_FRACTION, "are empty"),
        (visible_area < area / 2, _MAX_OUTSIDE_FRACTION, "lie mostly outside their image"),
    ):
        max_count = max(max_fraction * len(boxes), 1 if len(boxes) > 1 else 0)
        if is_implausible.sum() > max_count:
            row = int(is_implausible.argmax())
            width, height = sizes[row].tolist()
            raise InputError(
                f"{file.origin}: {is_implausible.sum():,} of {len(boxes):,} boxes {problem}, such as "
                f"{boxes[row].round(1).tolist()} in image {file.find_image_id(row)} of {width:g} x {height:g}; "
                "boxes must be x1, y1, x2, y2, in pixels or from 0 to 1, and sizes must be width, height"
            )


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
