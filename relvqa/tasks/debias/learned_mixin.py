"""Learned mixin, from Don't Take the Easy Way Out (Clark, Yatskar and Zettlemoyer, EMNLP 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from relvqa.data.batching.batch import Labels
from relvqa.models import Output, Recipe, VQAModel
from relvqa.nn import Linear
from relvqa.tasks.debias.type_prior import TypePriorObjective
from relvqa.tasks.statistics import TypeStatistics
from relvqa.utils.packing import promote_to_float32


class LearnedMixinH(TypePriorObjective):
    """In training, adds the log-odds of the question type's prior b to the logits z, scaled by a learned gate g.

        delta_a = log(b_a + eps) - log(1 - b_a + eps)          g = softplus(Lin(J))
        loss = BCE(z + g delta, y) + entropy * mean_a H( sigmoid(g delta_a) )      J: the joint embedding

    Args:
        entropy: The weight of the entropy term, which keeps g from falling to zero.
    """

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int, *, entropy: float = 0.36) -> None:
        super().__init__(recipe, model, answers, types)
        self.loss = "bce"
        self.entropy = entropy
        self.gate = Linear(model.joint_channels, 1)
        self.smoothing = nn.Parameter(torch.tensor(-1.0))

    def learn_priors(self, statistics: TypeStatistics) -> None:
        self.set_prior(statistics.scores)

    def forward(self, output: Output, labels: Labels) -> Tensor:
        prior = self.get_prior(labels.question_type)
        eps = self.smoothing.sigmoid()
        log_odds = (prior + eps).log() - (1 - prior + eps).log()
        shift = softplus(promote_to_float32(self.gate(output.joint))) * log_odds
        entropy = softplus(shift) - shift * shift.sigmoid()
        return self.plain(output.logits + shift, labels) + self.entropy * entropy.mean(1)


class LearnedMixin(LearnedMixinH):
    """`LearnedMixinH` without the entropy term."""

    def __init__(self, recipe: Recipe, model: VQAModel, answers: int, types: int) -> None:
        super().__init__(recipe, model, answers, types, entropy=0.0)
