"""Captions, read as questions without answers: Karpathy's JSON and Flickr's token file."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from relvqa.data.formats.text_files import read_json_field
from relvqa.data.questions.questions import SPLIT, Question
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.utils.errors import InputError
from relvqa.utils.files import read_text

_TOKEN_LINE = re.compile(r"\s*(.+?)#\d+\s+([^\t]*?)\s*")
_LIST_NAME = re.compile(r"(train|dev|test)Images", re.IGNORECASE)


class _Sentence(msgspec.Struct, gc=False):
    tokens: list[str]


class _Image(msgspec.Struct):
    filename: str
    split: str
    sentences: list[_Sentence]
    cocoid: int | None = None


def read_karpathy(path: Path) -> Iterator[Question]:
    for image in read_json_field(path, "images", list[_Image]):
        image_id = image.filename if image.cocoid is None else image.cocoid
        for index, sentence in enumerate(image.sentences):
            yield Question(f"{image_id}#{index}", image_id, " ".join(sentence.tokens), tags={SPLIT: image.split})


def read_token_file(path: Path, *split_lists: Path) -> Iterator[Question]:
    """Read "photo.jpg#0<tab>caption" lines. Photos in none of `split_lists` are train's, unless it has a list."""
    splits: dict[str, str] = {}
    for file in split_lists:
        split = _LIST_NAME.findall(file.name)[0].lower()
        for name in filter(str.strip, read_text(file).splitlines()):
            if splits.setdefault(normalize_image_id(name), split) != split:
                raise InputError(f"{file}: {name.strip()} is also listed for {splits[normalize_image_id(name)]}")
    default_split = None if "train" in splits.values() else "train"
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        if not (match := _TOKEN_LINE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: expected a photo's name, #0, a tab and a caption")
        # Flickr8k has captions for one photo, named *.jpg.1, that it does not include.
        if (image_split := splits.get(normalize_image_id(match[1]), default_split)) and not match[1].endswith(".jpg.1"):
            yield Question(number, match[1], match[2], tags={SPLIT: image_split})
