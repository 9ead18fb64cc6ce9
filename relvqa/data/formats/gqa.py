"""GQA's questions and scene graphs."""

from collections.abc import Iterator
from functools import cache
from itertools import batched, count
from pathlib import Path

import msgspec
import numpy as np

from relvqa.data.formats.pickles import read_npy
from relvqa.data.formats.visual_genome import Box
from relvqa.data.questions.questions import Question
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.scene_table import SceneChunk
from relvqa.data.regions.scenes import xywh_to_xyxy
from relvqa.graphs.predicates import normalize_predicate
from relvqa.utils.errors import wrap_read_errors
from relvqa.utils.files import read_json
from relvqa.utils.ragged import concat_ranges

_CHUNK_SIZE = 8  # scenes, which fit in the processor's cache


class _Types(msgspec.Struct, gc=False):
    structural: str = ""
    semantic: str = ""
    detailed: str = ""

    def to_tags(self) -> dict[str, str]:
        """The types that are set. GQA's evaluator derives "open" or "binary" from the structural type."""
        tags = {"question_type": self.detailed, "structural_type": self.structural, "semantic_type": self.semantic}
        if self.structural:
            tags["answer_type"] = "open" if self.structural == "query" else "binary"
        return {name: value for name, value in tags.items() if value}


class _Question(msgspec.Struct, rename="camel", gc=False):
    image_id: str | int
    question: str
    answer: str | None = None
    is_balanced: bool = True
    types: _Types | None = None


def read_questions(path: Path) -> Iterator[Question]:
    """Questions with answers are read only if they are balanced, as GQA scores only those."""
    if path.suffix.lower() == ".npy":
        yield from _read_mmf_questions(path)
        return
    for question_id, item in read_json(path, dict[str, _Question]).items():
        if item.answer is None:
            yield Question(question_id, item.image_id, item.question)
        elif item.is_balanced:
            tags = item.types.to_tags() if item.types else {}
            yield Question(question_id, item.image_id, item.question, [item.answer], tags)


def _read_mmf_questions(path: Path) -> Iterator[Question]:
    """MMF's pickled copy. Its first entry may be a header, and each answer is repeated."""
    entries = [entry for entry in np.atleast_1d(read_npy(path)) if "image_id" in entry]
    for index, entry in enumerate(entries):
        answers = list(dict.fromkeys(map(str, entry.get("answers", []))))
        yield Question(str(entry.get("question_id", index)), str(entry["image_id"]), entry["question_str"], answers)


class _Relation(msgspec.Struct, gc=False):
    name: str
    object: str


class _Object(Box, frozen=True):
    name: str
    attributes: tuple[str, ...] = ()
    relations: list[_Relation] | dict[str, _Relation] = []


class _Scene(msgspec.Struct, gc=False):
    width: float
    height: float
    objects: dict[str, _Object]
    location: str | None = None
    weather: str | None = None


def read_scenes(path: Path) -> Iterator[SceneChunk]:
    """Only one chunk is decoded at a time, which bounds the memory use."""
    decoder = msgspec.json.Decoder(_Scene, strict=False)
    normalize = cache(normalize_predicate)
    for entries in batched(read_json(path, dict[str, msgspec.Raw]).items(), _CHUNK_SIZE):
        scenes = []
        relations: list[_Relation] = []
        targets = []
        triple_counts = []
        for image_id, content in entries:
            with wrap_read_errors(f"{path}, image {image_id}"):
                scene = decoder.decode(content)
            scene_relations = _list_relations(scene)
            rows = dict(zip(scene.objects, count()))
            scenes.append(scene)
            relations += scene_relations
            targets += [rows.get(relation.object, -1) for relation in scene_relations]
            triple_counts.append(len(scene_relations))
        objects = [item for scene in scenes for item in scene.objects.values()]
        object_counts = [len(scene.objects) for scene in scenes]
        yield SceneChunk(
            ids=[normalize_image_id(image_id) for image_id, _ in entries],
            sizes=[(scene.width, scene.height) for scene in scenes],
            scene_attributes=[list(filter(None, (scene.location, scene.weather))) for scene in scenes],
            object_counts=object_counts,
            boxes=xywh_to_xyxy((item.x, item.y, item.w, item.h) for item in objects),
            object_terms=[(item.name, *item.attributes) for item in objects],
            name_prefix="name:",
            triple_counts=triple_counts,
            subjects=concat_ranges(0, np.array(object_counts)).repeat([len(item.relations) for item in objects]),
            predicates=map(normalize, [relation.name for relation in relations]),
            objects=targets,
        )


def _list_relations(scene: _Scene) -> list[_Relation]:
    relations: list[_Relation] = []
    for item in scene.objects.values():
        relations += item.relations.values() if isinstance(item.relations, dict) else item.relations
    return relations
