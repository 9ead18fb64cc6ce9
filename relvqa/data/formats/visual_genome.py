"""Visual Genome's relationships and questions, and Visual Dialog's."""

from collections.abc import Container, Iterator
from pathlib import Path

import msgspec

from relvqa.data.formats.text_files import read_json_field
from relvqa.data.questions.answers import normalize_vqa_answer
from relvqa.data.questions.questions import Question
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.scenes import SceneGraph, xywh_to_xyxy
from relvqa.graphs.predicates import normalize_predicate
from relvqa.utils.console import log_message
from relvqa.utils.files import read_json


class _Image(msgspec.Struct, gc=False):
    width: float
    height: float
    image_id: int | str | None = None
    id: int | str | None = None  # in the old versions
    coco_id: int | None = None


class Box(msgspec.Struct, frozen=True, gc=False):
    x: float
    y: float
    w: float
    h: float


class _Object(Box, frozen=True):
    name: str = ""
    names: list[str] = []  # some objects have this instead of `name`

    def get_name(self) -> str:
        return self.name or next(iter(self.names), "")


class _Relationship(msgspec.Struct, gc=False):
    predicate: str
    subject: _Object
    object: _Object


class _Relationships(msgspec.Struct, gc=False):
    relationships: list[_Relationship]
    image_id: int | str | None = None
    id: int | str | None = None


def _get_image_id(entry: _Image | _Relationships) -> str:
    return normalize_image_id(entry.id if entry.image_id is None else entry.image_id)


def _read_images(path: Path) -> dict[str, _Image]:
    return {_get_image_id(image): image for image in read_json(path, list[_Image])}


def read_coco_ids(image_data_path: Path) -> dict[str, str]:
    """Visual Genome id -> COCO id, for the images that have one."""
    images = _read_images(image_data_path)
    return {image_id: str(image.coco_id) for image_id, image in images.items() if image.coco_id is not None}


def read_relationships(path: Path, image_data_path: Path, known_ids: Container[str]) -> Iterator[SceneGraph]:
    """Scene graphs under COCO's or Visual Genome's ids, whichever match more `known_ids`. The two ranges overlap."""
    images = _read_images(image_data_path)
    coco_match_count = sum(str(image.coco_id) in known_ids for image in images.values())
    use_coco_ids = coco_match_count > sum(image_id in known_ids for image_id in images)
    skipped_count = 0
    for entry in read_json(path, list[_Relationships]):
        if (image := images.get(image_id := _get_image_id(entry))) is None:
            skipped_count += 1
            continue
        rows: dict[tuple[float, float, float, float, str], int] = {}
        triples = []
        for relationship in entry.relationships:
            subject, target = (
                rows.setdefault((item.x, item.y, item.w, item.h, item.get_name()), len(rows))
                for item in (relationship.subject, relationship.object)
            )
            triples.append((subject, normalize_predicate(relationship.predicate), target))
        boxes = xywh_to_xyxy([row[:4] for row in rows])
        scene_id = str(image.coco_id) if use_coco_ids else image_id
        yield SceneGraph(scene_id, (image.width, image.height), boxes, triples, [row[4:] for row in rows])
    if skipped_count:
        log_message(f"{path}: skipped {skipped_count} entries whose image is not in {image_data_path.name}")


class _Pair(msgspec.Struct, gc=False):
    qa_id: int
    image_id: int
    question: str
    answer: str


class _Pairs(msgspec.Struct, gc=False):
    qas: list[_Pair]


def read_questions(path: Path, image_data_path: Path) -> Iterator[Question]:
    """The questions about COCO images, under COCO's ids."""
    images = _read_images(image_data_path)
    for entry in read_json(path, list[_Pairs]):
        for pair in entry.qas:
            if (image := images.get(str(pair.image_id))) and image.coco_id is not None:
                answer = normalize_vqa_answer(pair.answer)
                yield Question(f"genome-{pair.qa_id}", image.coco_id, pair.question, [answer])


class _Turn(msgspec.Struct, gc=False):
    question: int
    answer: int | None = None


class _Dialog(msgspec.Struct, gc=False):
    image_id: int
    dialog: list[_Turn]


class _Dialogs(msgspec.Struct):
    questions: list[str]
    answers: list[str]
    dialogs: list[_Dialog]


def read_dialogs(path: Path) -> Iterator[Question]:
    """One question for each answered turn of each dialog."""
    data = read_json_field(path, "data", _Dialogs)
    for dialog in data.dialogs:
        for index, turn in enumerate(dialog.dialog):
            if turn.answer is not None:
                question_id = f"visdial-{dialog.image_id}-{index}"
                answer = normalize_vqa_answer(data.answers[turn.answer])
                yield Question(question_id, dialog.image_id, data.questions[turn.question], [answer])
