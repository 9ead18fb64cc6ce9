"""Image id normalization, and dictionary-encoded columns of strings."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import numpy as np

from relvqa.utils.ragged import compute_offsets, concat_ranges

PHOTO_SUFFIX = r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|avif|hei[cf])"
NUMBERED_IMAGE = r"(?:(?:COCO|VisualDialog)_[a-z]+\d{4}_|v7w_)?0*(\d+)(?:\.0)?"
_PHOTO_SUFFIX = re.compile(f"{PHOTO_SUFFIX}$", re.IGNORECASE)
_NUMBERED = re.compile(NUMBERED_IMAGE)


def normalize_image_id(name: object) -> str:
    """The id that joins an image across files: 42, "042" and "COCO_val2014_000000000042.jpg" give "42".

    A literal path, which has a "." component, is unchanged: see `relvqa.data.image_ids`.
    """
    if isinstance(name, int) or "/./" in f"/{name}":
        return str(name)
    text = _PHOTO_SUFFIX.sub("", unicodedata.normalize("NFC", str(name)).strip())
    numbered = _NUMBERED.fullmatch(text)
    return numbered[1] if numbered else text


@dataclass
class TextColumn:
    """A list of strings for each row, dictionary-encoded, so that a function runs once for each distinct string."""

    table: list[str]
    codes: np.ndarray  # int32 indices into `table`
    counts: np.ndarray  # strings in each row

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[str]]) -> Self:
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(item, len(index)) for item in chain.from_iterable(rows)], np.int32)
        return cls(list(index), codes, np.array([len(row) for row in rows], np.int32))

    @classmethod
    def from_values(cls, values: Iterable[str]) -> Self:
        return cls.from_rows([(value,) for value in values])

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        index: dict[str, int] = {}
        codes = [column.map_to_array(lambda item: index.setdefault(item, len(index))) for column in columns]
        return cls(list(index), np.concatenate(codes), np.concatenate([column.counts for column in columns]))

    def select_rows(self, rows: np.ndarray) -> Self:
        """The column of `rows`, whose `table` holds only the strings of those rows."""
        codes = self.codes[concat_ranges(compute_offsets(self.counts)[rows], self.counts[rows])]
        used = np.bincount(codes, minlength=len(self.table)) > 0
        table = [item for item, keep in zip(self.table, used.tolist(), strict=True) if keep]
        return type(self)(table, (np.cumsum(used, dtype=np.int32) - 1)[codes], self.counts[rows])

    def map_to_array(self, function: Callable[[str], int]) -> np.ndarray:
        """The int32 results of `function` for the strings of all rows, concatenated."""
        return np.array([function(item) for item in self.table], np.int32)[self.codes]

    def map_strings(self, function: Callable[[str], str]) -> Self:
        return self.concat([type(self)([function(item) for item in self.table], self.codes, self.counts)])

    def get_row_indices(self) -> np.ndarray:
        """The row of each string."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def to_list(self) -> list[str]:
        return np.array(self.table, dtype=object)[self.codes].tolist()

    def to_rows(self) -> list[list[str]]:
        flat = self.to_list()
        return [flat[start:stop] for start, stop in pairwise(compute_offsets(self.counts).tolist())]
