"""Content digests of images, because the image ids of different datasets overlap."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from relvqa.data.regions.regions import Regions
from relvqa.utils.console import track_progress
from relvqa.utils.files import get_cache_path, lock_cache_entry, write_array
from relvqa.utils.ragged import compute_offsets

DIGESTS = np.dtype(
    [
        ("exact", "u8"),  # of the features, boxes and size, in their stored order
        ("regions", "u8"),  # of the features with their boxes, in any order
        ("boxes", "u8"),  # of the boxes alone, in any order; 0 for a grid, or without boxes
    ]
)
_CHUNK_PAIRS = 2**12  # about 128 regions, whose features fit in the processor's cache
_MIN_CACHED_BYTES = 2**26  # of features; below this, digests are not cached


def get_image_digests(regions: Regions, images: np.ndarray) -> np.ndarray:
    """A row of `DIGESTS` for each of `images`. They cover every value, whatever the files' format."""
    distinct, inverse = np.unique(images, return_inverse=True)
    if regions.counts[distinct].sum() * regions.channels * 4 < _MIN_CACHED_BYTES:
        return _compute_digests(regions, distinct)[inverse]
    path = get_cache_path("digests.npy", regions.get_cache_key())
    with lock_cache_entry(path):
        cached = np.load(path) if path.exists() else np.zeros(len(regions), DIGESTS)
        missing = distinct[cached["exact"][distinct] == 0]
        if len(missing):
            cached[missing] = _compute_digests(regions, missing)
            write_array(path, cached)
    return cached[images]


def _compute_digests(regions: Regions, images: np.ndarray) -> np.ndarray:
    chunks = regions.split_chunks(images, _CHUNK_PAIRS) if len(images) else []
    rows = [row for chunk in track_progress(chunks, "Reading features") for row in _hash_images(regions, chunk)]
    return np.array(rows, DIGESTS)


def _hash_images(regions: Regions, images: np.ndarray) -> Iterator[tuple[int, int, int]]:
    features = regions.read_features(images)
    if regions.has_boxes and regions.kind == "regions":
        boxes = list(map(xxh3_64_intdigest, regions.read_boxes(images)))
        sizes = regions.sizes[images].round()  # some formats only imply them
    else:
        boxes = [0] * len(features)
        sizes = np.zeros((len(images), 0))
    rows = list(map(xxh3_64_intdigest, features, boxes))  # the hash of a row's box is its seed
    row_array = np.array(rows, np.uint64)
    for size, (start, stop) in zip(sizes, pairwise(compute_offsets(regions.counts[images]).tolist()), strict=True):
        exact = xxh3_64_intdigest(row_array[start:stop].tobytes() + size.tobytes())
        yield exact, sum(rows[start:stop]) % 2**64, sum(boxes[start:stop]) % 2**64
