"""GloVe vectors, and existing answer lists."""

import gzip
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from relvqa.data.file_index import FileIndex
from relvqa.data.formats.pickles import read_json_or_pickle
from relvqa.data.formats.text_files import read_numbered_lines
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError, wrap_read_errors


@contextmanager
def _open_glove(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:  # 6B has four dimensions; the papers use the largest, 300
            yield archive.open(max(archive.infolist(), key=lambda member: member.file_size))
    else:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file


def find_glove_files(file_index: FileIndex) -> list[Path]:
    """The GloVe files in order of preference: 6B, which most papers use, first; and text files before archives."""
    paths = file_index.find_all(r"glove(.*\d.*)?\.(txt|txt\.gz|zip)")
    return sorted(paths, key=lambda path: ("6b" not in path.name.lower(), path.suffix.lower() != ".txt"))


def read_glove_width(path: Path) -> int:
    """The vector dimension of `path`, from its second line, as the first may be a word2vec header."""
    with wrap_read_errors(path), _open_glove(path) as file:
        lines = list(islice(filter(None, map(bytes.rstrip, file)), 2))
    if not lines:
        raise InputError(f"{path}: is empty; remove it, or pass --glove none")
    return lines[-1].count(b" ")


def read_glove(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    """The vectors of those `words` that `path` contains. A repeated word gets its first vector."""
    vectors: dict[str, np.ndarray] = {}
    remaining = {word.encode() for word in words}
    width = 0
    with wrap_read_errors(path), _open_glove(path) as file:
        for number, line in enumerate(track_progress(file, f"Reading {path.name}"), 1):
            line = line.rstrip().removeprefix(b"\xef\xbb\xbf")
            if not line or (number == 1 and line.count(b" ") == 1):  # word2vec's header
                continue
            width = width or line.count(b" ")
            if line.count(b" ") < width:
                raise InputError(f"{path}, line {number}: has fewer than {width} numbers; is the file truncated?")
            if line.partition(b" ")[0] in remaining:
                word, *numbers = line.rsplit(b" ", width)  # some of 840B's tokens contain spaces
                if word in remaining:
                    remaining.remove(word)
                    with wrap_read_errors(f"{path}, line {number}"):
                        vectors[word.decode()] = np.asarray_chkfinite([float(n) for n in numbers], np.float32)
    if not vectors:
        raise InputError(f"{path}: holds a vector for none of the questions' words")
    return vectors


def read_answer_list(path: Path) -> list[str]:
    """A list, a dictionary from answer to label, OpenVQA's pair of dictionaries, or one answer on each line."""
    content: Any
    if path.suffix.lower() in (".json", ".pkl"):
        content = read_json_or_pickle(path)
    else:
        content = [line for _, line in read_numbered_lines(path)]
    with wrap_read_errors(path):
        if isinstance(content, list) and content and isinstance(content[0], dict):
            content = content[0]
        if isinstance(content, dict):
            content = sorted(content, key=lambda answer: int(content[answer]))
    if not (isinstance(content, list) and content and all(isinstance(answer, str) for answer in content)):
        raise InputError(f"{path}: expected a list of answers, or a dictionary from answer to label")
    return content
