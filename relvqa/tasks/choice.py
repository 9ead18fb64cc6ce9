"""Multiple choice: the logits score each question's choices."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from relvqa.data.batching.batch import Labels
from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.models import Output, Recipe, VQAModel
from relvqa.tasks.base import Task, has_box_choices
from relvqa.tasks.losses import Objective
from relvqa.utils.errors import InputError
from relvqa.utils.packing import promote_to_float32


class ChoiceObjective(Objective):
    """The losses for logits of shape [B, max choices]. It adds `margin` and `likelihood` to those of `Objective`."""

    scores_choices = True

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int) -> None:
        super().__init__(recipe, model, answers, types)
        self.margin = recipe.margin

    def count_votes(self, labels: Labels) -> Tensor:
        assert labels.choice_votes is not None
        return labels.choice_votes

    def compute_targets(self, labels: Labels) -> Tensor:
        return labels.compute_choice_targets()

    def forward(self, output: Output, labels: Labels) -> Tensor:
        if self.loss not in ("margin", "likelihood"):
            return self.plain(output.logits, labels)
        scores = promote_to_float32(output.logits)
        vote_fraction = (self.count_votes(labels) / labels.voters[:, None]).clamp(max=1)
        max_fraction, target = vote_fraction.max(1, keepdim=True)
        if self.loss == "likelihood":
            return -(scores.gather(1, target) * (max_fraction > 0)).squeeze(1)
        margin = max_fraction - vote_fraction if self.margin is None else self.margin * (vote_fraction < max_fraction)
        return ((scores - scores.gather(1, target) + margin) * (max_fraction > 0)).amax(1)


class Choice(Task):
    name = "choice"
    description = "scores choices"
    objective = ChoiceObjective
    losses = (*Task.losses, "margin", "likelihood")

    def is_applicable(self, questions: Questions) -> bool:
        return questions.choices is not None and not has_box_choices(questions)

    def adapt_recipe(self, recipe: Recipe, model: type[VQAModel], dataset: DatasetSplits) -> Recipe:
        return replace(recipe, loss=model.choice_loss)

    def validate_questions(self, questions: Questions) -> None:
        if not self.is_applicable(questions):
            raise InputError(f"{questions.source}: this model {self.description}, and needs choices in words")

    def build_vocabulary(self, questions: Questions, dataset: DatasetSplits, settings: Mapping[str, Any]) -> Vocabulary:
        assert questions.choices is not None
        vocabulary = super().build_vocabulary(questions, dataset, settings)
        vocabulary.add_words(vocabulary.tokenize_texts(questions.choices.table))
        return vocabulary
