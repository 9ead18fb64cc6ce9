"""Reading a results file, in any format that `relvqa score` accepts."""

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from relvqa.data.formats.tables import read_table
from relvqa.tasks.results import AOKVQA_KEYS
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_text

# "generated" is a language model's free text. "records" are answers as a benchmark's evaluator compares them.
EntryFormat = Literal["records", "generated", "lines", "aokvqa", "aokvqa-direct"]

_FORMATS = (
    "JSON, JSON Lines or CSV records with question_id and answer (VQA), question_id and text (LLaVA), questionId and "
    "prediction (GQA) or qa_id and candidates (Visual7W); A-OKVQA's JSON object; or one answer on each line"
)
_PREDICTION_KEY = re.compile(
    r"text|model_answer|(model_)?(pred|predicted|prediction|response|output|generated|completion)(_answer|_text)?"
)


class ResultEntry(NamedTuple):
    """One answer. `question` and `image` are set if the file has them; `question` may be a whole prompt."""

    id: str
    answer: str
    question: str | None = None
    image: str | None = None


def read_results(path: Path) -> dict[EntryFormat, list[ResultEntry]]:
    """The entries under their format. Only A-OKVQA's file can hold two formats. A line's id is its index."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: is empty; expected {_FORMATS}")
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("[", "{")):
        records = _parse_json(path, text)
    elif path.suffix.lower() in (".csv", ".tsv") and "question_id" in text:
        records = [row for _, row in read_table(path, lambda names: "question_id" in names)]
    else:
        return {"lines": [ResultEntry(str(index), line.strip()) for index, line in enumerate(text.splitlines())]}
    if isinstance(records, dict):
        return _parse_aokvqa(path, records)
    results: dict[EntryFormat, list[ResultEntry]] = {}
    for entry_number, record in enumerate(records, 1):
        entry_format, entry = _parse_record(record, f"{path}, entry {entry_number}")
        results.setdefault(entry_format, []).append(entry)
    if len(results) != 1:
        raise InputError(f"{path}: {'mixes two formats' if results else 'holds no answers'}; expected {_FORMATS}")
    return results


def _parse_json(path: Path, text: str) -> list[Any] | dict[str, Any]:
    """A list of records, from JSON or JSON Lines, or else A-OKVQA's object."""
    with wrap_read_errors(path):
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            return _parse_json_lines(path, text)
    is_aokvqa = isinstance(content, dict) and all(isinstance(value, dict) for value in content.values())
    return content if is_aokvqa or isinstance(content, list) else [content]


def _parse_json_lines(path: Path, text: str) -> list[Any]:
    records = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with wrap_read_errors(f"{path}, line {line_number}"):
                records.append(json.loads(line))
    return records


def _parse_record(record: object, location: str) -> tuple[EntryFormat, ResultEntry]:
    entry_format: EntryFormat = "records"
    record = record if isinstance(record, dict) else {}
    keys = [key for key in record if _PREDICTION_KEY.fullmatch(key.lower())]
    match record:
        case {"question_id": _} if len(candidates := ["answer"] * ("answer" in record) + keys) > 1:
            names = " or ".join(f"`{key}`" for key in candidates)
            raise InputError(f"{location}: either {names} could be the prediction; keep only one of these keys")
        case (
            {"questionId": id_, "prediction": answer}
            | {"qa_id": id_, "candidates": [{"answer": answer}, *_]}
            | {"question_id": id_, "answer": answer}
        ):
            pass
        case {"question_id": id_} if keys:
            entry_format, answer = "generated", record[keys[0]]
        case _:
            raise InputError(f"{location}: is in no known results format; expected {_FORMATS}")
    context = record.get("question", record.get("prompt")), record.get("image_id")
    question, image = (None if value is None else str(value) for value in context)
    if isinstance(id_, float) and id_.is_integer():  # as pandas writes whole numbers
        id_ = int(id_)
    return entry_format, ResultEntry(str(id_), _parse_answer(answer, location), question, image)


def _parse_answer(answer: object, location: str) -> str:
    if not isinstance(answer, str | int | float):
        raise InputError(f"{location}: the answer must be a string or a number, not {answer!r}")
    return str(answer)


def _parse_aokvqa(path: Path, content: dict[str, dict[str, Any]]) -> dict[EntryFormat, list[ResultEntry]]:
    results: dict[Any, list[ResultEntry]] = {}
    for task, key in AOKVQA_KEYS.items():
        for id_, record in content.items():
            if record.get(key) is not None:
                results.setdefault(task, []).append(ResultEntry(id_, _parse_answer(record[key], f"{path}, {id_}")))
    if not results:
        raise InputError(f"{path}: is in no known results format; expected {_FORMATS}")
    return results
