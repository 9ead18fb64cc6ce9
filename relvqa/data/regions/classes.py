"""Class lists, and the one-hot features of regions that are known only by their class."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml

from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import hash_values, read_text, read_yaml

YAML_SUFFIXES = ".yaml", ".yml"
_CLASS_COUNT_MULTIPLE = 128  # covers COCO's category ids
CLASS_EXTRACTOR = "classes "  # the start of the extractor name of one-hot class features
_MAX_CLASS_INDEX = 50_000


class LabeledBox(NamedTuple):
    category: int | str  # a class index, or a normalized class name
    box: Sequence[float]  # x1, y1, x2, y2
    score: float | None = None  # a detector's confidence; None for ground truth


def normalize_class_name(name: str) -> str:
    """Whitespace and Unicode normalization differ between editors, and must not create another class."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\0", " ").split())


def read_class_names(path: Path) -> dict[int, str]:
    """The names by index, from the `names` of a YAML file or from the lines of a text file."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(map(normalize_class_name, read_text(path).strip().splitlines())))
    read_yaml(path)  # rejects repeated keys
    with wrap_read_errors(path):
        content = yaml.load(read_text(path), yaml.BaseLoader)  # scalars stay strings: `on` is not a boolean
    names = content.get("names") if isinstance(content, dict) else None
    entries = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(entries, dict) or not all(key.isdecimal() and isinstance(entries[key], str) for key in entries):
        raise InputError(f"{path}: expected `names` to be a list of names or a mapping from indices; got {names!r}")
    return {int(index): normalize_class_name(name) for index, name in entries.items()}


class ClassList:
    """A feature column for each class, sorted by name so that it does not depend on a file's numbering."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        """`names` has the name of each category. An empty name is replaced by "class N"."""
        self.names = {category: normalize_class_name(name) or f"class {category}" for category, name in names.items()}
        sorted_names = sorted(set(self.names.values()))
        self.columns = {name: column for column, name in enumerate(sorted_names)}
        self.extractor = CLASS_EXTRACTOR + hash_values(sorted_names)[:8]

    @classmethod
    def from_indices(cls, boxes: Iterable[LabeledBox], source: Path) -> Self:
        """For files without names. The class count is rounded up, as one split may lack the last classes."""
        max_index = max((int(box.category) for box in boxes), default=0)
        if max_index > _MAX_CLASS_INDEX:
            raise InputError(f"{source}: has class index {max_index}; indices above {_MAX_CLASS_INDEX} need names")
        class_count = (max_index // _CLASS_COUNT_MULTIPLE + 1) * _CLASS_COUNT_MULTIPLE
        return cls(dict.fromkeys(range(class_count), ""))

    @classmethod
    def from_names(cls, boxes: Iterable[LabeledBox], class_file: Path | None) -> Self:
        """For files whose boxes carry names: those in `class_file`, or else all that occur."""
        names = read_class_names(class_file).values() if class_file else (str(box.category) for box in boxes)
        return cls({name: name for name in names if name})

    def encode_boxes(self, boxes: Sequence[LabeledBox], location: str) -> tuple[np.ndarray, list[str]]:
        """The features and names. A row has the box's score, or 1, in the column of its class."""
        features = np.zeros((len(boxes), len(self.columns)), np.float32)
        names = []
        for row, box in enumerate(boxes):
            if box.category not in self.names:
                raise InputError(
                    f"{location}: class {box.category} is not in the list of classes ({format_list(self.names)})"
                )
            names.append(self.names[box.category])
            features[row, self.columns[names[-1]]] = 1 if box.score is None else box.score
        return features, names
