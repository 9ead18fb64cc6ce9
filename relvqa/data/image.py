"""One image's regions as `write_store` takes them, and their validation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relvqa.utils.errors import InputError

MAX_REGIONS = 2048  # in one image; attention is quadratic in it


class Image(NamedTuple):
    """One image, as `write_store` takes it. Its arrays may also be lists or tensors."""

    id: int | str
    features: np.ndarray  # [K, C]
    boxes: np.ndarray | None = None  # [K, 4] x1, y1, x2, y2, in pixels or from 0 to 1
    size: tuple[float, float] | None = None  # width, height
    location: str = ""  # the file and position that it was read from, for error messages
    names: Sequence[str] | None = None  # each region's class
    grid: np.ndarray | None = None  # [side, side, C'] features of the whole image, row by row
    photo: str = ""  # the photo's path, relative to the store's directory
    photo_digest: str = ""
    alias: str = ""  # a second id that questions may use
    pixel_digest: str = ""  # of the decoded photo, by which `extract` recognizes a copy


def find_invalid_box(boxes: np.ndarray) -> tuple[int, str] | None:
    """The index of the first invalid box, and a description of the problem."""
    for is_invalid, problem in (
        (~np.isfinite(boxes).all(1), "is not finite"),
        ((boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1]), "is inverted; boxes must be x1, y1, x2, y2"),
    ):
        if is_invalid.any():
            return int(is_invalid.argmax()), f"the box {boxes[is_invalid.argmax()].tolist()} {problem}"
    return None


def _create_error(image: Image, problem: str) -> InputError:
    prefix = f"{image.location}, " if image.location else ""
    return InputError(f"{prefix}image {image.id}: {problem}")


def _to_numpy(value: Any) -> Any:
    if hasattr(value, "detach"):  # a tensor, which may be on a GPU, in bf16 or part of an autograd graph
        value = value.detach().cpu().float().numpy()
    return None if value is None else np.asarray(value)


def _parse_size(size: Any) -> tuple[float, float]:
    width, height = size
    return float(width), float(height)


def _convert_to_numpy(image: Image) -> Image:
    """`image` with its tensors and lists converted to NumPy arrays and Python scalars."""
    try:
        boxes = _to_numpy(image.boxes)
        if boxes is not None:
            boxes = boxes.astype(np.float32) if boxes.size else np.zeros((0, 4), np.float32)
        return image._replace(
            id=image.id.item() if hasattr(image.id, "item") else image.id,
            features=np.asarray(_to_numpy(image.features)),
            boxes=boxes,
            size=None if image.size is None else _parse_size(image.size),
            names=None if image.names is None else [str(name) for name in image.names],
            grid=_to_numpy(image.grid),
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise _create_error(image, f"features, boxes and size must be regular arrays of numbers: {error}") from error


def _find_problem(image: Image, first: Image) -> str | None:
    """Describe why `image` is invalid, or inconsistent with `first`, the first image that has regions."""
    features = image.features
    is_empty = features.shape[:1] == (0,)  # an empty list has no width
    if not is_empty:
        if features.ndim != 2 or features.dtype.kind not in "fiub" or features.shape[1] == 0:
            return f"features must be a numeric [regions, width] matrix, not {features.dtype} {features.shape}"
        if len(features) > MAX_REGIONS:
            return f"has {len(features)} regions; the limit is {MAX_REGIONS}"
        if features.shape[1] != first.features.shape[1]:
            return f"features are {features.shape[1]} wide, but image {first.id}'s are {first.features.shape[1]}"
        if not np.isfinite(features).all():
            return "features hold NaN or infinity"
    for field in ("boxes", "names", "grid"):
        if (getattr(image, field) is None) != (getattr(first, field) is None):
            return f"either it or image {first.id} has no {field}, while the other has"
    if image.names is not None and len(image.names) != len(features):
        return f"has {len(features)} regions but {len(image.names)} names"
    return _find_grid_problem(image.grid, first.grid) or _find_box_problem(image)


def _find_grid_problem(grid: np.ndarray | None, first: np.ndarray | None) -> str | None:
    if grid is None or first is None:
        return None
    if grid.ndim != 3 or grid.shape[0] != grid.shape[1] or grid.shape != first.shape:
        return f"the grid must be [side, side, width], with one shape in all images; got {grid.shape}"
    return None if np.isfinite(grid).all() else "the grid holds NaN or infinity"


def _find_box_problem(image: Image) -> str | None:
    if image.boxes is None:
        return None
    if image.boxes.shape != (len(image.features), 4):
        return f"has {len(image.features)} regions but boxes of shape {image.boxes.shape}"
    if invalid_box := find_invalid_box(image.boxes):
        return invalid_box[1]
    if image.size is None or not (np.isfinite(image.size).all() and min(image.size) > 0):
        return f"needs a positive width and height, not {image.size}"
    return None


def validate_images(images: Iterable[Image], path: Path) -> tuple[Image, Iterator[Image]]:
    """The first image that has regions, which sets the store's shapes, and all `images`, validated against it."""
    remaining = map(_convert_to_numpy, images)
    leading = []
    for image in remaining:
        leading.append(image)
        if image.features.shape[:1] != (0,):
            break
    if not leading or leading[-1].features.shape in ((0,), (0, 0)):
        raise InputError(f"{path}: there are no {'regions' if leading else 'images'} to store")
    first = leading[-1]

    def validate_image(image: Image) -> Image:
        if problem := _find_problem(image, first):
            raise _create_error(image, problem)
        return image

    return validate_image(first), map(validate_image, chain(leading, remaining))
