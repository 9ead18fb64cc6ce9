"""Locating the region that a question asks about, and scoring answers by it, from text-region match logits."""

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.matchers.base import AnswerInputs, Matches, TextMatcher
from relvqa.models.regions import BoxEmbedding
from relvqa.nn import AnchorGeometry, Linear, PhraseMatching, Segments
from relvqa.nn.axes import Axes, Axis
from relvqa.utils.packing import promote_to_float32

_ANCHOR_COUNT = 2
_ANCHOR_LOGIT_SCALE = 2.0
_BASELINE_LOG_FIT = -4.0  # typical of a region and an unrelated word, under a pretrained detector
_ANSWER_WEIGHT = 0.75
_BOX_WEIGHT = 0.7
_MIN_PROBABILITY = 1e-4  # keeps an answer that matches no region, such as a number, possible


class RegionLocator(nn.Module):
    """Scores each region as the target of a question, which has one target phrase and two anchor phrases.

        f   = PhraseMatching(word matches)                  f_i0 for the target, f_ik for anchor k
        s_i = g f_i0 + sum_k AnchorGeometry(f, boxes, q)_ik         the gain g is a function of q

    Args:
        channels: The width of the word contexts, of the question q and of the region update.
        geometry: False drops `AnchorGeometry` and the box embedding.

    Shapes: context [W, channels], question [B, channels] -> region update [N, channels], `Readout` bias [N, 2]
    """

    def __init__(self, channels: int, geometry: bool) -> None:
        super().__init__()
        self.phrases = PhraseMatching(channels, 1 + _ANCHOR_COUNT)
        self.geometry = AnchorGeometry(channels, _ANCHOR_COUNT) if geometry else None
        self.box_embedding = BoxEmbedding(channels) if geometry else None
        self.fit_projection = Linear(2 + (2 if geometry else 1) * _ANCHOR_COUNT, channels)
        self.gains = Linear(channels, 2, init_scale=0)

    def forward(self, batch: Batch, matches: Matches, context: Tensor, question: Tensor) -> tuple[Tensor, Tensor]:
        regions = batch.regions
        log_fits = self.phrases(matches.words, context, regions, batch.words)
        target_fit = log_fits[:, 0] - _BASELINE_LOG_FIT
        attention_gain, count_gain = regions.spread(1 + promote_to_float32(self.gains(question))).unbind(1)
        attention_bias = attention_gain * target_fit / 2
        assert matches.answers is not None
        best_answer = matches.answers.detach().amax(1, keepdim=True)
        features = torch.cat([log_fits, best_answer], dim=1) - _BASELINE_LOG_FIT
        if self.geometry is None or self.box_embedding is None:
            update = self.fit_projection(features / 2)
        else:
            anchor_logits = log_fits[:, 1:] * _ANCHOR_LOGIT_SCALE
            anchor_scores = self.geometry(anchor_logits, batch.box, batch.image_size, question, regions)
            attention_bias = attention_bias + anchor_scores.sum(1)
            features = torch.cat([features, anchor_scores], dim=1)
            update = self.fit_projection(features / 2) + _BOX_WEIGHT * self.box_embedding(batch)
        return update, torch.stack([attention_bias, count_gain * (target_fit - 2)], dim=1)


class Pointer(nn.Module):
    """z_a = g log sum_i attention_i softmax_a( M_ia + b_a ), for the match logit M_ia of region i and answer a.

    The gain g is a function of the question. z is a mixture over regions, so the answer loss supervises the attention.

    Shapes: attention [N, 1], question [B, channels] -> z [B, answers]
    """

    def __init__(self, channels: int, answers: int, locator: RegionLocator | None = None) -> None:
        super().__init__()
        self.locator = locator
        self.gain = Linear(channels, 1, init_scale=0)
        self.answer_bias = nn.Parameter(torch.zeros(answers))

    def named_axes(self) -> Axes:
        return {"answer_bias": Axis("answers")}

    def forward(self, matches: Matches, attention: Tensor, question: Tensor, regions: Segments) -> Tensor:
        assert matches.answers is not None
        probabilities = regions.sum(attention * (matches.answers + self.answer_bias).softmax(1))
        return (1 + promote_to_float32(self.gain(question))) * (probabilities + _MIN_PROBABILITY).log() * _ANSWER_WEIGHT


class PointerMatcher(TextMatcher):
    """A matcher whose `Matches` cover every answer, so that a `Pointer` scores them."""

    pointer: Pointer

    def get_answer_heads(self) -> list[nn.Module]:
        return [self.pointer.gain]

    def dot_with_words(self, x: Tensor, batch: Batch) -> Tensor:
        """x [N, width] -> [N, T]: each region's dot product with each word of its question."""
        words = batch.words.to_dense(self.get_word_vectors(batch))
        return batch.regions.from_dense(batch.regions.to_dense(promote_to_float32(x)) @ words.mT)

    def score_answers(self, logits: Tensor, batch: Batch, inputs: AnswerInputs) -> Tensor:
        return logits + self.pointer(inputs.matches, inputs.attention, inputs.question, batch.regions)
