"""Removing the rows with which many feature pipelines pad every image to the same number of regions."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from relvqa.data.store import RegionFile
from relvqa.utils.console import track_progress
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats, hash_values

_IMAGE_SAMPLE_SIZE = 256


def strip_padding(file: RegionFile) -> RegionFile:
    """Exclude the trailing rows of each image whose box and features are all 0, or all one negative number."""
    if file.kind == "grid":
        return file
    images = _find_candidate_images(file)
    if len(images) == 0:
        return file

    def write_counts(target: Path) -> None:
        counts = file.counts.astype(np.int64)
        for image in track_progress(images.tolist(), "Finding padding"):
            counts[image] = _count_unpadded_rows(file, image)
        counts.tofile(target)

    key = hash_file_stats([file.path]), hash_values(file.starts, file.counts)
    counts = np.fromfile(get_or_build_cache_entry("unpadded.bin", key, write_counts), np.int64)
    return replace(file, counts=counts) if counts.any() else file


def _find_candidate_images(file: RegionFile) -> np.ndarray:
    """The images that may be padded, judged by their last box. Without boxes, a sample decides for all images."""
    nonempty = np.flatnonzero(file.counts > 0)
    last_rows = (file.starts + file.counts - 1)[nonempty]
    if file.boxes is not None:
        return nonempty[_is_padding(file.boxes[last_rows])]
    sample = last_rows[:: max(1, len(nonempty) // _IMAGE_SAMPLE_SIZE)]
    return nonempty if _is_padding(file.features[sample]).any() else nonempty[:0]


def _count_unpadded_rows(file: RegionFile, image: int) -> int:
    rows = file.get_rows(image)
    padding_mask = _is_padding(file.features[rows])
    if file.boxes is not None:
        padding_mask &= _is_padding(file.boxes[rows])
    return len(np.trim_zeros(~padding_mask, "b"))


def _is_padding(rows: np.ndarray) -> np.ndarray:
    return (rows == rows[:, :1]).all(1) & (rows[:, 0] <= 0)
