"""Feature maps, converted to one region for each cell."""

import math

import numpy as np

from relvqa.data.store import Image
from relvqa.utils.errors import InputError

COMMON_CELL_COUNTS = 49, 196
_CELL_PIXELS = 32


def convert_grid(image_id: str, cells: np.ndarray, location: str) -> Image:
    """Convert `cells` of shape [H, W, C], [C, H, W], or flattened with H = W, to regions in row-major order."""
    if cells.ndim == 4 and len(cells) == 1:
        cells = cells[0]
    if cells.ndim == 2:
        cells = cells if len(cells) in COMMON_CELL_COUNTS else cells.T
        side = math.isqrt(len(cells))
        cells = cells.reshape(side, side, -1)
    elif cells.ndim != 3:
        raise InputError(f"{location}: expected a grid with 2 or 3 axes; got shape {cells.shape}")
    elif _is_channels_first(cells.shape, location):
        cells = cells.transpose(1, 2, 0)
    rows, columns, _ = cells.shape
    top, left = np.divmod(np.arange(rows * columns), columns)
    boxes = np.stack([left, top, left + 1, top + 1], axis=1) * float(_CELL_PIXELS) - [0, 0, 1, 1]
    size = _CELL_PIXELS * columns, _CELL_PIXELS * rows
    return Image(image_id, cells.reshape(rows * columns, -1), boxes, size, location)


def _is_channels_first(shape: tuple[int, ...], location: str) -> bool:
    """If two adjacent axes are equal, the third has the channels. Otherwise an axis over twice as long does."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return middle == last
    if first > 2 * max(middle, last) or last > 2 * max(first, middle):
        return first > last
    raise InputError(
        f"{location}: the axes of a grid of shape {shape} are ambiguous, as its channels may be first or last; "
        "write these features as a region store, as docs/regions.md shows"
    )
