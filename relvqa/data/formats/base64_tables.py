"""Tab-separated files with a row for each image, and the base64 arrays in them."""

import base64
import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from relvqa.data.questions.text_column import normalize_image_id
from relvqa.utils.errors import wrap_read_errors

MAX_LINE_BYTES = 2**27
_MAX_FEATURE_VALUE = 1e15


def read_tsv_rows(paths: Sequence[Path]) -> Iterator[tuple[str, list[bytes]]]:
    """Each row's location and cells, without headers and blank lines."""
    for path in paths:
        with wrap_read_errors(path), path.open("rb", buffering=2**22) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                cells = split_row(line)
                if not line.isspace() and cells[0].lower() not in (b"image_id", b"img_id"):
                    yield f"{path}, line {number}", cells


def split_row(line: bytes) -> list[bytes]:
    return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").split(b"\t")


def get_row_id(cells: list[bytes]) -> str:
    return normalize_image_id(cells[0][:200].decode(errors="replace"))


def decode_regions(count: int, boxes: bytes | str, features: bytes | str) -> tuple[np.ndarray, np.ndarray]:
    """The [count, 4] boxes and the [count, channels] features."""
    content = _decode_base64(boxes)
    corners = np.frombuffer(content, "<f8" if len(content) == 32 * count else "<f4")
    if len(corners) != 4 * count:
        raise ValueError(f"expected {4 * count} coordinates for {count} boxes; got {len(corners)}")
    return corners.reshape(count, 4), decode_features(count, features)


def decode_features(count: int, cell: bytes | str) -> np.ndarray:
    """The [count, channels] features. Files do not record float32 or float64, so it is inferred from the values."""
    values = np.frombuffer(_decode_base64(cell), "<f4")
    # Read as float32, the low half of a float64 has a random exponent, and the high half a small one.
    is_too_large = np.isfinite(values) & (np.abs(values) > _MAX_FEATURE_VALUE)
    if len(values) % 2 == 0 and is_too_large[0::2].any() and not is_too_large[1::2].any():
        values = values.view("<f8")
    channels = len(values) // max(count, 1)
    if len(values) != count * channels:
        raise ValueError(f"expected features for {count} boxes; got {len(values)} values")
    return values.reshape(count, channels)


def _decode_base64(cell: bytes | str) -> bytes:
    text = cell.encode() if isinstance(cell, str) else cell
    # Python 3 writers often leave the b'...' of a bytes literal around the field.
    return base64.b64decode(text[2:-1] if text.startswith(b"b'") else text, validate=True)
