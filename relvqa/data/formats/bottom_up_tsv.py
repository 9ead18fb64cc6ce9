"""The bottom-up attention TSV, and its variants from ViLBERT, LXMERT and VOLTA."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from relvqa.data.formats.base64_tables import MAX_LINE_BYTES, decode_regions, get_row_id, read_tsv_rows, split_row
from relvqa.data.regions.search import RegionSearch, group_by_directory
from relvqa.data.store import Image, RegionFile
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, wrap_read_errors

# By column count, the indices of the width, height and box count. Boxes and features follow the box count.
_COLUMNS = {6: (1, 2, 3), 7: (1, 2, 3), 10: (2, 1, 7), 13: (2, 1, 7)}
_MAX_CORRUPT_ROWS = 10  # the official test2014 files have three, each with a valid duplicate
_SAMPLE_SIZE = 32
_ROW_START = re.compile(rb"[^\t]+\t[\d.]+\t[\d.]+\t.*?(b'|\t)[A-Za-z0-9+/]{22}")


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    tables = filter(_is_region_table, search.list_files(r".*\.tsv(\.\d+)?"))
    for directory, paths in group_by_directory(tables).items():
        converted_paths = _list_converted_files(search, paths)
        search.skip_files(converted_paths, "already converted to HDF5")
        if paths := [path for path in paths if path not in converted_paths]:
            yield search.convert_images(paths[0] if len(paths) == 1 else directory, paths, _read_images(paths))


def _is_region_table(path: Path) -> bool:
    """Whether rows have a size and base64 data. A question table may also begin with three numbers."""
    rows = (cells for _, cells in islice(read_tsv_rows([path]), 3) if len(cells) >= min(_COLUMNS))
    return any(_ROW_START.match(b"\t".join(cells)) for cells in rows)


def _list_converted_files(search: RegionSearch, paths: list[Path]) -> list[Path]:
    """The `paths` whose sampled rows are all in BAN's HDF5 files. BAN's converter does not delete its inputs."""
    converted = [file for file in search.region_files if file.adjacency_rows is not None]
    if not converted:
        return []
    converted += [open_file() for open_file in search.fallbacks]
    indexed_files = [(file, {image_id: index for index, image_id in enumerate(file.ids)}) for file in converted]

    def is_converted(image: Image) -> bool:
        copies = (file.features[file.get_rows(ids[str(image.id)])] for file, ids in indexed_files if image.id in ids)
        return any(np.array_equal(copy, image.features) for copy in copies)

    samples = {path: list(_sample_images(path)) for path in paths}
    return [path for path, images in samples.items() if images and all(map(is_converted, images))]


def _sample_images(path: Path) -> Iterator[Image]:
    """The valid rows at evenly spaced offsets of `path`, which may be too large to read in full."""
    with wrap_read_errors(path), path.open("rb") as file:
        for offset in np.linspace(0, path.stat().st_size, _SAMPLE_SIZE, endpoint=False, dtype=int).tolist():
            file.seek(offset)
            if offset:
                file.readline(MAX_LINE_BYTES)  # skip the partial row
            with suppress(ValueError):
                yield _parse_row(split_row(file.readline(MAX_LINE_BYTES)), str(path))


def _read_images(paths: Sequence[Path]) -> Iterator[Image]:
    """A corrupt row is skipped only if the same image also has a valid row."""
    errors: dict[str, InputError] = {}
    valid_ids: set[str] = set()
    for location, cells in read_tsv_rows(paths):
        image_id = get_row_id(cells)
        try:
            with wrap_read_errors(f"{location}, image {image_id}"):
                image = _parse_row(cells, location)
        except InputError as error:
            errors[image_id] = error
            if len(errors) > _MAX_CORRUPT_ROWS:
                break
        else:
            valid_ids.add(image_id)
            yield image
    for image_id, row_error in errors.items():
        if image_id not in valid_ids or len(errors) > _MAX_CORRUPT_ROWS:
            raise row_error
        log_message(f"{row_error} (skipped: the image also has a valid row)")


def _parse_row(cells: list[bytes], location: str) -> Image:
    if len(cells) not in _COLUMNS:
        raise ValueError(f"expected 6 columns (bottom-up) or 10 (LXMERT); got {len(cells)}")
    width, height, count = _COLUMNS[len(cells)]
    boxes, features = decode_regions(int(cells[count]), cells[count + 1], cells[count + 2])
    return Image(get_row_id(cells), features, boxes, (float(cells[width]), float(cells[height])), location)
