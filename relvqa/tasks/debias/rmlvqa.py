"""RMLVQA: A Margin Loss Approach for VQA with Language Biases (Basu, Addepalli and Babu, CVPR 2023)."""

import math
from typing import Annotated

import numpy as np
import scipy
import torch
from msgspec import Meta
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import normalize

from relvqa.data.batching.batch import Labels
from relvqa.models import Output, Recipe, VQAModel
from relvqa.nn.axes import Axes, Axis
from relvqa.tasks.debias.type_prior import TypePriorObjective
from relvqa.tasks.statistics import TypeStatistics
from relvqa.utils.errors import InputError
from relvqa.utils.packing import promote_to_float32

_SCALE = 16
_TEMPERATURE = 0.2
_MIN_VOTES = 50  # an answer with fewer votes in a question type gets a prior of 0
_MAX_ENTROPY_BITS = 4.5  # a question type with a higher answer entropy gets a prior of 0
_LEARNED_FRACTION_STEP = 0.1  # the increase of `learned_share` at each stage
_DEFAULT_MIX = 0.5


class RMLVQA(TypePriorObjective):
    """Adaptive angular margins: the rarer an answer is for a question type, the wider its margin.

        k_a  = 16 cos( angle(J, c_a) + 1 - p_a )           p: the type's prior, with noise and a learned part
        loss = CE(k) + CE(z) + a supervised contrastive term on J
        prediction = mix softmax(l2(cos)) + (1 - mix) softmax(l2(z) / 0.2)

    J is the joint embedding, c_a the learned center of answer a, and z the model's logits.

    Args:
        noise: The standard deviation of the noise on the margins.
        second_head: Also train the model's classifier on z, and include z in the prediction.
        learned_margins: After each stage, a tenth more of a margin comes from z instead of the prior.
        stage_epochs: The length of a stage. By default it is half the run, as the authors' 15 epochs are of 30.
        contrastive: Add the contrastive term, whose positives are the micro-batch's questions with the same answer.
        mix: The weight of the angular head in a prediction, with `second_head`.
    """

    learned_share: Tensor

    def __init__(
        self,
        recipe: Recipe,
        model: VQAModel,
        answers: int,
        types: int,
        *,
        noise: float = 0.1,
        second_head: bool = True,
        learned_margins: bool = True,
        stage_epochs: Annotated[int, Meta(gt=0)] | None = None,
        contrastive: bool = True,
        mix: Annotated[float, Meta(ge=0, le=1)] = _DEFAULT_MIX,
    ) -> None:
        super().__init__(recipe, model, answers, types)
        if mix != _DEFAULT_MIX and not second_head:
            raise InputError("RMLVQA's option mix does nothing without second_head")
        if stage_epochs is not None and not learned_margins:
            raise InputError("RMLVQA's option stage_epochs does nothing without learned_margins")
        self.loss = "softmax"
        self.noise = noise
        self.second_head = second_head
        self.learned_margins = learned_margins
        self.stage_epochs = stage_epochs
        self.contrastive = contrastive
        self.mix = mix if second_head else 1.0
        self.centers = nn.Parameter(nn.init.xavier_uniform_(torch.empty(answers, model.joint_channels)))
        # A tensor, so that a change of its value does not recompile the training step.
        self.register_buffer("learned_share", torch.zeros(()), persistent=False)

    def named_axes(self) -> Axes:
        return {"centers": Axis("answers")}

    def learn_priors(self, statistics: TypeStatistics) -> None:
        table = statistics.votes.tocoo()
        frequent = table.data >= _MIN_VOTES
        question_type = table.row[frequent]
        votes = table.data[frequent]
        frequency = votes / np.bincount(question_type, votes)[question_type]
        bits = np.bincount(question_type, scipy.special.entr(frequency)) / math.log(2)
        prior = frequency * (bits[question_type] < _MAX_ENTROPY_BITS)
        self.set_prior(csr_array((prior, (question_type, table.col[frequent])), table.shape))

    def start_epoch(self, epoch: int, epochs: int) -> None:
        if self.learned_margins:
            stage = epoch // (self.stage_epochs or epochs / 2)
            self.learned_share.fill_(min(1.0, _LEARNED_FRACTION_STEP * stage))

    def compute_cosines(self, joint: Tensor) -> Tensor:
        """[B, answers], between the joint embedding and each answer's center."""
        with torch.autocast(joint.device.type, enabled=False):
            return normalize(promote_to_float32(joint)) @ normalize(self.centers).T

    def compute_margins(self, output: Output, labels: Labels) -> Tensor:
        """[B, answers], in radians."""
        prior = self.get_prior(labels.question_type)
        noisy = prior + self.noise * torch.randn_like(prior)
        learned = (promote_to_float32(output.logits) / _TEMPERATURE).masked_fill(prior == 0, -1e30).softmax(1)
        return 1 - torch.lerp(noisy, learned, self.learned_share * (self.compute_targets(labels) > 0))

    def compute_margin_logits(self, output: Output, labels: Labels) -> Tensor:
        margin = self.compute_margins(output, labels)
        cos = self.compute_cosines(output.joint)
        sin = (1 - cos * cos).clamp(min=1e-7).sqrt()
        shifted_cos = cos * margin.cos() - sin * margin.sin()
        # Past pi the cosine rises again, so use a linear penalty there.
        beyond_pi = (margin > 0) & (cos <= -margin.cos())
        return _SCALE * torch.where(beyond_pi, cos - margin * margin.sin(), shifted_cos)

    def _compute_contrastive_loss(self, joint: Tensor, labels: Labels) -> Tensor:
        normalized = normalize(promote_to_float32(joint))
        similarity = promote_to_float32(normalized @ normalized.T)
        answer = self.compute_targets(labels).argmax(1)
        pair_mask = labels.weight[:, None] * labels.weight
        positive_mask = pair_mask * (answer[:, None] == answer)
        positive_mean = (similarity * positive_mask).sum() / positive_mask.sum().clamp(min=1)
        negative_sum = (similarity.exp() * (pair_mask - positive_mask)).sum()
        return (negative_sum.clamp(min=1e-6).log() - positive_mean) * (negative_sum > 0)

    def forward(self, output: Output, labels: Labels) -> Tensor:
        loss = self.plain(self.compute_margin_logits(output, labels), labels)
        if self.second_head:
            loss = loss + self.plain(output.logits, labels)
        if self.contrastive:
            loss = loss + self._compute_contrastive_loss(output.joint, labels)
        return loss

    def compute_probabilities(self, output: Output) -> Tensor:
        linear = (normalize(promote_to_float32(output.logits)) / _TEMPERATURE).softmax(1)
        angular = normalize(self.compute_cosines(output.joint)).softmax(1)
        return torch.lerp(linear, angular, self.mix)
