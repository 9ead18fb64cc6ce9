"""TextVQA's questions. Its OCR tokens are in other files, which are not read."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from relvqa.data.formats.text_files import read_json_field
from relvqa.data.questions.questions import Question


class _Question(msgspec.Struct, gc=False):
    question_id: int
    image_id: str
    question: str
    answers: list[str] = []


def read_questions(path: Path) -> Iterator[Question]:
    for item in read_json_field(path, "data", list[_Question]):
        yield Question(item.question_id, item.image_id, item.question, item.answers)
