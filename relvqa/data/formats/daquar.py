"""DAQUAR: a question on one line, and its answers on the next."""

import re
from collections.abc import Iterator
from pathlib import Path

from relvqa.data.formats.text_files import read_numbered_lines
from relvqa.data.questions.questions import UNSCORED, Question
from relvqa.utils.errors import InputError

SEVERAL_ANSWERS = "it has several answers"  # the value of the UNSCORED tag
_IMAGE = re.compile(r"(?: (?:in|on|of))?(?: (?:the|this))? (image\d+)")


def read_questions(path: Path) -> Iterator[Question]:
    """The image id is the last phrase such as "in the image3" in the question. All such phrases are removed."""
    lines = read_numbered_lines(path)
    for index, (number, line) in enumerate(lines[::2]):
        if not (image_ids := _IMAGE.findall(line)):
            raise InputError(f"{path}, line {number}: expected a question that names its photo, as in image3")
        if 2 * index + 1 == len(lines):
            raise InputError(f"{path}, line {number}: the question has no answer after it")
        answers = [answer.strip() for answer in lines[2 * index + 1][1].split(",") if answer.strip()]
        text = _IMAGE.sub("", line).replace(" ?", "?")
        yield Question(index, image_ids[-1], text, answers, {UNSCORED: SEVERAL_ANSWERS} if answers[1:] else {})
