"""Feature records: one image's arrays by name, as stored in .npz, .npy and LMDB files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relvqa.data.formats.base64_tables import decode_regions
from relvqa.data.formats.grids import COMMON_CELL_COUNTS, convert_grid
from relvqa.data.formats.image_sizes import compute_extent
from relvqa.data.store import Image
from relvqa.utils.errors import InputError

Record = Mapping[str, Any]

FEATURE_KEYS = "x", "features", "feature", "image_feat", "feats", "feat", "image_feature", "image_features", "arr_0"
BOX_KEYS = "bbox", "boxes", "bboxes", "box", "image_bboxes", "image_bb"
_WIDTH_KEYS = "image_w", "width", "image_width", "img_w"
_HEIGHT_KEYS = "image_h", "height", "image_height", "img_h"
_COUNT_KEYS = "n_objects", "objectsNum", "num_objects"  # not MMF's num_boxes, which counts high-confidence rows
_MIN_CHANNELS = 512  # of a leading axis that is taken to be the channels


def get_field(record: Record, keys: Sequence[str]) -> Any:
    """The value of the first of `keys` that `record` has, or None."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


def is_grid(record: Record) -> bool:
    """Whether `record` has no boxes, and features with the shape of a feature map."""
    shape = np.shape(get_field(record, FEATURE_KEYS))
    if get_field(record, BOX_KEYS) is not None or len(shape) < 2:
        return False
    if len(shape) == 3 and shape[0] == 1:
        shape = shape[1:]
    is_transposed = shape[1] in COMMON_CELL_COUNTS and shape[0] >= _MIN_CHANNELS
    return len(shape) > 2 or shape[0] in COMMON_CELL_COUNTS or is_transposed


def convert_record(image_id: str, record: Record, location: str, as_grid: bool) -> Image:
    features = get_field(record, FEATURE_KEYS)
    boxes = get_field(record, BOX_KEYS)
    if features is None:
        raise InputError(f"{location}: holds no features; expected one of {', '.join(FEATURE_KEYS)}")
    if isinstance(features, str | bytes):  # VOLTA and ViLBERT store the cells of a TSV row
        boxes, features = decode_regions(int(record["num_boxes"]), boxes, features)
    features = _squeeze_batch_axis(features)
    if as_grid:
        return convert_grid(image_id, features, location)

    valid_rows = slice(_get_region_count(record, features, location))
    if boxes is None:
        _validate_boxless_record(record, features, location)
        return Image(image_id, features[valid_rows], location=location)
    boxes = _squeeze_batch_axis(boxes).astype(np.float32)
    if has_box_columns(boxes):
        boxes = boxes[:, :4]
    # OpenVQA's VQA files are transposed. Their keys identify them even if the matrix is square.
    is_openvqa = "bbox" in record and "image_w" in record
    if features.ndim == 2 and features.shape[1] == len(boxes) and (len(features) != len(boxes) or is_openvqa):
        features = features.T
    return Image(image_id, features[valid_rows], boxes[valid_rows], _get_size(record, boxes[valid_rows]), location)


def has_box_columns(columns: np.ndarray) -> bool:
    """Whether `columns` are x1, y1, x2, y2, followed by the width and height or by the area."""
    if columns.ndim != 2 or columns.shape[1] not in (5, 6):
        return False
    sides = columns[:, 2:4] - columns[:, :2]
    expected = sides if columns.shape[1] == 6 else sides.prod(1, keepdims=True)
    tolerance = 0.02 if columns.max(initial=0) < 2 else 1.01  # one pixel, normalized or not
    return bool(np.allclose(columns[:, 4:], expected, atol=tolerance))


def _squeeze_batch_axis(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array[0] if array.ndim == 3 and len(array) == 1 else array


def _get_region_count(record: Record, features: np.ndarray, location: str) -> int | None:
    if (count := get_field(record, _COUNT_KEYS)) is None:
        return None
    count = int(np.asarray(count).item())
    if not 0 <= count <= len(features):
        raise InputError(f"{location}: expected an object count from 0 to {len(features)}; got {count}")
    return count


def _get_size(record: Record, boxes: np.ndarray) -> tuple[float, float]:
    width = get_field(record, _WIDTH_KEYS)
    height = get_field(record, _HEIGHT_KEYS)
    if width is None or height is None:
        return compute_extent(boxes)
    return np.asarray(width, float).item(), np.asarray(height, float).item()


def _validate_boxless_record(record: Record, features: np.ndarray, location: str) -> None:
    """Reject boxes under an unknown key, which would be dropped, and `features` that may be transposed."""
    for key, value in record.items():
        shape: tuple[int, ...] = getattr(value, "shape", ())
        if key not in FEATURE_KEYS and len(shape) == 2 and shape[0] in features.shape and 4 <= shape[1] <= 6:
            raise InputError(f"{location}: the array {key!r} looks like boxes; to read it as boxes, rename it 'boxes'")
    if features.ndim == 2 and len(features) >= max(_MIN_CHANNELS, 4 * features.shape[1]):
        raise InputError(
            f"{location}: the axes of features of shape {features.shape} are ambiguous without boxes; "
            "save them as [regions, channels], or write a region store, as docs/regions.md shows"
        )
