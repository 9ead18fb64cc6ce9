"""The questions in Label Studio's exports (JSON, JSON-MIN, CSV and TSV)."""

import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

from relvqa.data.formats.answer_cells import is_missing
from relvqa.data.formats.tables import Cell, Row

UPLOAD_PREFIX = "[0-9a-f]{8}-"  # added to the name of an uploaded file
_NUMBERED_QUESTION = re.compile(r"q(?:uestion)?_?(\d+)")
_NUMBERED_ANSWER = re.compile(r"answer_?(\d+)")
_FILE_URL = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/\d+/|local-files/\?d=)(.+)")


def is_flat_export(names: Collection[str]) -> bool:
    """Whether `names` are the columns of a JSON-MIN, CSV or TSV export."""
    return "annotation_id" in names and "annotator" in names


def _is_task(record: dict[str, Any]) -> bool:
    """Whether `record` is a task of the full JSON export."""
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def is_export(rows: list[Row]) -> bool:
    return any(_is_task(record) or is_flat_export(record) for _, record in rows)


def flatten_annotations(rows: list[Row]) -> Iterator[Row]:
    """One row for each question of each annotation. The rows of one task share its `id`."""
    for location, record in rows:
        for annotation in _flatten_task(record) if _is_task(record) else [record]:
            row = {name: _convert_value(value) for name, value in annotation.items()}
            if (image := row.get("image")) != annotation.get("image"):
                row.setdefault("file_name", re.sub(f"^{UPLOAD_PREFIX}", "", str(image)))
            if "choice" in row and "answer" not in row:  # the usual name of a Choices control
                row["answer"] = row.pop("choice")
            yield from ((location, question) for question in _split_numbered_questions(row))


def list_active_annotations(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [annotation for annotation in annotations if not annotation.get("was_cancelled")]


def _flatten_task(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The task's data, with each annotation's results under the names of their controls. Predictions are not read."""
    for annotation in list_active_annotations(task["annotations"]) or [{}]:
        results: dict[str, list[Any]] = {}
        for result in annotation.get("result") or []:
            if "from_name" in result:  # a relation between regions has none
                results.setdefault(result["from_name"], []).append(result["value"])
        yield {"id": task.get("id"), **task["data"], **{name: _unwrap_text(values) for name, values in results.items()}}


def _unwrap_text(values: list[dict[str, Any]]) -> Any:
    """A control's only text or choice, as JSON-MIN gives it; otherwise its `values`."""
    texts = values[0].get("text") or values[0].get("choices")
    return texts[0] if len(values) == 1 and isinstance(texts, list) and len(texts) == 1 else values


def _convert_value(value: Any) -> Any:
    """A Label Studio URL becomes the path of the file that it serves."""
    if isinstance(value, str) and (url := _FILE_URL.fullmatch(value)):
        return unquote(url[1])
    if isinstance(value, Cell) and "|" in value and not value.startswith(("[", "{")):
        return str(value)  # Label Studio writes lists as JSON, so this | is not a separator
    return value


def _split_numbered_questions(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The VQA template pairs q1 with answer1, q2 with answer2, and so on."""
    questions = {match[1]: value for name, value in row.items() if (match := _NUMBERED_QUESTION.fullmatch(name))}
    if not questions:
        yield row
        return
    answers = {match[1]: value for name, value in row.items() if (match := _NUMBERED_ANSWER.fullmatch(name))}
    shared = {
        name: value
        for name, value in row.items()
        if not (_NUMBERED_QUESTION.fullmatch(name) or _NUMBERED_ANSWER.fullmatch(name))
    }
    for number in sorted(questions, key=int):
        if not (is_missing(questions[number]) and is_missing(answers.get(number))):
            yield shared | {"id": f"{row['id']}-{number}", "question": questions[number], "answer": answers.get(number)}
