"""The terms of regions: each region's name, and then its attributes."""

from collections.abc import Sequence

import numpy as np

from relvqa.data.questions.text_column import TextColumn
from relvqa.data.store import RegionFile
from relvqa.utils.ragged import compute_offsets, concat_ranges


class TermIndex:
    """The terms of the regions in `files`, as indices into one `table`, whose entry 0 is the empty string."""

    def __init__(self, files: Sequence[RegionFile]) -> None:
        columns = [_get_term_column(file) for file in files]
        # Row 0 has no terms. It is the row of the placeholder region of an image without regions.
        column = TextColumn.concat([TextColumn([""], np.zeros(0, np.int32), np.zeros(1, np.int32)), *columns])
        self.table = column.table
        self.max_count = int(column.counts.max(initial=1))
        self._codes = column.codes
        self._offsets = compute_offsets(column.counts)
        first_rows = 1 + compute_offsets([len(file.features) for file in files])
        starts = [np.where(file.counts, file.starts + row, 0) for file, row in zip(files, first_rows, strict=False)]
        self._starts = np.concatenate(starts).astype(np.int64)
        self._region_counts = np.concatenate([file.counts for file in files]).clip(min=1)

    def read_indices(self, images: np.ndarray) -> np.ndarray:
        rows = concat_ranges(self._starts[images], self._region_counts[images])
        counts = self._offsets[rows + 1] - self._offsets[rows]
        indices = np.zeros((len(rows), counts.max(initial=1)), np.int64)
        slot_mask = np.arange(indices.shape[1]) < counts[:, None]
        indices[slot_mask] = self._codes[concat_ranges(self._offsets[rows], counts)]
        return indices


def _get_term_column(file: RegionFile) -> TextColumn:
    """A column with a row for each row of `file.features`."""
    if file.terms is not None:
        return file.terms
    if file.names is not None:
        return TextColumn(file.names.table, file.names.codes, np.ones(len(file.features), np.int32))
    return TextColumn([], np.zeros(0, np.int32), np.zeros(len(file.features), np.int32))
