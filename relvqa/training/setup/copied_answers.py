"""The answers that a model can copy from a graph, although no training question has them."""

import numpy as np

from relvqa.config import Config
from relvqa.data.dataset import find_image_indices
from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.questions.answers import get_answer_key
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions


def add_copied_answers(
    config: Config, vocabulary: Vocabulary, questions: Questions, regions: Regions, graph: CompositeEdgeSource
) -> None:
    """Add the names, attributes and edge labels of the training graphs to the answers of `vocabulary`.

    Each of the three kinds is added only if some answer is of that kind, so a true-or-false dataset keeps its two
    answers. A list that the user set with `--answers` or `--min-answer-count` is not extended.
    """
    if config.answers or config.min_answer_count:
        return
    nodes = graph.nodes or regions
    per_question = graph.nodes is not None and graph.per_question
    images = np.arange(len(questions)) if per_question else np.unique(find_image_indices(questions, regions))
    names: set[int] = set()
    attributes: set[int] = set()
    for chunk in nodes.split_chunks(images):
        terms = nodes.read_terms(chunk)
        names.update(np.unique(terms[:, 0]).tolist())
        attributes.update(np.unique(terms[:, 1:]).tolist())
    kinds = [sorted(nodes.term_table[index] for index in indices) for indices in (names, attributes)]
    answer_keys = set(vocabulary.answer_keys)
    for texts in (*kinds, graph.labels[1:]):
        if any(text and get_answer_key(text, vocabulary.metric) in answer_keys for text in texts):
            vocabulary.add_answers(texts)
