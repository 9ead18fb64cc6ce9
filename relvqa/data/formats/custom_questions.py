"""The question or caption files of a custom dataset."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from relvqa.data.formats import conversations, label_studio_questions
from relvqa.data.formats.answer_cells import is_missing, normalize_value
from relvqa.data.formats.row_parser import RowParser
from relvqa.data.formats.split_column import (
    IGNORE,
    SplitColumnFinder,
    SplitMapping,
    add_directory_column,
    add_nested_split_columns,
)
from relvqa.data.formats.tables import MissingColumnsError, Row, read_table
from relvqa.data.manifest import SplitColumn, Values, as_list
from relvqa.data.questions.columns import Columns, find_columns, format_columns_setting, normalize_field_name
from relvqa.data.questions.questions import SPLIT, Question
from relvqa.utils.errors import InputError, format_list, wrap_read_errors

_INDEX_COLUMN = re.compile(r"|unnamed:_\d+|_index_level_\d+_")  # pandas' names for its index


def read_questions(
    *paths: Path,
    columns: Columns | None = None,
    complete: bool = True,
    split: str | None = None,
    split_column: SplitColumn | None = None,
    where: dict[str, Values] | None = None,
) -> Iterator[Question]:
    """The questions in `paths`. A question without an id gets its row index, counted through all the files.

    Args:
        columns: `columns` in `dataset.yaml`.
        complete: Whether the files must have every declared column.
        split: The split that the files are named for.
        split_column: `split_column` in `dataset.yaml`.
        where: `where` in `dataset.yaml`.
    """
    reader = _QuestionReader(columns or {}, complete, split, split_column, where or {})
    for path in paths:
        reader.read_file(path)
    if reader.skipped_records and not reader.questions:
        raise MissingColumnsError(f"{reader.skipped_records[0]}; name its column under `columns` in dataset.yaml")
    # Among files with a split column, the rows of a file without one belong to the split that it is named for.
    has_split_column = any(SPLIT in question.tags for question in reader.questions.values())
    default_tags = {SPLIT: split or "train"} if has_split_column else {}
    unused_fields = list(reader.unused_fields)
    return (
        question._replace(
            tags={**default_tags, **question.tags}, unused_fields=unused_fields, skipped_records=reader.skipped_records
        )
        for question in reader.questions.values()
    )


@dataclass
class _QuestionReader:
    """Accumulates the questions of one split's files. Its arguments are those of `read_questions`."""

    columns: Columns
    complete: bool
    split: str | None
    split_column: SplitColumn | None
    where: dict[str, Values]
    questions: dict[str, Question] = field(default_factory=dict)
    unused_fields: dict[str, None] = field(default_factory=dict)
    skipped_records: list[str] = field(default_factory=list)
    row_count: int = 0  # the next default question id

    def read_file(self, path: Path) -> None:
        declared = self.columns | ({SPLIT: [self.split_column.name]} if self.split_column else {})
        rows, has_annotations = _read_question_rows(path, declared)
        if not rows:
            return
        add_nested_split_columns(rows)
        if path.stem == "metadata":
            add_directory_column(rows)
        names = list(dict.fromkeys(name for _, row in rows for name in row))
        for field_name, expected_names in declared.items() if self.complete else ():
            for name in expected_names:
                _require_column(path, names, name, field_name)

        parser = RowParser(path, find_columns(names, declared), self.columns)
        finder = SplitColumnFinder(path, rows, self.split, self.columns, self.split_column)
        mapping = finder.find_mapping(parser.list_columns(SPLIT), parser.list_unmapped_columns(names))
        filters = {_require_column(path, names, name, "`where`"): values for name, values in self.where.items()}
        questions = []
        for index, (location, row) in _select_rows(rows, filters, mapping):
            with wrap_read_errors(location):
                question = parser.parse_row(self.row_count + index, row, location, mapping)
            questions += [question] if question else []
        parser.require_unambiguous_answers()

        for question in _merge_annotations(questions) if has_annotations else questions:
            if self.questions.setdefault(str(question.id), question) != question:
                raise InputError(
                    f"{path}: two different questions have the id {question.id}; expected unique ids. To number the "
                    f"questions by row, {format_columns_setting(self.columns, question_id=None)}"
                )
        self.skipped_records += parser.skipped_records
        self.row_count += len(rows)
        used_columns = parser.used_columns | filters.keys() | ({mapping.column} if mapping else set())
        for name in names:
            is_data = name not in used_columns and not _INDEX_COLUMN.fullmatch(normalize_field_name(name))
            if is_data and any(not is_missing(row.get(name)) for _, row in rows):
                self.unused_fields[name.strip()] = None


def _read_question_rows(path: Path, declared: Columns) -> tuple[list[Row], bool]:
    """One row for each question, and whether `path` is a Label Studio export, with a row for each annotator."""

    def is_header(names: list[str]) -> bool:
        groups = find_columns(names, declared)
        return bool(groups["image_id"] and groups["question"]) or label_studio_questions.is_flat_export(names)

    rows = read_table(path, is_header)
    if label_studio_questions.is_export(rows):
        with wrap_read_errors(path):
            return list(label_studio_questions.flatten_annotations(rows)), True
    return conversations.flatten_conversations(rows), False


def _require_column(path: Path, names: list[str], expected: str, purpose: str) -> str:
    """The file's spelling of the column `expected`."""
    for name in names:
        if normalize_field_name(name) == normalize_field_name(expected):
            return name
    raise InputError(f"{path}: has no column {expected!r} for {purpose}; its columns are {format_list(names, 20)}")


def _select_rows(rows: list[Row], filters: dict[str, Values], mapping: SplitMapping | None) -> list[tuple[int, Row]]:
    """The rows that `dataset.yaml` does not exclude, with their indices in the file."""
    selected = list(enumerate(rows))
    for name, values in filters.items():
        accepted = set(map(normalize_value, as_list(values)))
        selected = [(index, row) for index, row in selected if normalize_value(row[1].get(name)) in accepted]
    return [(index, row) for index, row in selected if not mapping or mapping.get_split(row[1]) != IGNORE]


def _merge_annotations(questions: list[Question]) -> list[Question]:
    """One question for each task, with the answers of all its annotators."""
    merged: dict[tuple[object, object, str], Question] = {}
    for question in questions:
        key = question.id, question.image, question.text
        answers = [*merged[key].answers, *question.answers] if key in merged else question.answers
        merged[key] = question._replace(answers=answers)
    return list(merged.values())
