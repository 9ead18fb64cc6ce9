"""The values, answers and choices in the cells of a custom question file."""

import ast
import json
import math
import re
from typing import Any

from relvqa.data.formats.tables import Cell
from relvqa.data.questions.answers import UNLISTED, WHOLE_NUMBER, format_answer
from relvqa.utils.errors import InputError

_MISSING_CELLS = "NaN", "nan", "#N/A"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")
_VOTES_BY_SCORE = {0.0: 0, 0.3: 1, 0.6: 2, 0.9: 3, 1.0: 4}
_ANNOTATOR_COUNT = 10


def is_missing(value: Any) -> bool:
    """Whether `value` is null, NaN, blank text or an empty list."""
    if isinstance(value, str):
        return not value.strip() or (isinstance(value, Cell) and value.strip() in _MISSING_CELLS)
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def normalize_value(value: Any) -> str:
    """The normalized text of a scalar cell, or "" if it is missing."""
    return "" if is_missing(value) else format_answer(value)


def _may_hold_list(value: Any) -> bool:
    """Whether `value` is a CSV cell, or a list of strings that was converted to text, as MMMU's `options` are."""
    return isinstance(value, Cell) or (isinstance(value, str) and _QUOTED_LIST.fullmatch(value) is not None)


def parse_answers(value: Any, location: str) -> list[str]:
    """The answers in `value`: a scalar, a list, a CSV cell, or a record of VQA, LXMERT or Label Studio."""
    if _may_hold_list(value):
        value = _split_cell(value)
    if isinstance(value, list):
        return [answer for item in value for answer in parse_answers(item, location)]
    if isinstance(value, dict):
        return _parse_record(value, location)
    return [] if is_missing(value) else [format_answer(value)]


def parse_choices(cells: list[Any], location: str) -> list[str]:
    """The choices in one cell, or one in each of several `cells`. An empty choice is "", so that indices are kept."""
    items = cells
    if len(cells) == 1:
        items = _split_cell(cells[0]) if _may_hold_list(cells[0]) else cells
        if len(items) == 1 and isinstance(items[0], list):
            items = items[0]
        elif len(items) == 1 and isinstance(items[0], dict) and {"a", "b"} <= set(map(str.lower, items[0])):
            items = [choice for _, choice in sorted(items[0].items())]  # {"A": "red", "B": "blue"}
    choices = []
    for item in items:
        if isinstance(item, list | dict):
            choices += parse_answers(item, location) or [""]
        else:
            choices.append(normalize_value(item))
    return choices


def get_choice(choices: list[str], value: Any) -> str:
    """The choice at `value`, a zero-based index or a letter (A is 0), or "" if there is none."""
    text = re.sub(r"^\(?([a-z])[).]$", r"\1", str(value).strip().lower())  # also "(A)" and "A."
    if not (match := WHOLE_NUMBER.fullmatch(text) or re.fullmatch("[a-z]", text)):
        return ""
    index = ord(text) - ord("a") if text.isalpha() else int(match[1])
    return choices[index] if index < len(choices) else ""


def _parse_record(record: dict[str, Any], location: str) -> list[str]:
    scores = {answer: score for answer, score in record.items() if score is not None}  # Parquet pads a struct
    if "answer" in record and not (scores and all(isinstance(score, float) for score in scores.values())):
        return parse_answers(record["answer"], location)  # VQA's {"answer": "cat", ...}
    for key in ("text", "choices"):  # Label Studio's TextArea and Choices
        if isinstance(record.get(key), list):
            return parse_answers(record[key], location)
    return _convert_scores_to_votes(scores, location)


def _convert_scores_to_votes(scores: dict[str, Any], location: str) -> list[str]:
    """Ten votes that reproduce LXMERT's soft scores under VQA's metric."""
    votes = []
    for answer, score in scores.items():
        if not isinstance(score, int | float) or round(score, 4) not in _VOTES_BY_SCORE:
            raise InputError(
                f"{location}: the answer is an object with {answer!r}: {score!r}; expected text, a list, "
                '{"answer": TEXT}, or {TEXT: SCORE} with scores of 0.3, 0.6, 0.9 or 1'
            )
        votes += [format_answer(answer)] * _VOTES_BY_SCORE[round(score, 4)]
    return votes + [UNLISTED] * (_ANNOTATOR_COUNT - len(votes))


def _split_cell(cell: str) -> list[Any]:
    """A cell holds values separated by |, or a list as JSON, Python or NumPy writes it."""
    text = cell.strip()
    items = [None if item.strip() in _MISSING_CELLS else item for item in text.split("|")]
    if not text.startswith(("[", "{'", '{"')):
        return items
    try:
        return [json.loads(text)]
    except ValueError:
        if "'" not in text and '"' not in text:  # such as [unanswerable]
            return items
    if _QUOTED_LIST.fullmatch(text):  # NumPy writes no commas, and Python would join such strings
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    without_nan = re.sub(rf"({_QUOTED})|\bnan\b", lambda match: match[1] or "None", text)
    return [ast.literal_eval(without_nan)]
