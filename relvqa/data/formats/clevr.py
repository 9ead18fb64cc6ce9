"""CLEVR's questions and scenes."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from relvqa.data.formats.text_files import read_json_field
from relvqa.data.questions.questions import FAMILY, Question
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.scene_table import SceneChunk
from relvqa.utils.errors import InputError, wrap_read_errors

_IMAGE_SIZE = 480, 320
_HALF_SIDE = {"small": 18, "large": 36}  # CLEVR has no boxes; half the typical side in pixels


class _Question(msgspec.Struct, gc=False):
    question_index: int
    image_filename: str
    question: str
    answer: str | bool | int | None = None
    question_family_index: int | None = None


def read_questions(path: Path) -> Iterator[Question]:
    for item in read_json_field(path, "questions", list[_Question]):
        if item.answer is None:
            yield Question(item.question_index, item.image_filename, item.question)
            continue
        answer = ("yes" if item.answer else "no") if isinstance(item.answer, bool) else str(item.answer)
        answer_type = "yes/no" if answer in ("yes", "no") else "number" if answer.isdigit() else "other"
        tags = {"answer_type": answer_type}
        if item.question_family_index is not None:
            tags[FAMILY] = str(item.question_family_index)
        yield Question(item.question_index, item.image_filename, item.question, [answer], tags)


class _Object(msgspec.Struct, gc=False):
    shape: str
    color: str
    material: str
    size: str
    pixel_coords: list[float]


class _Scene(msgspec.Struct, gc=False):
    image_filename: str
    objects: list[_Object]
    relationships: dict[str, list[list[int]]] = {}


def read_scenes(path: Path) -> Iterator[SceneChunk]:
    decoder = msgspec.json.Decoder(_Scene, strict=False)
    for index, content in enumerate(read_json_field(path, "scenes", list[msgspec.Raw])):
        with wrap_read_errors(f"{path}, scene {index}"):
            scene = decoder.decode(content)
        centers = np.array([item.pixel_coords[:2] for item in scene.objects], np.float32).reshape(-1, 2)
        half_sides = np.array([_HALF_SIDE[item.size] for item in scene.objects], np.float32).reshape(-1, 1)
        # relationships["left"][i] lists what is to the left of i, so those objects are the subjects.
        triples = [
            (subject, name, target)
            for name, lists in scene.relationships.items()
            for target, subjects in enumerate(lists)
            for subject in subjects
        ]
        if any(not 0 <= row < len(centers) for subject, _, target in triples for row in (subject, target)):
            raise InputError(f"{path}, image {scene.image_filename}: a relationship refers to a missing object")
        yield SceneChunk(
            ids=[normalize_image_id(scene.image_filename)],
            sizes=[_IMAGE_SIZE],
            scene_attributes=[[]],
            object_counts=[len(scene.objects)],
            boxes=np.concatenate([centers - half_sides, centers + half_sides], axis=1),
            object_terms=[(item.shape, item.color, item.material, item.size) for item in scene.objects],
            triple_counts=[len(triples)],
            subjects=[subject for subject, _, _ in triples],
            predicates=[predicate for _, predicate, _ in triples],
            objects=[target for _, _, target in triples],
        )
