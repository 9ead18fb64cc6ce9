"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable

# A sign by itself is no formula. The full-width signs are those that East Asian versions of Excel also take.
# Apostrophes are passed over so that the one added below can always be told from a text's own.
_FORMULA = re.compile(r"['\s]*[-+=@\uff0d\uff0b\uff1d\uff20].|'*[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?%?", re.ASCII)


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    """Text that would be run as a formula gets an apostrophe in front. A number such as -5 is left as it is."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()
