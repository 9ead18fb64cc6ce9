"""`relvqa extract`, which writes a region store from photos, and the extraction of one photo for `relvqa ask`."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from relvqa.config import Device, ExtractorConfig
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.store import write_store
from relvqa.data.text_side import EXTRACTOR_PREFIX
from relvqa.utils.console import log_message, track_progress
from relvqa.utils.devices import choose_device, enable_fast_settings
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import get_or_build_cache_entry, hash_file, hash_values
from relvqa.utils.outputs import require_outside_runs
from relvqa.vision.extractor import Extractor, Photo
from relvqa.vision.photo_index import PhotoRecord, find_photos, read_sources, select_pending
from relvqa.vision.photos import PhotoSource, hash_pixels
from relvqa.vision.settings import choose_settings, parse_recorded_settings
from relvqa.vision.store_writer import StoreWriter

_PREFETCH_COUNT = 32


def _decode_photos(
    extractor: Extractor, pending: dict[str, PhotoRecord], problems: list[str]
) -> Iterator[tuple[Photo, str]]:
    """Yield each readable photo and its pixel digest, decoded in background threads. Errors go to `problems`."""

    def decode_photo(image_id: str, source: PhotoSource) -> tuple[Photo, str]:
        return extractor.open(image_id, source), hash_pixels(source)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        submissions = (pool.submit(decode_photo, *item) for item in read_sources(pending))
        futures: deque[Future[tuple[Photo, str]]] = deque(islice(submissions, _PREFETCH_COUNT))
        while futures:
            futures.extend(islice(submissions, 1))
            try:
                yield futures.popleft().result()
            except InputError as error:
                problems.append(str(error))
                log_message(f"Skipped {error}")


def _run_networks(
    extractor: Extractor, photos: Iterator[tuple[Photo, str]], writer: StoreWriter, batch_size: int, mirror: bool
) -> int:
    """Extract each distinct set of pixels once, in batches of one shape. Returns the number of photos."""
    batches: dict[tuple[int, ...], list[Photo]] = defaultdict(list)
    photo_count = 0
    for photo, pixel_digest in photos:
        photo_count += 1
        if writer.register_photo(photo.id, pixel_digest, mirror):
            shape = photo.for_detector.shape
            batches[shape].append(photo)
            if len(batches[shape]) == batch_size:
                writer.add_images(extractor(batches.pop(shape), mirror))
    for batch in batches.values():
        writer.add_images(extractor(batch, mirror))
    return photo_count


@enable_fast_settings()
def extract(
    photos: str | Path,
    out: str | Path,
    mirror: bool = False,
    batch_size: int | None = None,
    device: Device = "auto",
    **settings: Any,
) -> dict[str, Any]:
    """Store the regions, names and grid of every photo. `settings` are the fields of `ExtractorConfig`.

    An existing `out` gets only the new, changed or unfinished photos. The result's `problems` lists unreadable files.
    """
    out = Path(out)
    torch_device = choose_device(device)
    if out.suffix.lower() not in (".h5", ".hdf5"):
        raise InputError(f"--out {out}: must end in .h5, the suffix that --data searches for")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be above 0, got {batch_size}")
    batch_size = batch_size or (16 if torch_device.type == "cuda" else 1)
    require_outside_runs(out)
    writer = StoreWriter(out)
    records, problems = find_photos(Path(photos))
    extractor = Extractor(choose_settings(ExtractorConfig(**settings), writer.read_settings()), torch_device)
    start = time.perf_counter()
    with writer.open(extractor.format_identity()) as stored:
        pending = writer.records = select_pending(records, stored, mirror)
        log_message(f"Extracting {len(pending):,} of {len(records):,} photos on {torch_device.type}")
        decoded = track_progress(_decode_photos(extractor, pending, problems), "Extracting", len(pending))
        try:
            extracted_count = _run_networks(extractor, decoded, writer, batch_size, mirror)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted. Run the same command again to continue") from None
    times = {"seconds": time.perf_counter() - start, "network_seconds": extractor.network_seconds}
    counts = {"out": str(out), "photos": len(records), "extracted": extracted_count}
    return counts | {name: round(value, 2) for name, value in times.items()} | {"problems": problems}


_get_extractor = lru_cache(maxsize=1)(Extractor)


def extract_photo(
    photo: PhotoSource,
    identity: str | None,
    owner: str,
    device: torch.device,
    detector: str | None,
    backbone: str | None,
) -> Path:
    """Return the path of a cached store of `photo`, computed by the extractor that `identity` records.

    `detector` and `backbone` override the recorded paths; the weights must be the same.
    """
    if not (identity or "").startswith(EXTRACTOR_PREFIX):
        raise InputError(
            f"{owner} was trained on features from {identity or 'an unrecorded extractor'}, and cannot extract them "
            f"from {photo}. Ask about an image id of its data, or train on a store from `relvqa extract`"
        )
    recorded, _ = parse_recorded_settings(str(identity), owner)
    with wrap_read_errors(photo):
        name, content = (photo.name, photo.read_bytes()) if isinstance(photo, Path) else (str(photo), photo.content)

    def write_photo_store(target: Path) -> None:
        overrides = ExtractorConfig(detector=detector, backbone=backbone)
        extractor = _get_extractor(choose_settings(overrides, recorded), device)
        extractor.require_same_features(str(identity), owner)
        write_store(target, extractor([extractor.open(normalize_image_id(name), photo)]), identity)

    return get_or_build_cache_entry("photo.h5", (identity, name, hash_values(content)), write_photo_store)


def extract_photo_with_defaults(photo: Path, device: torch.device) -> Path:
    """Return the path of a cached store of `photo`, computed by the default extractor."""
    settings = choose_settings(ExtractorConfig())

    def write_photo_store(target: Path) -> None:
        extractor = _get_extractor(settings, device)
        images = extractor([extractor.open(normalize_image_id(photo.name), photo)])
        write_store(target, images, extractor.format_identity())

    return get_or_build_cache_entry("photo.h5", (settings, photo.name, hash_file(photo)), write_photo_store)
