"""Parsing one row of a custom question file."""

import re
from pathlib import Path
from typing import Any

from relvqa.data.formats.answer_cells import get_choice, is_missing, normalize_value, parse_answers, parse_choices
from relvqa.data.formats.split_column import SplitMapping
from relvqa.data.image_ids import EmbeddedPhoto, build_image_reference
from relvqa.data.questions.answers import WHOLE_NUMBER
from relvqa.data.questions.columns import Columns, format_columns_setting, normalize_field_name
from relvqa.data.questions.questions import SPLIT, Question
from relvqa.utils.errors import InputError

_TAGS = "answer_type", "question_type", "language"
_KEY_COLUMN = re.compile(r"label|answer_(index|idx|label)|(correct|right)(_.*)?")  # may select the correct choice


class RowParser:
    """Parses the rows of one file into questions, and records the `used_columns`.

    Args:
        path: The file.
        groups: For each field, the groups of columns that may hold it, in order of preference.
        declared: `columns` in `dataset.yaml`.
    """

    def __init__(self, path: Path, groups: dict[str, list[list[str]]], declared: Columns) -> None:
        self.path = path
        self.groups = groups
        self.declared = declared
        self.used_columns: set[str] = set()
        self.skipped_records: list[str] = []
        self._answers_fit_indices = "answer" not in declared and "answer_index" not in declared
        self._ambiguous_answer = ""
        self._key_fields: dict[str, set[str]] | None = None  # by column, the fields that it fits in every row so far
        # A-OKVQA's free-form answers belong to a different task than its choices.
        answer_names = list(map(normalize_field_name, self.list_columns("answer")))
        self._has_direct_answers = "answer" not in declared and answer_names == ["direct_answers"]

    def list_columns(self, field: str) -> list[str]:
        return [name for group in self.groups[field] for name in group]

    def list_unmapped_columns(self, names: list[str]) -> list[str]:
        """The `names` that are not candidates for any field."""
        mapped = {name for field in self.groups for name in self.list_columns(field)}
        return [name for name in names if name not in mapped]

    def _select_group(self, field: str, row: dict[str, Any]) -> list[str]:
        """The first group of columns with a value in `row`. After an empty cell, synonyms of `field` are not tried."""
        has_empty_cell = False
        for group in self.groups[field]:
            if has_empty_cell and not any(normalize_field_name(name).startswith(field) for name in group):
                break
            if any(not is_missing(row.get(name)) for name in group):
                self.used_columns.update(group)
                return group
            has_empty_cell |= any(name in row for name in group)
        return []

    def _get_value(self, field: str, row: dict[str, Any], location: str) -> Any:
        cells = {name: row[name] for name in self._select_group(field, row) if not is_missing(row.get(name))}
        value, *others = list(cells.values()) or [None]
        if any(other != value for other in others):
            raise InputError(
                f"{location}: has two columns for {field}, {' and '.join(cells)}, which disagree. To use the first, "
                f"{format_columns_setting(self.declared, **{field: next(iter(cells))})}"
            )
        return value.strip() if isinstance(value, str) else value

    def parse_row(self, index: int, row: dict[str, Any], location: str, splits: SplitMapping | None) -> Question | None:
        """Returns None for a row without an image or a question, which is added to `skipped_records`."""
        image, alternate_image = self._parse_images(row, location)
        text = self._get_value("question", row, location)
        if is_missing(image) or text is None:
            self.skipped_records.append(f"{location}: has no {'image_id' if is_missing(image) else 'question'}")
            return None
        if isinstance(text, list | dict):
            raise InputError(f"{location}: the question must be one text; put each question in a separate row")
        choices = parse_choices([row.get(name) for name in self._select_group("choices", row)], location)
        answers = self._parse_answers(row, choices, location)
        tags = {name: str(tag) for name in _TAGS if (tag := self._get_value(name, row, location)) is not None}
        if splits:
            tags[SPLIT] = splits.get_split(row)
        id_cell = self._get_value("question_id", row, location)
        question_id = index if id_cell is None else _parse_question_id(id_cell, location)
        return Question(question_id, image, str(text), answers, tags, list(filter(None, choices)), alternate_image)

    def _parse_images(self, row: dict[str, Any], location: str) -> tuple[Any, Any]:
        """The row's image reference, and the alternate reference in the next candidate column, if any."""
        image = build_image_reference(self._get_value("image_id", row, location), self.path, row.values())
        self.used_columns.update(name for name, value in row.items() if isinstance(value, EmbeddedPhoto))
        if isinstance(image, list):
            raise InputError(f"{location}: lists {len(image)} images; expected one image for each question")
        names = [name for name in self.list_columns("image_id") if not is_missing(row.get(name))]
        if len(names) < 2:
            return image, None
        self.used_columns.add(names[1])
        return image, build_image_reference(row[names[1]], self.path, row.values())

    def _parse_answers(self, row: dict[str, Any], choices: list[str], location: str) -> list[str]:
        index = self._get_value("answer_index", row, location) if choices else None
        columns = [] if index is not None and self._has_direct_answers else self._select_group("answer", row)
        answers = parse_answers([row.get(name) for name in columns], location)
        if index is not None:
            return [self._get_indexed_choice(choices, index, answers, location)]
        if choices and answers:
            self._check_choice_answers(choices, answers, columns[0], location)
        elif answers and self._key_fields != {} and not self.declared.keys() & {"answer", "choices"}:
            self._update_key_fields(row, answers, columns)
        return answers

    def _update_key_fields(self, row: dict[str, Any], answers: list[str], columns: list[str]) -> None:
        """Track the other columns that select one of several distinct `answers`, which may then be choices."""
        key_fields = {}
        for name in row if len(set(answers)) == len(answers) > 1 else ():
            if name not in columns and _KEY_COLUMN.fullmatch(normalize_field_name(name)):
                fits = {"answer": normalize_value(row[name]) in answers, "answer_index": get_choice(answers, row[name])}
                previous = fits if self._key_fields is None else self._key_fields.get(name, ())
                if fields := {field for field in previous if fits[field]}:
                    key_fields[name] = fields
        self._key_fields = key_fields

    def _get_indexed_choice(self, choices: list[str], index: Any, answers: list[str], location: str) -> str:
        choice = get_choice(choices, index)
        if not choice:
            raise InputError(
                f"{location}: answer_index must be from 0 to {len(choices) - 1} and name a choice that is not empty, "
                f"not {index}"
            )
        repeats_index = len(answers) == 1 and answers[0] not in choices and get_choice(choices, answers[0]) == choice
        if answers and choice not in answers and not repeats_index:
            raise InputError(
                f"{location}: the answer is {answers[0]!r}, but answer_index {index} (from 0) names {choice!r}. "
                f"To use the answer, {format_columns_setting(self.declared, answer_index=None)}\n"
                f"To use the index, {format_columns_setting(self.declared, answer=None)}"
            )
        return choice

    def _check_choice_answers(self, choices: list[str], answers: list[str], column: str, location: str) -> None:
        indexed_choice = get_choice(choices, answers[0]) if len(answers) == 1 else ""
        is_listed = bool(set(answers) & set(choices))
        self._answers_fit_indices &= bool(indexed_choice)
        if is_listed and (self._ambiguous_answer or indexed_choice in ("", answers[0])):
            return
        changes: dict[str, str | None] = {"answer": None} if "answer" in self.declared else {}
        setting = format_columns_setting(self.declared, **changes, answer_index=column)
        hint = f"If {column} holds an index from 0 or a letter, {setting}"
        if not is_listed:
            raise InputError(f"{location}: the answer {answers[0]!r} is not among the choices. {hint}")
        self._ambiguous_answer = (
            f"{location}: the answer {answers[0]} is both a choice and the index of the choice {indexed_choice!r}. "
            f"{hint}\nIf it holds the text, {format_columns_setting(self.declared, answer=column)}"
        )

    def require_unambiguous_answers(self) -> None:
        """Reject a file in which every row fits two interpretations: text or index, or answers or choices."""
        for name, fields in (self._key_fields or {}).items():
            columns = self.groups["answer"][0]
            changes: dict[str, Any] = {"choices": columns, min(fields): name}
            raise InputError(
                f"{self.path}: in every row, {name} selects one value of {', '.join(columns)}. If those are choices, "
                f"{format_columns_setting(self.declared, **changes)}\n"
                f"If all are correct answers, {format_columns_setting(self.declared, answer=columns)}"
            )
        if self._ambiguous_answer and self._answers_fit_indices:
            raise InputError(self._ambiguous_answer)


def _parse_question_id(value: Any, location: str) -> int | str:
    if number := WHOLE_NUMBER.fullmatch(str(value)):
        return int(number[1])
    if not isinstance(value, int | str):
        raise InputError(f"{location}: the question_id {value!r} is neither text nor a whole number")
    # The cache holds 64 bits, so a larger integer is stored as text.
    return value if isinstance(value, int) and -(2**63) <= value < 2**64 else str(value)
