"""A file of rows with named columns: CSV, JSON, JSON Lines or Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from operator import eq
from pathlib import Path
from typing import Any

from relvqa.data.parquet import read_parquet_rows
from relvqa.data.questions.columns import normalize_field_name
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_text

Row = tuple[str, dict[str, Any]]  # its location, for messages, and its values by column

_WRAPPER_KEYS = "questions", "captions", "data", "annotations"
_MAX_TITLE_LINES = 20
_NON_SPACE = re.compile(r"\S")


class MissingColumnsError(InputError):
    """The file has no image column or no question column, so it may be another kind of file."""


class Cell(str):
    """Text from a CSV file, where it may represent a list, a number or a missing value."""

    __slots__ = ()


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """Read the rows of `path`. `is_header` identifies the header line of a CSV file, and thereby its delimiter."""
    match path.suffix.lower():
        case ".json" | ".jsonl" | ".ndjson":
            return list(_read_json(path))
        case ".parquet":
            return list(read_parquet_rows(path))
        case ".csv" | ".tsv" | ".txt":
            return list(_read_csv(path, is_header))
    raise InputError(f"{path}: questions must be in a .json, .jsonl, .csv, .tsv or .parquet file")


def _read_json(path: Path) -> Iterator[Row]:
    """A list of records, at the top level or under one of `_WRAPPER_KEYS`, or JSON Lines."""
    documents = list(_decode_documents(path))
    records = _unwrap_records(documents[0][1]) if len(documents) == 1 else None
    if records is not None:
        documents = [(f"{path}, entry {number}", record) for number, record in enumerate(records, 1)]
    for location, record in documents:
        if not isinstance(record, dict | None):
            raise MissingColumnsError(f"{location}: expected an object with image_id and question, not {record!r:.40}")
        yield location, record or {}


def _decode_documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level JSON value in the file, with its location."""
    text = read_text(path)
    decoder = json.JSONDecoder()  # unlike msgspec, it accepts the NaN that Python writes
    line_number, start, end = 1, 0, 0
    while character := _NON_SPACE.search(text, end):
        line_number += text.count("\n", start, character.start())
        start = character.start()
        location = f"{path}, line {line_number}"
        with wrap_read_errors(location):
            document, end = decoder.raw_decode(text, start)
        yield location, document


def _unwrap_records(document: Any) -> list[Any] | None:
    if isinstance(document, dict):
        values = {normalize_field_name(name): value for name, value in document.items()}
        document = next((values[name] for name in _WRAPPER_KEYS if name in values), None)
    return document if isinstance(document, list) else None


def _read_csv(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter, header = _find_header(lines, path, is_header)
    names = _make_names_unique(header)
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        location = f"{path}, line {start + rows.line_num + 2}"
        with wrap_read_errors(location):
            row = next(rows, None)
        if row is None:
            return
        if not "".join(row).strip() or _is_repeated_header(row, header):
            continue
        if "".join(row[len(header) :]).strip():
            raise InputError(f"{location}: has more cells than the header; quote text that holds {delimiter!r}")
        yield location, dict(zip(names, map(Cell, row), strict=False))


def _is_repeated_header(row: list[str], header: list[str]) -> bool:
    """Concatenated CSV files repeat their header."""
    matches = map(eq, map(normalize_field_name, row), map(normalize_field_name, header))
    return len(row) == len(header) and all(matches)


def _make_names_unique(header: list[str]) -> list[str]:
    """A repeated name gains spaces, which `normalize_field_name` ignores, so that its column is not lost."""
    stripped = [name.strip() for name in header]
    return [name + " " * stripped[:index].count(name) for index, name in enumerate(stripped)]


def _find_header(lines: list[str], path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, with its index and delimiter."""
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            with wrap_read_errors(f"{path}, line {index + 1}"):
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(header):
                return index, delimiter, header
    raise MissingColumnsError(
        f"{path}: no header row names the columns image_id and question (or caption); "
        "if they have other names, give those under `columns` in dataset.yaml"
    )
