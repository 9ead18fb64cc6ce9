"""Pointing: multiple choice among boxes."""

from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import Questions
from relvqa.models import Recipe, VQAModel
from relvqa.tasks.base import Task, has_box_choices
from relvqa.tasks.choice import ChoiceObjective
from relvqa.tasks.open import adapt_loss_to_metric
from relvqa.utils.errors import InputError


class Pointing(Task):
    name = "pointing"
    description = "scores boxes"
    objective = ChoiceObjective
    losses = (*Task.losses, "margin")
    unsupported_options = (*Task.unsupported_options, "mirror")

    def is_applicable(self, questions: Questions) -> bool:
        return has_box_choices(questions)

    def adapt_recipe(self, recipe: Recipe, model: type[VQAModel], dataset: DatasetSplits) -> Recipe:
        return adapt_loss_to_metric(recipe, dataset)

    def validate_questions(self, questions: Questions) -> None:
        if not self.is_applicable(questions):
            expected = 'choices that are boxes, as "[x1, y1, x2, y2]"'
            raise InputError(f"{questions.source}: this model {self.description}, and needs {expected}")
