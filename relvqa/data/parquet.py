"""Parquet files: their rows, and the photos that Hugging Face embeds in them as bytes."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from relvqa.data.image_ids import DIGEST_PREFIX, EmbeddedPhoto
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import hash_values

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
_LOCATION = re.compile(r"(.+)#row=(\d+)")

PhotoFactory = Callable[[str, bytes], object]  # builds a cell's value from a photo's recorded path and its bytes


def hash_photo_bytes(content: bytes) -> str:
    return DIGEST_PREFIX + hash_values(content)


def _read_records(path: Path, build_photo: PhotoFactory, start: int = 0) -> Iterator[dict[str, Any]]:
    """The rows from index `start`, decoded one batch at a time."""
    try:
        from pyarrow import parquet
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow: pip install 'relvqa[parquet]'") from None
    with wrap_read_errors(path), parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        converters = {field.name: _build_converter(field.type, build_photo) for field in file.schema_arrow}
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        for name, feature in metadata.get("info", {}).get("features", {}).items():
            if class_names := _get_class_names(feature):
                converters[name] = partial(_convert_class_label, class_names)
        for group in range(file.num_row_groups):
            if start >= (row_count := file.metadata.row_group(group).num_rows):
                start -= row_count
                continue
            for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                for record in batch.slice(min(start, len(batch))).to_pylist():
                    yield {name: converters[name](value) for name, value in record.items()}
                start = max(0, start - len(batch))


def _get_class_names(feature: Any) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel` feature, or of a list of them."""
    if isinstance(feature, list):
        return _get_class_names(feature[0])
    if feature.get("_type") in ("Sequence", "List", "LargeList"):
        return _get_class_names(feature["feature"])
    return feature.get("names") if feature.get("_type") == "ClassLabel" else None


def _convert_class_label(class_names: list[str], value: Any) -> Any:
    """-1 marks a withheld label."""
    if isinstance(value, list):
        return [_convert_class_label(class_names, item) for item in value]
    if not isinstance(value, int):
        return value
    return None if value == -1 else class_names[value]


def _build_converter(data_type: Any, build_photo: PhotoFactory) -> Callable[[Any], Any]:
    """A function from pyarrow's Python value of `data_type` to the value that JSON or CSV would give."""
    from pyarrow import types

    if types.is_dictionary(data_type):
        return _build_converter(data_type.value_type, build_photo)
    if types.is_float32(data_type) or types.is_float16(data_type):
        scalar_type = np.float32 if types.is_float32(data_type) else np.float16
        return lambda value: None if value is None else float(str(scalar_type(value)))  # shortest exact decimal
    if types.is_map(data_type):
        key, item = (_build_converter(part, build_photo) for part in (data_type.key_type, data_type.item_type))
        return lambda pairs: None if pairs is None else {key(name): item(value) for name, value in pairs}
    if types.is_struct(data_type):
        fields = {field.name: _build_converter(field.type, build_photo) for field in data_type}

        def convert_struct(record: dict[str, Any] | None) -> Any:
            if record is not None and isinstance(record.get("bytes"), bytes):
                return build_photo(record.get("path") or "", record["bytes"])
            return record and {name: fields[name](value) for name, value in record.items()}

        return convert_struct
    if hasattr(data_type, "value_type"):  # every kind of list
        element = _build_converter(data_type.value_type, build_photo)
        return lambda values: None if values is None else [element(value) for value in values]
    return lambda value: _convert_bytes(value, build_photo) if isinstance(value, bytes) else value


def _convert_bytes(content: bytes, build_photo: PhotoFactory) -> object:
    """A binary cell holds UTF-8 text or a photo. Any other bytes are escaped."""
    with suppress(UnicodeDecodeError):
        return content.decode()
    with suppress(UnidentifiedImageError), Image.open(io.BytesIO(content)):
        return build_photo("", content)
    return content.decode(errors="backslashreplace")


def read_parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's location, for messages, and its values by column. An embedded photo is an `EmbeddedPhoto`."""
    records = _read_records(path, lambda name, content: EmbeddedPhoto(name, hash_photo_bytes(content)))
    return ((f"{path}, row {number}", record) for number, record in enumerate(records, 1))


def read_embedded_photos(path: Path, start: int = 0) -> Iterator[tuple[int, str, bytes]]:
    """The row index, name and bytes of each embedded photo, from row `start`.

    The name is the row's `image_id` if the row has one photo, and else the path recorded with the bytes, if any.
    """
    photos: list[tuple[str, bytes]] = []
    for index, record in enumerate(_read_records(path, lambda *photo: photos.append(photo), start), start):
        image_id = record.get("image_id") if len(photos) == 1 else None
        for name, content in photos:
            yield index, name if image_id is None else str(image_id), content
        photos.clear()


def format_photo_location(path: Path | str, row: int) -> str:
    """The location that a region store records as the path of an embedded photo."""
    return f"{path}#row={row}"


def load_embedded_photo(location: Path, photo_digest: str) -> bytes | None:
    """The bytes at `location`, from `format_photo_location`; None if no photo there has `photo_digest`."""
    if (match := _LOCATION.fullmatch(str(location))) is None:
        return None
    path, row = Path(match[1]), int(match[2])
    with suppress(InputError):
        photos = takewhile(lambda photo: photo[0] == row, read_embedded_photos(path, row))
        return next((content for *_, content in photos if hash_photo_bytes(content) == photo_digest), None)
    return None
