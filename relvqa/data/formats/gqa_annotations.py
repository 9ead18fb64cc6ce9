"""The annotations that GQA's metrics need. They are read only for scoring."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from relvqa.utils.errors import wrap_read_errors
from relvqa.utils.files import read_json

# The `all` questions, which for train come in numbered parts, and the choices. The prefix is GQA's "tier".
SCORING_FILE_PATTERN = r"(train|val|testdev)_(all_questions(_\d+)?|choices)\.json"


class _Types(msgspec.Struct, gc=False):
    detailed: str | None = None


class _Groups(msgspec.Struct, gc=False):
    global_group: str | None = msgspec.field(name="global", default=None)


class _ObjectReferences(msgspec.Struct, rename="camel", gc=False):
    """Maps from a span of words to an object id."""

    question: dict[str, str] = {}
    full_answer: dict[str, str] = {}

    def list_object_ids(self) -> list[str]:
        return [*self.question.values(), *self.full_answer.values()]


class QuestionRecord(msgspec.Struct, rename="camel", gc=False):
    image_id: str | int
    question: str
    answer: str
    entailed: list[str] | None = None
    types: _Types | None = None
    groups: _Groups | None = None
    annotations: _ObjectReferences | None = None


class ChoicesRecord(msgspec.Struct, gc=False):
    valid: list[str]
    plausible: list[str]


class _Object(msgspec.Struct, gc=False):
    x: float
    y: float
    w: float
    h: float


class SceneRecord(msgspec.Struct, gc=False):
    width: float
    height: float
    objects: dict[str, _Object]

    def get_normalized_box(self, object_id: str) -> tuple[float, float, float, float]:
        box = self.objects[object_id]
        return box.x / self.width, box.y / self.height, (box.x + box.w) / self.width, (box.y + box.h) / self.height


@dataclass
class ScoringFiles:
    """The files for scoring one split. Each list is searched in order."""

    tier: str  # train, val or testdev; "*" if the question file's name has none
    questions: list[Path]
    choices: list[Path]
    scenes: list[Path]

    @classmethod
    def from_paths(cls, question_file_name: str, paths: Sequence[Path]) -> Self:
        def select_paths(pattern: str) -> list[Path]:
            return [path for path in paths if re.fullmatch(rf"{pattern}\.json", path.name, re.IGNORECASE)]

        match = re.match(r"(?:ood_)?(train|val|testdev)(?![a-z])", question_file_name.lower())
        prefix = match[1] if match else "(train|val|testdev)"
        questions = select_paths(re.escape(Path(question_file_name).stem))
        questions += select_paths(rf"{prefix}_all_questions(_\d+)?")
        scenes = select_paths(f"{prefix}_sceneGraphs") + select_paths("(.*_)?sceneGraphs")
        choices = select_paths(f"{prefix}_choices")
        return cls(match[1] if match else "*", list(dict.fromkeys(questions)), choices, list(dict.fromkeys(scenes)))


def read_records(paths: Iterable[Path], ids: Iterable[str], schema: type) -> Iterator[tuple[str, Any]]:
    """Yield the first record of each of `ids` in `paths`. No other is decoded: a file can hold millions."""
    remaining_ids = dict.fromkeys(ids)
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(schema, strict=False)
    for path in paths:
        if not remaining_ids:
            return
        raw_records = read_json(path, dict[str, msgspec.Raw])
        for record_id in [record_id for record_id in remaining_ids if record_id in raw_records]:
            del remaining_ids[record_id]
            with wrap_read_errors(f"{path}, id {record_id}"):
                record = decoder.decode(raw_records[record_id])
            yield record_id, record
