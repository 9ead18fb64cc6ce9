"""The questions of a split, independent of their file format."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from relvqa.data.questions.text_column import TextColumn, normalize_image_id
from relvqa.data.questions.words import WORD_PATTERN, tokenize_column
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats

SPLIT = "split"  # the tag that assigns a row to a split
UNSCORED = "unscored"  # the tag that says why a benchmark leaves a question out of its score
FAMILY = "family"  # the tag of the template that generated a question; used only to break scores down
MAX_CHOICES = 1000
_READERS_VERSION = 4  # increment it when a reader's output changes, to invalidate the cache


class Question(NamedTuple):
    id: int | str
    image: int | str
    text: str
    answers: Sequence[str] = ()
    tags: Mapping[str, str] = {}  # such as answer_type, by which scores are broken down
    choices: Sequence[str] = ()  # empty unless it is a multiple-choice question
    alternate_image: int | str | None = None  # the value of a second image column, such as a path beside an id
    unused_fields: Sequence[str] = ()  # the columns of its file that nothing reads
    skipped_records: Sequence[str] = ()  # the location of each record of its file that was left out, and why

    def shuffle_choices(self) -> list[str]:
        """The choices in a fixed pseudorandom order. Files often list the correct one first, which ties would favor."""
        return sorted(set(self.choices), key=lambda text: (zlib.crc32(f"{text} {self.id} {text}".encode()), text))


@dataclass
class Questions:
    ids: list[int | str]
    images: TextColumn
    texts: TextColumn  # each question as it was written
    words: TextColumn
    answers: TextColumn
    tags: dict[str, TextColumn] = field(default_factory=dict)
    source: str = ""  # the files, for messages
    choices: TextColumn | None = None
    word_pattern: str = WORD_PATTERN  # the pattern that tokenized `texts` into `words`
    unused_fields: list[str] = field(default_factory=list)  # the columns of its files that nothing reads
    skipped_records: list[str] = field(default_factory=list)  # the location of each record left out, and why
    alternate_images: TextColumn | None = None  # a second image column, for `resolve_image_references`

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_answers(self) -> bool:
        """Whether every question that counts in the score has an answer."""
        return bool(self.answers.counts[self.scored_mask].all() and (self.answers.counts.any() or not len(self)))

    @property
    def scored_mask(self) -> np.ndarray:
        """A mask of the questions that count in the benchmark's score."""
        return self.tags[UNSCORED].map_to_array(len) == 0 if UNSCORED in self.tags else np.ones(len(self), bool)

    @classmethod
    def from_records(cls, records: Iterable[Question], source: object = "") -> Self:
        unique: dict[str, Question] = {}
        for record in records:
            if unique.setdefault(str(record.id), record) != record:
                raise InputError(f"{source}: two different questions have the id {record.id}")
        if not unique:
            raise InputError(f"{source}: holds no questions")
        rows = list(unique.values())
        has_choices = any(row.choices for row in rows)
        if has_choices and (ids := [row.id for row in rows if not 0 < len(row.choices) <= MAX_CHOICES]):
            raise InputError(f"{source}: each question needs 1 to {MAX_CHOICES} choices, unlike {format_list(ids)}")
        names = sorted({name for row in rows for name in row.tags})
        texts = TextColumn.from_values(row.text for row in rows)
        has_alternates = any(row.alternate_image is not None for row in rows)
        alternates = (row.image if row.alternate_image is None else row.alternate_image for row in rows)
        return cls(
            [row.id for row in rows],
            TextColumn.from_values(normalize_image_id(row.image) for row in rows),
            texts,
            tokenize_column(texts),
            TextColumn.from_rows([row.answers for row in rows]),
            {name: TextColumn.from_values(row.tags.get(name, "") for row in rows) for name in names},
            str(source),
            TextColumn.from_rows([row.shuffle_choices() for row in rows]) if has_choices else None,
            unused_fields=list(rows[0].unused_fields),
            skipped_records=list(rows[0].skipped_records),
            alternate_images=TextColumn.from_values(map(normalize_image_id, alternates)) if has_alternates else None,
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        choices = [part.choices for part in parts if part.choices is not None]
        if 0 < len(choices) < len(parts):
            raise InputError(f"{format_list(part.source for part in parts)}: only some of these files give choices")
        names = sorted({name for part in parts for name in part.tags})
        has_alternates = any(part.alternate_images for part in parts)
        return cls(
            [id_ for part in parts for id_ in part.ids],
            TextColumn.concat([part.images for part in parts]),
            TextColumn.concat([part.texts for part in parts]),
            TextColumn.concat([part.retokenize(parts[0].word_pattern).words for part in parts]),
            TextColumn.concat([part.answers for part in parts]),
            {name: TextColumn.concat([part._get_tag(name) for part in parts]) for name in names},
            " + ".join(dict.fromkeys(part.source for part in parts)),
            TextColumn.concat(choices) if choices else None,
            parts[0].word_pattern,
            list(dict.fromkeys(name for part in parts for name in part.unused_fields)),
            list(dict.fromkeys(record for part in parts for record in part.skipped_records)),
            TextColumn.concat([part.alternate_images or part.images for part in parts]) if has_alternates else None,
        )

    def _get_tag(self, name: str) -> TextColumn:
        return self.tags.get(name) or TextColumn.from_values([""] * len(self))

    def select_rows(self, rows: np.ndarray) -> Self:
        """`rows` are indices, or a mask."""
        rows = np.arange(len(self))[rows]
        columns: dict[str, Any] = {
            name: value.select_rows(rows) for name, value in vars(self).items() if isinstance(value, TextColumn)
        }
        tags = {name: column.select_rows(rows) for name, column in self.tags.items()}
        return replace(self, ids=[self.ids[row] for row in rows.tolist()], tags=tags, **columns)

    def retokenize(self, word_pattern: str) -> Self:
        """The same questions, tokenized by `word_pattern`."""
        if word_pattern == self.word_pattern:
            return self
        return replace(self, words=tokenize_column(self.texts, word_pattern), word_pattern=word_pattern)

    def match_images(self, predicate: Callable[[str], bool]) -> np.ndarray:
        return self.images.map_to_array(predicate).astype(bool)

    def get_types(self) -> TextColumn:
        """Each question's annotated type, or else its first two words."""
        if "question_type" in self.tags:
            return self.tags["question_type"]
        return TextColumn.from_values(" ".join(row[:2]) for row in self.words.to_rows())


def read_cached(reader: Callable[..., Iterable[Question]], *paths: Path, **options: Any) -> Questions:
    """The questions that `reader(*paths, **options)` yields. They are parsed once, then read from the cache."""

    def write_questions(target: Path) -> None:
        with wrap_read_errors(paths[0]):
            questions = Questions.from_records(reader(*paths, **options), paths[0])
            content = msgspec.msgpack.encode(questions, enc_hook=np.ndarray.tobytes)  # raises on invalid Unicode
        target.write_bytes(content)

    def decode_array(_: type, content: Any) -> np.ndarray:
        return np.frombuffer(content, np.int32)

    cache_key = _READERS_VERSION, reader.__module__, reader.__name__, options, WORD_PATTERN, hash_file_stats(paths)
    path = get_or_build_cache_entry("questions.msgpack", cache_key, write_questions)
    with wrap_read_errors(f"{path} (cached; delete it)"):
        return msgspec.msgpack.decode(path.read_bytes(), type=Questions, dec_hook=decode_array)
