"""A multi-hot feature matrix that is stored as column indices."""

from collections.abc import Sequence

import numpy as np

from relvqa.data.questions.text_column import TextColumn
from relvqa.utils.ragged import compute_offsets, concat_ranges


class MultiHotFeatures:
    """A row for each row of `tags`, with 1 in the column of each tag that is in `column_names`.

    Indexing it with a contiguous slice or an array of rows returns a dense float32 array.
    In an array, the row `len(self)` is all zeros.
    """

    def __init__(self, tags: TextColumn, column_names: Sequence[str]) -> None:
        self.shape = len(tags.counts), len(column_names)
        index = {name: column for column, name in enumerate(column_names)}
        columns = tags.map_to_array(lambda tag: index.get(tag, -1))
        self._rows = tags.get_row_indices()[columns >= 0].astype(np.int32)
        self._columns = columns[columns >= 0]
        self._offsets = compute_offsets(np.bincount(self._rows, minlength=len(self) + 1))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            entries = slice(self._offsets[start], self._offsets[stop])
            return self._build_dense_rows(stop - start, self._rows[entries] - start, self._columns[entries])
        counts = self._offsets[rows + 1] - self._offsets[rows]
        columns = self._columns[concat_ranges(self._offsets[rows], counts)]
        return self._build_dense_rows(len(rows), np.arange(len(rows)).repeat(counts), columns)

    def _build_dense_rows(self, row_count: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        features = np.zeros((row_count, self.shape[1]), np.float32)
        features[rows, columns] = 1
        return features
