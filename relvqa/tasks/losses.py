"""The base objective, which each task and debiasing method extends, and the module that pairs it with a model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from relvqa.data.batching.batch import Batch, Labels
from relvqa.models import Output, Recipe, VQAModel
from relvqa.models.float32_logits import forward_with_float32_logits
from relvqa.nn.kernels.weight_casting import cast_weights
from relvqa.tasks.statistics import TypeStatistics
from relvqa.utils.packing import promote_to_float32


class Objective(nn.Module):
    """Computes the per-question loss in training, and the answer probabilities in inference.

    Args:
        answers: The size of the answer vocabulary.
        types: The number of question types in the training split.
    """

    scores_choices = False  # whether the logits' columns are a question's choices, and not the vocabulary

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int) -> None:
        super().__init__()
        self.loss = recipe.loss
        self.soft_targets = recipe.soft_targets
        self.answers = answers

    def learn_priors(self, statistics: TypeStatistics) -> None:
        """Store the `statistics` of the training answers that the loss needs. Called before the first step."""

    def start_at_prior(self, model: VQAModel, mean_targets: Tensor) -> None:
        """Initialize the output bias from `mean_targets` [answers], so that training need not learn the prior."""
        prior = mean_targets.clamp(1e-6, 1 - 1e-6)
        model.set_output_bias(prior.logit() if self.loss == "bce" else prior.log())

    def count_votes(self, labels: Labels) -> Tensor:
        """[B, answers]: the number of annotators who gave each answer."""
        counts = labels.weight.new_zeros(labels.votes.shape[0], self.answers + 1)
        return counts.scatter_add_(1, labels.votes, counts.new_ones(labels.votes.shape))[:, :-1]

    def compute_targets(self, labels: Labels) -> Tensor:
        """[B, answers]: each answer's accuracy, rounded down to 0 or 1 without `soft_targets`."""
        targets = labels.compute_soft_targets(self.answers)
        return targets if self.soft_targets else (targets > 0.999).to(targets.dtype)

    def plain(self, logits: Tensor, labels: Labels, loss: str | None = None) -> Tensor:
        """[B]: the recipe's loss, or the one that `loss` names, without debiasing."""
        logits = promote_to_float32(logits)
        loss = loss or self.loss
        if loss == "bce":
            return binary_cross_entropy_with_logits(logits, self.compute_targets(labels), reduction="none").sum(1)
        log_p = logits.log_softmax(1)
        if loss == "softmax":
            return -(self.compute_targets(labels) * log_p).sum(1)
        votes = self.count_votes(labels)
        if loss == "ce":
            max_votes, majority = votes.max(1, keepdim=True)
            return -(log_p.gather(1, majority) * (max_votes > 0)).squeeze(1)
        fraction = votes / votes.sum(1, keepdim=True).clamp(min=1)
        return (torch.xlogy(fraction, fraction) - fraction * log_p).sum(1)

    def forward(self, output: Output, labels: Labels) -> Tensor:
        return self.plain(output.logits, labels)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        """Called before each epoch, with 0 <= `epoch` < `epochs`."""

    def compute_probabilities(self, output: Output) -> Tensor:
        logits = promote_to_float32(output.logits)
        return logits.sigmoid() if self.loss == "bce" else logits.softmax(1)


class ModelWithLoss(nn.Module):
    """Holds all trainable parameters: those of `model` and those of `objective`."""

    def __init__(self, model: VQAModel, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Batch, labels: Labels) -> Tensor:
        """The loss, summed over the batch. Padding examples have a `labels.weight` of 0."""
        with cast_weights(self):
            output = self.model(batch)
            loss = self.objective(output, labels)
        return ((loss if output.penalty is None else loss + output.penalty) * labels.weight).sum()

    def predict_probabilities(self, batch: Batch) -> Tensor:
        """[B, answers], or for multiple-choice questions [B, max choices]."""
        return self.predict_outputs(batch)[0]

    def predict_outputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities, the logits with the same columns, and the joint embeddings."""
        with cast_weights(self):
            output = forward_with_float32_logits(self.model, batch)
            scores = self.objective.compute_probabilities(output)
        choices = batch.choices
        if choices is None or self.objective.scores_choices:
            return scores, output.logits, output.joint

        def select_choices(values: Tensor, unknown: float, padding: float) -> Tensor:
            padded = pad(values, (0, 1), value=unknown)
            return choices.segments.to_dense(padded[choices.segments.batch, choices.answer], padding)

        # A choice outside the vocabulary scores 0, and a padding column -1.
        return select_choices(scores, 0, -1), select_choices(output.logits, -torch.inf, -torch.inf), output.joint
