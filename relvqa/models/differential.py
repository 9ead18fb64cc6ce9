"""Differential Attention for Visual Question Answering (Patro and Namboodiri, CVPR 2018)."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.loading.loader import BatchLoader
from relvqa.models.base import Output, Sizes, VQAModel
from relvqa.models.exemplars import ExemplarBank
from relvqa.models.recipe import Recipe
from relvqa.nn import Dropout, GuidedAttention, Linear, QuestionEncoder, Segments

Correction = Literal["fixed", "additive", "multiplicative"]


class _BaseAttention(NamedTuple):
    question: Tensor  # [B, channels] q
    x: Tensor  # [N, channels]
    weight: Tensor  # [N, 1] s
    joint: Tensor  # [B, channels] sum_i s_i x_i + q


class _Differential(VQAModel):
    """One attention, under the target's question, gives a map of the target, s, and of its exemplars, s+ and s-.

    A map d gives z = W( sum_i d_i x_i + q ). Exemplars are retrieved by that sum with d = s, as this model
    computed it at the start of the epoch.

    Args:
        channels: The width of the LSTM and of the joint vector.
        hidden: The attention's width.
        exemplars: The number of supporting exemplars, and of opposing ones.
        bank: The number of training questions that they are chosen from.
        side: Maps are compared on a grid of this many cells per side.
        search: `random` is the paper's control, which samples the exemplars.
        opposing: False uses only supporting exemplars.
        dropout: Before the classifier.
    """

    recipe = Recipe(optimizer="rmsprop", lr=4e-4, clip=None, batch_size=200, epochs=30, loss="ce")
    small = {"channels": 128, "hidden": 64, "exemplars": 2, "word_channels": 64, "dropout": 0.0}
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        hidden: int = 512,
        exemplars: int = 4,
        bank: int = 1024,
        side: int = 7,
        search: Literal["nearest", "random"] = "nearest",
        opposing: bool = True,
        word_channels: int = 512,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        if bank < 4 * exemplars:
            raise ValueError(f"bank must be at least 4 * exemplars = {4 * exemplars}, got {bank}")
        self.exemplars = exemplars
        self.random = search == "random"
        self.opposing = opposing
        self.encoder = QuestionEncoder(sizes.words, word_channels, channels, "lstm")
        self.attention = GuidedAttention(sizes.region_channels, channels, hidden)
        self.region = Linear(sizes.region_channels, channels)
        self.bank = ExemplarBank(bank, channels, sizes.region_channels, side)
        self.classifier = nn.Sequential(Dropout(dropout), Linear(channels, sizes.answers))
        self.question_channels = self.joint_channels = channels

    def start_epoch(self, train: BatchLoader) -> None:
        self.bank.load_examples(train, lambda batch: self.attend_target(self.apply_text_encoder(batch)).joint)

    def attend_target(self, batch: Batch) -> _BaseAttention:
        question = batch.words.last(self.encoder(batch.tokens, batch.sequences))
        x = batch.per_node(self.region(batch.features).tanh())
        weight = batch.regions.softmax(self.attention.compute_scores(batch.x, question, batch.regions))
        return _BaseAttention(question, x, weight, question + batch.regions.sum(weight * x))

    def compute_exemplar_maps(self, batch: Batch, target: _BaseAttention) -> tuple[Tensor, Tensor | None]:
        """s+ and s-, each [N, 1] and the mean over its exemplars."""
        indices = self.bank.find_exemplars(target.joint, batch.image, self.exemplars, self.random)
        features = self.bank.gather_features(indices if self.opposing else indices[: self.exemplars], batch)
        scores = self.attention.compute_scores(features, target.question, batch.regions).squeeze(2).T
        means = batch.regions.softmax(scores).unflatten(1, (-1, self.exemplars)).mean(2)
        return means[:, :1], means[:, 1:] if self.opposing else None


class DiffDAN(_Differential):
    """Answers with s, and in training adds  triplet * max(0, |s - s+|^2 + margin - |s - s-|^2)  to the loss.

    Args:
        triplet: The weight of that term.
        margin: Its margin.
        **options: The options shared with Diff-DCN.
    """

    small = _Differential.small | {"triplet": 1.0}

    def __init__(self, sizes: Sizes, *, triplet: float = 10.0, margin: float = 0.2, **options: Any) -> None:
        super().__init__(sizes, **options)
        self.triplet = triplet
        self.margin = margin

    def forward(self, batch: Batch) -> Output:
        target = self.attend_target(batch)
        output = Output(self.classifier(target.joint), target.question, target.joint, target.weight)
        if self.training:
            supporting, opposing = self.compute_exemplar_maps(batch, target)
            gap = (target.weight - supporting).square()
            if opposing is not None:
                gap = gap - (target.weight - opposing).square()
            output.penalty = self.triplet * (batch.regions.sum(gap).squeeze(1) + self.margin).relu()
        return output


class DiffDCN(_Differential):
    """Answers with a corrected map d. r+ is the part of s+ + s- that is parallel to s, and r- is the rest.

        fixed: s + r+ - r-        additive: s + tanh(w r+ - w' r-)        multiplicative: s * tanh(N (w r+ - w' r-))

    Args:
        correction: Which of these d is.
        **options: The options shared with Diff-DAN.
    """

    def __init__(self, sizes: Sizes, *, correction: Correction = "multiplicative", **options: Any) -> None:
        super().__init__(sizes, **options)
        self.correction = correction
        if correction != "fixed":
            self.mixture = nn.Parameter(torch.tensor([0.5, 0.1]))

    @staticmethod
    def compute_contexts(s: Tensor, exemplars: Tensor, regions: Segments) -> tuple[Tensor, Tensor]:
        """r+ and r-, each [N, 1]."""
        parallel = s * regions.spread(regions.sum(exemplars * s) / regions.sum(s * s))
        return parallel, exemplars - parallel

    def correct_attention(self, s: Tensor, exemplars: Tensor, regions: Segments) -> Tensor:
        parallel, orthogonal = self.compute_contexts(s, exemplars, regions)
        if self.correction == "fixed":
            return s + parallel - orthogonal
        change = self.mixture[0] * parallel - self.mixture[1] * orthogonal
        if self.correction == "additive":
            return s + change.tanh()
        return s * (change * regions.spread(regions.counts).unsqueeze(1)).tanh()

    def forward(self, batch: Batch) -> Output:
        target = self.attend_target(batch)
        supporting, opposing = self.compute_exemplar_maps(batch, target)
        exemplars = supporting if opposing is None else supporting + opposing
        weight = self.correct_attention(target.weight, exemplars, batch.regions)
        joint = target.question + batch.regions.sum(weight * target.x)
        return Output(self.classifier(joint), target.question, joint, weight)
