"""The trainer's loader over random images, with one question for each."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from synthetic import ANSWERS, CHANNELS, SIZE, WORDS, question_lengths, random_boxes

from relvqa.data.edges.base import CompositeEdgeSource, EdgeArrays, EdgeSource
from relvqa.data.edges.geometric import SpatialEdgeSource
from relvqa.data.edges.table import EdgeTable, add_self_loops, make_numbered_labels, write_table
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.data.store import Image, open_store, write_store

_PREDICATES = 14
_RELATED_SHARE = 0.1  # of an image's pairs


def _semantic_edges(directory: Path, regions: Regions, random: np.random.Generator) -> EdgeTable:
    def graphs() -> Iterator[EdgeArrays]:
        for count in regions.counts:
            labels = random.integers(1, _PREDICATES + 1, (count, count))
            labels *= random.random((count, count)) < _RELATED_SHARE
            np.fill_diagonal(labels, 0)
            pairs = np.argwhere(labels)
            yield add_self_loops(np.c_[pairs, labels[tuple(pairs.T)]], count)

    write_table(directory, graphs(), len(regions), lambda _: make_numbered_labels(_PREDICATES))
    return EdgeTable(directory, regions)


def synthetic_loader(directory: Path, graph: str, counts: np.ndarray, device: torch.device) -> BatchLoader:
    """The images have `counts` regions. Their files are written to `directory`."""
    random = np.random.default_rng(1)
    images = (
        Image(number, random.random((count, CHANNELS), np.float32), random_boxes(count, random), SIZE)
        for number, count in enumerate(counts)
    )
    write_store(directory / "regions.h5", images)
    regions = Regions([open_store(directory / "regions.h5")])
    sources: list[EdgeSource] = []
    if graph in ("spatial", "all"):
        sources.append(SpatialEdgeSource(regions))
    if graph in ("semantic", "all"):
        sources.append(_semantic_edges(directory, regions, random))

    words = [f"w{word}" for word in range(WORDS)]
    texts = (" ".join(random.choice(words[:999], length)) for length in question_lengths(len(counts), random))
    questions = Questions.from_records(
        Question(number, number, text, [f"a{number}"] * 10) for number, text in enumerate(texts)
    )
    vocabulary = Vocabulary(words, [f"a{answer}" for answer in range(ANSWERS)], "vqa", 14)
    return BatchLoader(questions, vocabulary, ImageSource(regions, CompositeEdgeSource(sources), device=device))
