"""The LMDB databases of MMF, ViLBERT and VOLTA, with a pickled record for each image."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import lmdb

from relvqa.data.formats.pickles import load_pickle
from relvqa.data.formats.records import Record, convert_record, is_grid
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import Image, RegionFile
from relvqa.utils.errors import InputError, wrap_read_errors

_SAMPLE_SIZE = 8


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    search.claim_files(search.list_files(r"lock\.mdb|.*\.lmdb-lock"))
    for path in search.list_files(r"data\.mdb|.*\.lmdb"):
        with closing(_read_records(path)) as records:
            sample = [record for _, record, _ in islice(records, _SAMPLE_SIZE)]
        as_grid = all(is_grid(record) for record in sample)
        yield search.convert_images(path, [path], _read_images(path, as_grid), "grid" if as_grid else "regions")


def _read_images(path: Path, as_grid: bool) -> Iterator[Image]:
    for image_id, record, location in _read_records(path):
        with wrap_read_errors(location):
            yield convert_record(image_id, record, location, as_grid)


def _read_records(path: Path) -> Generator[tuple[str, Record, str], None, None]:
    """Each image's id, record and location. `path` is the database's file."""
    with wrap_read_errors(path), lmdb.open(str(path), subdir=False, readonly=True, lock=False) as database:
        # LMDB memory-maps the file without checking its size, so reading a missing page would crash the process.
        expected_size = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
        if expected_size > path.stat().st_size:
            raise InputError(f"{path}: is truncated; expected {expected_size} bytes, got {path.stat().st_size}")
        with database.begin() as transaction:
            for key, value in transaction.cursor():
                if key == b"keys":
                    continue
                location = f"{path}, key {key.decode()}"
                record = load_pickle(value, location)
                if not isinstance(record, dict):
                    raise InputError(f"{location}: expected a dictionary of features and boxes; got {type(record)}")
                yield key.decode().replace("\\", "/").rpartition("/")[2], record, location
