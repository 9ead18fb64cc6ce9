"""Image-text matching: the logits score a batch's sentences against its images."""

from dataclasses import replace

import torch
from torch import Tensor

from relvqa.data.batching.batch import Labels
from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import Questions
from relvqa.models import Output, Recipe, VQAModel
from relvqa.tasks.base import ScoredAnswers, Scorer, Task
from relvqa.tasks.losses import Objective
from relvqa.tasks.recall import compute_recall


class RankingObjective(Objective):
    """A hinge loss on a micro-batch's logits [images, sentences]. Captions of the same image are never negatives."""

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int) -> None:
        super().__init__(recipe, model, answers, types)
        self.margin = 1.0 if recipe.margin is None else recipe.margin
        self.negatives = recipe.negatives

    def forward(self, output: Output, labels: Labels) -> Tensor:
        assert labels.image is not None
        negative_mask = (labels.image[:, None] != labels.image) * labels.weight
        similarities = torch.stack([output.logits, output.logits.T])
        hinge = (self.margin + similarities - output.logits.diagonal()[:, None]).relu() * negative_mask
        if self.negatives == "all":
            return hinge.sum((0, 2)) / negative_mask.sum(1).clamp(min=1)
        if self.negatives == "hardest":
            return hinge.amax(2).sum(0)
        return hinge.gather(2, (torch.rand_like(hinge) * negative_mask).argmax(2, keepdim=True)).sum((0, 2))


class Matching(Task):
    """Trains on captions or on questions as sentences, and needs no answers."""

    name = "matching"
    description = "matches images with sentences"
    objective = RankingObjective
    losses = ("ranking",)
    unsupported_options = ("debias", "answers", "min_answer_count", "extra")
    main_metric = "mean_recall"
    example_noun = "sentences"
    answers_questions = False
    reads_captions = True

    def adapt_split(self, questions: Questions) -> Questions:
        return replace(questions, choices=None)

    def can_score(self, questions: Questions) -> bool:
        return True

    def score_split(self, scorer: Scorer, dataset: DatasetSplits, questions: Questions) -> ScoredAnswers:
        return ScoredAnswers(compute_recall(*scorer.compute_embeddings()), [])
