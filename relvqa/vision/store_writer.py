"""Adding images to a region store: resumable, and with bit-identical regions for photos with identical pixels."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from relvqa.data.store import Image, is_store, open_store, to_mirrored_id, to_original_id, write_store
from relvqa.data.text_side import EXTRACTOR_PREFIX, is_same_extractor
from relvqa.utils.errors import InputError
from relvqa.utils.files import acquire_write_lock
from relvqa.vision.photo_index import PhotoRecord, StoredPhoto
from relvqa.vision.settings import ExtractorSettings, parse_recorded_settings

_SAVE_INTERVAL_SECONDS = 30.0  # bounds the work that a killed process loses

_PixelKey = tuple[str, bool]  # the digest of a photo's pixels, and whether the image is its mirror image


def _get_pixel_key(image_id: str, pixel_digest: str) -> _PixelKey:
    return pixel_digest, to_original_id(image_id) != image_id


class StoreWriter:
    """Writes images to part files in a hidden directory beside the store at `path`, and finally merges them into it."""

    def __init__(self, path: Path) -> None:
        if path.exists() and (path.is_dir() or not is_store(path)):
            raise InputError(f"{path}: exists and is not a region store; choose another --out")
        self.path = path
        self.records: dict[str, PhotoRecord] = {}  # of the photos to be added, by image id
        self._parts_directory = path.with_name(f".{path.name}.parts")
        self._extractor = ""
        self._pixel_keys: set[_PixelKey] = set()  # stored, or scheduled for extraction
        self._scheduled: dict[str, str] = {}  # image id -> pixel digest
        self._copies: dict[_PixelKey, list[str]] = defaultdict(list)  # ids that take the regions of another image
        self._buffer: list[Image] = []
        self._last_save_time = time.monotonic()

    def _list_files(self) -> list[Path]:
        """Return the store and the part files, oldest first."""
        return [*([self.path] if self.path.exists() else []), *sorted(self._parts_directory.glob("[0-9]*.h5"))]

    def read_settings(self) -> ExtractorSettings | None:
        """Return the settings that the existing store or its part files record, if any."""
        files = self._list_files()
        identity = open_store(files[0]).extractor if files else None
        if identity is None or not identity.startswith(EXTRACTOR_PREFIX):
            return None
        return parse_recorded_settings(identity, files[0])[0]

    @contextmanager
    def open(self, extractor: str) -> Iterator[dict[str, StoredPhoto]]:
        """Lock the store, and yield the photo of each stored image by id. Merges on a normal exit."""
        self._extractor = extractor
        with acquire_write_lock(self._parts_directory / ".lock", f"{self.path}: another process is extracting into it"):
            try:
                try:
                    yield self._read_stored_photos()
                finally:
                    self._flush_buffer()
                if self._copies:
                    self._write_part(self._build_copies(self._list_files()))
                self._merge_parts()
            finally:
                if self._list_files() in ([], [self.path]):
                    shutil.rmtree(self._parts_directory, ignore_errors=True)

    def _read_stored_photos(self) -> dict[str, StoredPhoto]:
        photos = {}
        directory = self.path.resolve().parent
        for file in map(open_store, self._list_files()):
            if not is_same_extractor(file.extractor, self._extractor):
                raise InputError(
                    f"{file.path}: holds features from {file.extractor or 'an unrecorded extractor'}, which cannot "
                    f"be mixed with those from {self._extractor}; choose another --out"
                )
            self._pixel_keys.update(map(_get_pixel_key, file.ids, file.pixel_digests))
            for image in file.iterate_images():
                location = os.path.normpath(directory / image.photo)
                photos[str(image.id)] = StoredPhoto(location, image.photo_digest, image.pixel_digest)
        return photos

    def register_photo(self, photo_id: str, pixel_digest: str, mirror: bool) -> bool:
        """Return whether the photo must be extracted. If not, it gets the regions of a photo with the same pixels."""
        image_ids = [photo_id, to_mirrored_id(photo_id)] if mirror else [photo_id]
        for image_id in image_ids:
            key = _get_pixel_key(image_id, pixel_digest)
            if key in self._pixel_keys:
                self._copies[key].append(image_id)
            else:
                self._pixel_keys.add(key)
                self._scheduled[image_id] = pixel_digest
        return any(image_id in self._scheduled for image_id in image_ids)

    def add_images(self, images: Iterable[Image]) -> None:
        """Add the extractor's output for registered photos."""
        for image in images:
            if pixel_digest := self._scheduled.pop(str(image.id), None):
                self._buffer.append(self._attach_photo(image._replace(pixel_digest=pixel_digest)))
        if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
            self._flush_buffer()

    def _attach_photo(self, image: Image) -> Image:
        record = self.records[to_original_id(str(image.id))]
        location = os.path.relpath(record.location, self.path.resolve().parent)
        return image._replace(photo=location, photo_digest=record.digest)

    def _flush_buffer(self) -> None:
        if self._buffer:
            self._write_part(self._buffer)
        self._buffer = []
        self._last_save_time = time.monotonic()

    def _write_part(self, images: Iterable[Image]) -> None:
        write_store(self._parts_directory / f"{time.time_ns():020}.h5", images, self._extractor)

    def _build_copies(self, files: list[Path]) -> Iterator[Image]:
        for path in files:
            for image in open_store(path).iterate_images():
                for image_id in self._copies.pop(_get_pixel_key(str(image.id), image.pixel_digest), ()):
                    yield self._attach_photo(image._replace(id=image_id))

    def _read_latest_images(self, files: list[Path]) -> Iterator[Image]:
        """Yield each image's latest version. There may be thousands of part files, so only one is open at a time."""
        digests: dict[str, str] = {}
        for path in reversed(files):
            for image in open_store(path).iterate_images():
                # A changed photo's mirror image is stale unless it was extracted again.
                if image.id not in digests and digests.get(to_original_id(str(image.id))) in (None, image.photo_digest):
                    digests[str(image.id)] = image.photo_digest
                    yield image

    def _merge_parts(self) -> None:
        files = self._list_files()
        if parts := [path for path in files if path != self.path]:
            write_store(self.path, self._read_latest_images(files), self._extractor)
            for part in parts:
                part.unlink()
