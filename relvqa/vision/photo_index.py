"""The photos in a directory, as files or embedded in Parquet, and their ids in a store."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relvqa.data.file_index import FileIndex
from relvqa.data.image_ids import (
    DIGEST_PREFIX,
    assign_image_ids,
    get_image_name,
    is_suffix_match,
    list_suffixes,
    normalize_path,
)
from relvqa.data.parquet import format_photo_location, hash_photo_bytes, read_embedded_photos
from relvqa.data.questions.text_column import PHOTO_SUFFIX
from relvqa.data.store import to_mirrored_id
from relvqa.utils.console import log_message, track_progress
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import hash_values
from relvqa.vision.photos import PhotoBytes, PhotoSource

_SAMPLED_BYTES = 2**16


class PhotoRecord(NamedTuple):
    """A photo to extract.

    Args:
        file: The absolute path of the photo, or of its Parquet file.
        relative_path: The path from which its id is derived. For an embedded photo, "DIGEST/NAME".
        digest: The digest of the photo's bytes.
        row: The Parquet row of an embedded photo.
    """

    file: Path
    relative_path: str
    digest: str
    row: int | None = None

    @property
    def location(self) -> str:
        return str(self.file) if self.row is None else format_photo_location(self.file, self.row)


class StoredPhoto(NamedTuple):
    """What a store records about an image's photo. `pixel_digest` may be empty."""

    location: str
    digest: str
    pixel_digest: str


def _hash_file_ends(path: Path) -> str:
    """Hash the size and both ends of a file, which detects a changed photo without reading all of it."""
    with wrap_read_errors(path), path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
        size = path.stat().st_size
        file.seek(max(0, size - _SAMPLED_BYTES))
        return hash_values(size, start, file.read())


def _list_embedded_photos(path: Path) -> Iterator[PhotoRecord]:
    for row, name, content in read_embedded_photos(path):
        photo_digest = hash_photo_bytes(content)
        relative_path = f"{photo_digest.removeprefix(DIGEST_PREFIX)}/{get_image_name(name)}".rstrip("/")
        yield PhotoRecord(path, relative_path, photo_digest, row)


def find_photos(root: Path) -> tuple[list[PhotoRecord], list[str]]:
    """Return the photos at any depth below `root`, and a message for each unreadable file."""
    base = next(path for path in (root, *root.parents) if path.is_dir())  # `root` may be a file or a glob
    resolved_base = base.resolve()
    records: dict[str, PhotoRecord] = {}
    problems = []
    for path in track_progress(FileIndex(root).find_all(rf".+({PHOTO_SUFFIX}|\.parquet)"), "Listing photos"):
        relative_path = path.relative_to(base)
        file = resolved_base / relative_path  # symlinks below `base` are kept, since their names identify the photos
        try:
            if path.suffix.lower() == ".parquet":
                for record in _list_embedded_photos(file):
                    records.setdefault(record.relative_path, record)
            else:
                records[str(relative_path)] = PhotoRecord(file, str(relative_path), _hash_file_ends(path))
        except InputError as error:
            problems.append(str(error))
    if not records:
        expected = "expected JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF files, or Parquet files with embedded photos"
        raise InputError(problems[0] if problems else f"{root}: holds no photos; {expected}")
    return list(records.values()), problems


def _match_stored_photos(records: list[PhotoRecord], stored: dict[str, StoredPhoto]) -> dict[str, PhotoRecord]:
    """Return by id the `records` that are in `stored`: matched by location, or else by digest if they have moved."""
    by_location = {(get_image_name(key), photo.location): key for key, photo in stored.items()}
    by_digest = defaultdict(list)
    for image_id, photo in stored.items():
        by_digest[get_image_name(image_id), photo.digest].append(image_id)

    def find_by_location(record: PhotoRecord, name: str) -> list[str]:
        locations = (record.location, os.path.realpath(record.file)) if record.row is None else ()
        return [by_location[name, location] for location in locations if (name, location) in by_location]

    def find_moved(record: PhotoRecord, name: str) -> list[str]:
        if record.row is not None:
            return by_digest[name, record.digest]
        return [
            image_id
            for image_id in by_digest[name, record.digest]
            if is_suffix_match(normalize_path(image_id), normalize_path(record.location))
            and not (stored[image_id].pixel_digest and Path(stored[image_id].location).exists())
        ]

    matches: dict[str, PhotoRecord] = {}
    for find_ids in (find_by_location, find_moved):
        matched_records = set(matches.values())
        for record in (record for record in records if record not in matched_records):
            image_ids = find_ids(record, get_image_name(record.relative_path))
            if free_ids := [image_id for image_id in image_ids if image_id not in matches]:
                matches[free_ids[0]] = record
    return matches


def _assign_new_ids(records: list[PhotoRecord], stored: dict[str, StoredPhoto]) -> dict[str, PhotoRecord]:
    """Return `records` by new id. A path is extended by parent directories until it differs from those stored."""
    new_paths = {record.relative_path for record in records}
    stored_paths = (normalize_path(path) for key, photo in stored.items() for path in (key, photo.location))
    stored_suffixes = {suffix for parts in stored_paths for suffix in list_suffixes(parts)}
    by_path = {}
    for record in records:
        path = record.relative_path
        parents = list(record.file.parts[1 : -len(Path(path).parts)]) if record.row is None else []
        is_used = normalize_path(path) in stored_suffixes
        while parents and is_used:
            path = f"{parents.pop()}/{path}"
            is_used = normalize_path(path) in stored_suffixes or path in new_paths
        by_path[path] = record
    return {image_id: by_path[path] for path, image_id in assign_image_ids(by_path, stored).items()}


def select_pending(records: list[PhotoRecord], stored: dict[str, StoredPhoto], mirror: bool) -> dict[str, PhotoRecord]:
    """Return by id the photos that are new, changed, moved or lack a requested mirror image. No stored id changes."""
    matches = _match_stored_photos(records, stored)
    if changed := [record.location for key, record in matches.items() if stored[key].digest != record.digest]:
        log_message(f"Replacing the regions of {len(changed):,} photos whose files changed: {format_list(changed)}")

    def is_current(image_id: str, record: PhotoRecord) -> bool:
        photo = stored.get(image_id)
        if photo is None or photo.digest != record.digest:
            return False
        return photo.location == record.location or not photo.pixel_digest  # a new location needs no network

    matched_records = set(matches.values())
    return _assign_new_ids([record for record in records if record not in matched_records], stored) | {
        image_id: record
        for image_id, record in matches.items()
        if not is_current(image_id, record) or (mirror and not is_current(to_mirrored_id(image_id), record))
    }


def read_sources(records: dict[str, PhotoRecord]) -> Iterator[tuple[str, PhotoSource]]:
    """Yield each id with its photo. Embedded photos are streamed, one Parquet file at a time."""
    embedded_ids: dict[Path, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for image_id, record in records.items():
        if record.row is None:
            yield image_id, record.file
        else:
            embedded_ids[record.file][record.digest].append(image_id)
    for path, ids_by_digest in embedded_ids.items():
        for row, _, content in read_embedded_photos(path):
            for image_id in ids_by_digest.pop(hash_photo_bytes(content), ()):
                yield image_id, PhotoBytes(f"{path}, row {row + 1}", content)
