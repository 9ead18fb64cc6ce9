"""Visual7W's telling and pointing files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from relvqa.data.questions.answers import format_answer
from relvqa.data.questions.questions import SPLIT, Question
from relvqa.utils.errors import wrap_read_errors
from relvqa.utils.files import read_json


class _Pair(msgspec.Struct, gc=False):
    qa_id: int
    question: str
    answer: int | str  # in pointing, a box's id
    multiple_choices: list[int | str]  # the three distractors
    type: str = ""


class _Image(msgspec.Struct):
    image_id: int
    split: str
    qa_pairs: list[_Pair]


class _Box(msgspec.Struct, gc=False):
    box_id: int
    x: int
    y: int
    width: int
    height: int


class _File(msgspec.Struct):
    images: list[_Image]
    boxes: list[_Box] = []


def _read_pairs(path: Path) -> Iterator[tuple[_Image, _Pair, list[str]]]:
    """Each question with its normalized choices, the correct one first."""
    content = read_json(path, _File)
    boxes: dict[int | str, str] = {b.box_id: str([b.x, b.y, b.x + b.width, b.y + b.height]) for b in content.boxes}

    def normalize_choice(choice: int | str) -> str:
        return boxes[choice] if boxes else format_answer(choice, literal=True).removesuffix(".")

    for image in content.images:
        for pair in image.qa_pairs:
            with wrap_read_errors(f"{path}, question {pair.qa_id}"):
                choices = [normalize_choice(choice) for choice in (pair.answer, *pair.multiple_choices)]
            yield image, pair, choices


def _build_question(image: _Image, pair: _Pair, answer: str, choices: Sequence[str] = ()) -> Question:
    tags = {SPLIT: image.split} | ({"answer_type": pair.type} if pair.type else {})
    return Question(pair.qa_id, image.image_id, pair.question, [answer], tags, choices)


def read_questions(path: Path) -> Iterator[Question]:
    return (_build_question(image, pair, choices[0], choices) for image, pair, choices in _read_pairs(path))


def read_annotations(path: Path) -> Iterator[Question]:
    """The questions, with the answers that the official evaluator compares: lower-case text, or a box id."""
    return (_build_question(image, pair, str(pair.answer).lower()) for image, pair, _ in _read_pairs(path))


def read_original_choices(path: Path) -> dict[int | str, dict[str, int | str]]:
    """By question id, a map from each normalized choice to the first original text or box id that gives it."""
    originals: dict[int | str, dict[str, int | str]] = {}
    for _, pair, choices in _read_pairs(path):
        pair_originals = originals.setdefault(pair.qa_id, {})
        for normalized, original in zip(choices, (pair.answer, *pair.multiple_choices), strict=True):
            pair_originals.setdefault(normalized.strip(), original)
    return originals
