"""A-OKVQA, whose questions each have four choices and ten direct answers."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from relvqa.data.questions.questions import UNSCORED, Question
from relvqa.utils.errors import InputError
from relvqa.utils.files import read_json


class _Question(msgspec.Struct, gc=False):
    question_id: str
    image_id: int
    question: str
    choices: list[str]
    correct_choice_idx: int | None = None
    direct_answers: list[str] = []
    difficult_direct_answer: bool = False


def read_multiple_choice_questions(path: Path) -> Iterator[Question]:
    for item in read_json(path, list[_Question]):
        index = item.correct_choice_idx
        if index is not None and not 0 <= index < len(item.choices):
            raise InputError(f"{path}, question {item.question_id}: correct_choice_idx {index} is out of range")
        answers = [] if index is None else [item.choices[index]]
        yield Question(item.question_id, item.image_id, item.question, answers, choices=item.choices)


def read_direct_answer_questions(path: Path) -> Iterator[Question]:
    for item in read_json(path, list[_Question]):
        tags = {UNSCORED: "it is marked as difficult"} if item.difficult_direct_answer else {}
        yield Question(item.question_id, item.image_id, item.question, item.direct_answers, tags)
