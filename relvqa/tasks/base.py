"""The base class of the tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from relvqa.data.batching.choices import parse_choice_boxes
from relvqa.data.dataset import DatasetSplits, require_answers
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import UNKNOWN, Vocabulary
from relvqa.models import Recipe, VQAModel
from relvqa.tasks.losses import Objective
from relvqa.tasks.metrics import summarize_scores
from relvqa.tasks.results import write_results
from relvqa.utils.errors import InputError


class Scorer(Protocol):
    """A model bound to the questions of one split: a run in training, a loaded run or an ensemble."""

    def predict_answers(self) -> list[str]:
        """Return the predicted answer to each question."""

    def compute_embeddings(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of the distinct images and of the sentences, and each sentence's image index."""


@dataclass
class ScoredAnswers:
    scores: dict[str, Any]  # empty if the questions have no ground truth
    answers: list[str]


class Task:
    """Selects a model's questions, objective, metrics and results format. The defaults are for question answering."""

    name: str  # as models list it in `tasks`
    description: str  # what a model of this task does, for messages
    objective: type[Objective] = Objective
    losses: tuple[str, ...] = ("bce", "softmax", "ce", "kl")
    unsupported_options: tuple[str, ...] = ("debias", "answers", "min_answer_count", "extra", "compile")  # of `Config`
    main_metric = "accuracy"  # the metric that a run logs after each epoch
    example_noun = "questions"  # the name of its examples, for messages
    answers_questions = True
    reads_captions = False  # whether a directory's captions take precedence over its questions
    has_answer_vocabulary = False

    def is_applicable(self, questions: Questions) -> bool:
        """Whether this task fits the training `questions`."""
        return True

    def adapt_recipe(self, recipe: Recipe, model: type[VQAModel], dataset: DatasetSplits) -> Recipe:
        """Return the model's `recipe` with the changes that this task requires."""
        return recipe

    def get_split(self, dataset: DatasetSplits, name: str) -> Questions:
        """Return the split `name`, for training or scoring."""
        return self.adapt_split(dataset.get_split(name))

    def adapt_split(self, questions: Questions) -> Questions:
        return require_answers(questions)

    def adapt_training_split(self, questions: Questions) -> Questions:
        return questions

    def can_score(self, questions: Questions) -> bool:
        return bool(questions.answers.counts.any())

    def validate_questions(self, questions: Questions) -> None:
        """Raise an `InputError` if a model of this task cannot read `questions`."""
        if has_box_choices(questions):
            raise InputError(f"{questions.source}: its choices are boxes, which need --model visual7w")

    def build_vocabulary(self, questions: Questions, dataset: DatasetSplits, settings: Mapping[str, Any]) -> Vocabulary:
        """`settings` holds the `answers` and `min_answer_count` of the config."""
        vocabulary = Vocabulary([UNKNOWN], [], dataset.metric, dataset.benchmark.max_words, questions.word_pattern)
        vocabulary.add_words(questions.words)
        return vocabulary

    def score_split(self, scorer: Scorer, dataset: DatasetSplits, questions: Questions) -> ScoredAnswers:
        answers = scorer.predict_answers()
        if not self.can_score(questions):
            return ScoredAnswers({}, answers)
        scores = summarize_scores(answers, questions, dataset.metric, dataset.find_pair_rows(questions))
        return ScoredAnswers(scores, answers)

    def write_results(self, path: Path, dataset: DatasetSplits, split: str, answers: list[str]) -> dict[str, Any]:
        return write_results(path, dataset.benchmark, split, dataset.get_split(split), answers)


def has_box_choices(questions: Questions) -> bool:
    return questions.choices is not None and parse_choice_boxes(questions.choices) is not None
