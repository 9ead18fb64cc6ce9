"""The questions and annotations of VQA, VQA-CP and OK-VQA."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec

from relvqa.data.formats.text_files import read_json_field
from relvqa.data.questions.questions import Question
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import read_json, read_text

_INFO_BYTES = 4096
_ANSWER_TYPES = "yes/no", "number", "other"


class _Question(msgspec.Struct, gc=False):
    question_id: int
    image_id: int
    question: str
    multiple_choices: tuple[str, ...] = ()


class _Answer(msgspec.Struct, gc=False):
    answer: str


class _Annotation(msgspec.Struct, gc=False):
    question_id: int
    answers: list[_Answer]
    image_id: int | None = None
    question_type: str = ""
    answer_type: str = ""

    def to_question(self, image_id: int | str, text: str, choices: tuple[str, ...] = ()) -> Question:
        types = {"answer_type": self.answer_type, "question_type": self.question_type}
        tags = {name: value for name, value in types.items() if value}
        return Question(self.question_id, image_id, text, [item.answer for item in self.answers], tags, choices)


def _read_annotation_file(path: Path) -> list[_Annotation]:
    return read_json_field(path, "annotations", list[_Annotation], allow_unwrapped=True)  # VQA-CP has no wrapper


def read_annotations(path: Path) -> Iterator[Question]:
    return (annotation.to_question(annotation.image_id or 0, "") for annotation in _read_annotation_file(path))


def read_questions(path: Path, *annotation_paths: Path) -> Iterator[Question]:
    questions = read_json_field(path, "questions", list[_Question], allow_unwrapped=True)
    if not annotation_paths:
        yield from (Question(q.question_id, q.image_id, q.question, choices=q.multiple_choices) for q in questions)
        return
    annotations_by_id: dict[int, _Annotation] = {}
    source = " + ".join(map(str, annotation_paths))
    for annotation in chain.from_iterable(map(_read_annotation_file, annotation_paths)):
        if annotations_by_id.setdefault(annotation.question_id, annotation) != annotation:
            raise InputError(f"{source}: question {annotation.question_id} has two different annotations")
    if ids := [item.question_id for item in questions if item.question_id not in annotations_by_id]:
        raise InputError(f"{source}: has no answers for {len(ids)} questions of {path}: {format_list(ids)}")
    for item in questions:
        annotation = annotations_by_id[item.question_id]
        if annotation.image_id not in (None, item.image_id):
            raise InputError(f"{source}: question {item.question_id} has a different image_id in {path}")
        yield annotation.to_question(item.image_id, item.question, item.multiple_choices)


def is_okvqa(path: Path) -> bool:
    """Whether the `info` field, at the start or the end of `path`, mentions OK-VQA."""
    with wrap_read_errors(path), path.open("rb") as file:
        start = file.read(_INFO_BYTES)
        file.seek(max(0, path.stat().st_size - _INFO_BYTES))
        return b"OK-VQA" in start + file.read()


def read_complementary_pairs(path: Path) -> list[tuple[int, int]]:
    """Complementary pairs: one question about two images, with different answers."""
    return read_json(path, list[tuple[int, int]])


def read_question_ids(path: Path) -> set[str]:
    """A JSON list of ids or of records with a `question_id`, or text with an id on each line.

    A JSON object may also map each id to its answer type, as `qid2type_cpv2.json` does.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() == ".json":
            content = read_json(path)
            items = content.get("questions", content) if isinstance(content, dict) else content
            if isinstance(items, dict) and (keys := [key for key in items if items[key] not in _ANSWER_TYPES]):
                raise InputError(
                    f"{path}: does not determine a set of questions, since {keys[0]!r} maps to no answer type; "
                    f"expected a list of question ids, or an object that maps each id to {', '.join(_ANSWER_TYPES)}"
                )
            return {str(item["question_id"] if isinstance(item, dict) else item) for item in items}
        words = read_text(path).replace(",", " ").replace(";", " ").replace('"', " ").split()
        return {word for word in words if word.lower() != "question_id"}
