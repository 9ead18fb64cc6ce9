"""Open-ended questions: the logits score a vocabulary of answers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvqa.data.dataset import DatasetSplits
from relvqa.data.formats.word_lists import read_answer_list
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.models import Recipe, VQAModel
from relvqa.tasks.base import Task


def adapt_loss_to_metric(recipe: Recipe, dataset: DatasetSplits) -> Recipe:
    """BCE is for soft scores. With the exact-match metric, use cross-entropy instead."""
    return replace(recipe, loss="ce") if dataset.metric == "exact" and recipe.loss == "bce" else recipe


class Open(Task):
    """On multiple-choice questions, it trains without the choices and predicts the choice with the highest score."""

    name = "open"
    description = "answers in words"
    unsupported_options = ()
    has_answer_vocabulary = True

    def adapt_recipe(self, recipe: Recipe, model: type[VQAModel], dataset: DatasetSplits) -> Recipe:
        return adapt_loss_to_metric(recipe, dataset)

    def adapt_training_split(self, questions: Questions) -> Questions:
        return replace(questions, choices=None)

    def build_vocabulary(self, questions: Questions, dataset: DatasetSplits, settings: Mapping[str, Any]) -> Vocabulary:
        answers = read_answer_list(Path(settings["answers"])) if settings["answers"] else None
        max_words = dataset.benchmark.max_words
        return Vocabulary.from_questions(questions, dataset.metric, max_words, settings["min_answer_count"], answers)
