"""Index arithmetic for rows of unequal length, stored end to end."""

from collections.abc import Sequence

import numpy as np


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each row starts, and then the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def concat_ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """`concatenate([arange(start, start + count), ...])`, without the loop."""
    counts = counts.astype(np.int64)
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
