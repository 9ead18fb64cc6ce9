"""The built-in demo: seeded, synthetic scenes, written as a custom dataset.

People ride, wear and hold objects. A region's features encode only its class and color, so a model must use the
relations to tell which object belongs to which person.
"""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relvqa.data.store import Image, write_store
from relvqa.utils.files import get_or_build_cache_entry

PEOPLE = "man", "woman", "boy", "girl"
OBJECTS = {
    "riding": ("horse", "bike", "scooter", "camel"),
    "wearing": ("hat", "helmet", "cap", "crown"),
    "holding": ("kite", "umbrella", "bag", "book"),
}
COLORS = "red", "green", "blue", "yellow", "black", "white"
FEATURES = (*PEOPLE, *(name for names in OBJECTS.values() for name in names), *COLORS)
IMAGES = {"train": 1500, "val": 250}
WIDTH = 720
HEIGHT = 480
_QUESTIONS_PER_IMAGE = 4
# Center and size of each object, relative to its person's center.
_OBJECT_GEOMETRY = {"riding": (0, 120, 150, 110), "wearing": (0, -100, 55, 45), "holding": (62, -10, 55, 70)}


@dataclass
class _Object:
    name: str
    color: str
    box: list[int]

    @property
    def title(self) -> str:
        return self.name if self.name in PEOPLE else f"{self.color} {self.name}"

    def to_annotation(self) -> dict[str, object]:
        x1, y1, x2, y2 = self.box
        return {"name": self.name, "x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1}


_Triple = tuple[_Object, str, _Object]


def _generate_scene(rng: random.Random) -> tuple[list[_Object], list[_Triple]]:
    def create_object(name: str, x: float, y: float, width: float, height: float) -> _Object:
        x += rng.uniform(-8, 8)
        y += rng.uniform(-8, 8)
        half_scale = rng.uniform(0.42, 0.55)
        box = x - half_scale * width, y - half_scale * height, x + half_scale * width, y + half_scale * height
        return _Object(name, rng.choice(COLORS), [round(side) for side in box])

    names = {predicate: rng.sample(options, 3) for predicate, options in OBJECTS.items()}
    objects = []
    triples = []
    for column, name in enumerate(rng.sample(PEOPLE, 3)):
        x = 120 + 235 * column + rng.uniform(-20, 20)
        y = rng.uniform(150, 280)
        person = create_object(name, x, y, 75, 170)
        objects.append(person)
        for predicate in rng.sample(list(OBJECTS), rng.choice((2, 3))):
            dx, dy, width, height = _OBJECT_GEOMETRY[predicate]
            objects.append(create_object(names[predicate][column], x + dx * rng.choice((-1, 1)), y + dy, width, height))
            triples.append((person, predicate, objects[-1]))
    rng.shuffle(objects)
    return objects, triples


def _generate_questions(rng: random.Random, triples: list[_Triple]) -> Iterator[tuple[str, str, str]]:
    for person, predicate, item in rng.sample(triples, _QUESTIONS_PER_IMAGE):
        count = sum(other == predicate for _, other, _ in triples)
        templates = [
            (f"What is the {person.name} {predicate}?", item.name, "what"),
            (f"Who is {predicate} the {item.name}?", person.name, "who"),
            (f"What colour is the thing that the {person.name} is {predicate}?", item.color, "colour"),
            (f"How many people are {predicate} something?", str(count), "number"),
        ]
        yield rng.choices(templates, weights=(3, 3, 3, 1))[0]


def write_demo(directory: Path, images: dict[str, int] = IMAGES, seed: int = 0) -> None:
    rng = random.Random(seed)
    noise = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    stored: list[Image] = []
    annotations = []
    question_ids = itertools.count(1)
    for split, count in images.items():
        lines = []
        for image in range(len(stored), len(stored) + count):
            objects, triples = _generate_scene(rng)
            multi_hot = np.array([[name in (item.name, item.color) for name in FEATURES] for item in objects])
            boxes = np.array([item.box for item in objects])
            features = multi_hot + noise.normal(0, 0.05, multi_hot.shape)
            names = [item.title for item in objects]
            stored.append(Image(image, features, boxes, (WIDTH, HEIGHT), names=names))
            relationships = [
                {"subject": person.to_annotation(), "predicate": predicate, "object": item.to_annotation()}
                for person, predicate, item in triples
            ]
            annotations.append({"image_id": image, "relationships": relationships})
            for text, answer, answer_type in _generate_questions(rng, triples):
                record = {"question_id": next(question_ids), "image_id": image, "question": text}
                lines.append(json.dumps(record | {"answer": answer, "answer_type": answer_type}) + "\n")
        (directory / f"{split}.jsonl").write_text("".join(lines))
    write_store(directory / "regions.h5", stored, extractor="synthetic demo")
    sizes = [{"image_id": image.id, "width": WIDTH, "height": HEIGHT} for image in stored]
    (directory / "image_data.json").write_text(json.dumps(sizes))
    (directory / "relationships.json").write_text(json.dumps(annotations))
    files = "".join(f"{split}: {split}.jsonl\n" for split in images)
    (directory / "dataset.yaml").write_text(f"name: the synthetic demo\n{files}")


def get_demo_directory() -> Path:
    return get_or_build_cache_entry("demo", Path(__file__).read_bytes(), write_demo)
