"""Matching in the embedding spaces of the pretrained networks that extracted the features."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.batching.lexicon import Lexicon
from relvqa.data.initialization import InitializationData
from relvqa.models.matchers.base import AnswerInputs, Matches
from relvqa.models.matchers.pointer import Pointer, PointerMatcher, RegionLocator
from relvqa.models.sizes import Sizes
from relvqa.nn import Dropout, Edges, Linear
from relvqa.nn.linear import linear
from relvqa.utils.packing import promote_to_float32
from relvqa.vision.text import embed_texts

_BACKBONE_WEIGHT = 0.5  # the initial weight of the backbone's logits, relative to the detector's
_COPY_COSINE_SCALE = 20  # unrelated texts have cosines of about 0.7, which this maps to nearly 0
_COPY_GAIN = 3.0
_ANSWER_QUERY_GAIN = 0.03
# With pretrained features, the model overfits a few thousand questions before the `Pointer` has converged.
# So the learned word vectors and the readout are scaled down, and the `Pointer` has a higher learning rate.
_LEARNED_WORD_SCALE = 0.5
_READOUT_SCALE = 0.3
_POINTER_RATE = 3.0


class _Standardize(nn.Module):
    """Gives each column mean 0 and variance 1. Pretrained vectors have a large common component."""

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("shift", torch.zeros(channels))

    def fit(self, x: Tensor) -> None:
        mean = x.mean(0)
        std = (x - mean).square().mean(0).sqrt()
        self.scale.copy_(torch.where(std > 1e-4, 1 / std, 1))
        self.shift.copy_(-mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


class _MatrixProduct(nn.Module):
    """x W^T, as a module so that evaluation can run it outside autocast."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x, weight)


class EmbeddingMatcher(PointerMatcher):
    """Matches a text in the joint embedding spaces of the networks that extracted the features (the text side).

    Answers are matched in every space. Words are matched only in the first, which is the detector's if there is one,
    because the backbone embeds text many times more slowly.

    Args:
        word_channels: The width of the learned word vectors.
        channels: The width of the word contexts.
        joint_channels: The width of the joint vector.
        dropout: The rate on the region features and on the readout.
        locator: For a model that narrows down these noisy matches by position.
    """

    def __init__(
        self,
        sizes: Sizes,
        word_channels: int,
        channels: int,
        joint_channels: int,
        dropout: float = 0.5,
        locator: RegionLocator | None = None,
    ) -> None:
        if sizes.text_side is None:
            raise ValueError("matcher='embedding' needs features with a text side, and these have none")
        spaces = [space for space in (sizes.text_side.detector, sizes.text_side.backbone) if space is not None]
        widths = [space.channels for space in spaces]
        lexicon = Lexicon(partial(embed_texts, spaces[0]))
        super().__init__(lexicon, torch.zeros(sizes.words, widths[0]), torch.zeros(sizes.answers, sum(widths)))
        self.spaces = spaces
        self.widths = widths
        self.space_weights = nn.Parameter(torch.tensor([1.0, _BACKBONE_WEIGHT][: len(spaces)]))
        self.word_norm = _Standardize(widths[0])
        self.answer_norm = _Standardize(sum(widths))
        self.feature_norm = _Standardize(sizes.region_channels)
        self.feature_dropout = Dropout(dropout)
        self.word = Linear(widths[0], word_channels)
        self.answer_query = Linear(joint_channels, sum(widths), bias=False, init_scale=0)
        self.answer_product = _MatrixProduct()
        self.copy_gate = Linear(channels, 1, init_scale=0)
        self.pointer = Pointer(channels, sizes.answers, locator)

    def load_vectors(self, pretrained: InitializationData) -> None:
        super().load_vectors(pretrained)
        self.answers.copy_(torch.cat([embed_texts(space, pretrained.vocabulary.answers) for space in self.spaces], 1))
        self.word_norm.fit(self.words[1:])
        self.answer_norm.fit(self.answers)
        self.feature_norm.fit(pretrained.sample_features())

    def get_answer_heads(self) -> list[nn.Module]:
        return [*super().get_answer_heads(), self.answer_query, self.answer_product, self.copy_gate]

    def rate_factors(self) -> dict[str, float]:
        return {name: _POINTER_RATE for name, _ in self.pointer.named_parameters("pointer")}

    def forward(self, batch: Batch, edges: Edges, feature_scale: float) -> Matches:
        word_space = self.spaces[0]
        x = batch.x
        answers = x.new_zeros(())
        with torch.autocast(x.device.type, enabled=False):
            words = word_space.calibrate_logits(
                self.dot_with_words(word_space.get_embeddings(x), batch), x, feature_scale
            )
            tables = self.answers.split(self.widths, dim=1)
            for space, table, weight in zip(self.spaces, tables, self.space_weights, strict=True):
                products = linear(
                    promote_to_float32(space.get_embeddings(batch.features)).contiguous(), table.contiguous()
                )
                answers = answers + weight * space.calibrate_logits(products, batch.features, feature_scale)
        return Matches(words, (2 * words).sigmoid().unsqueeze(2), batch.per_node(answers))

    def transform_inputs(self, batch: Batch, embedded: Tensor, matches: Matches) -> tuple[Batch, Tensor]:
        embedded = _LEARNED_WORD_SCALE * embedded + self.word(self.word_norm(self.get_word_vectors(batch)))
        return replace(batch, features=self.feature_dropout(self.feature_norm(batch.features))), embedded

    def regularize_readout(self, readout: Tensor) -> Tensor:
        return _READOUT_SCALE * self.feature_dropout(readout)

    def score_answers(self, logits: Tensor, batch: Batch, inputs: AnswerInputs) -> Tensor:
        """Add the `Pointer`'s scores, and W J . v_a + sum_t (w . c_t) exp( s (v_t . v_a - 1) ).

        v is the vector of an answer or a word. The first term shares weights among similar answers. The second is a
        copy mechanism, by which a word raises or lowers the answer that equals it: what is "on the table" is rarely
        a table.
        """
        logits = super().score_answers(logits, batch, inputs)
        query_scores = self.answer_product(self.answer_query(inputs.joint), self.answer_norm(self.answers))
        with torch.autocast(logits.device.type, enabled=False):
            cosines = self.get_word_vectors(batch) @ self.answers[:, : self.widths[0]].T
        copy_scores = batch.words.sum(self.copy_gate(inputs.context) * (_COPY_COSINE_SCALE * (cosines - 1)).exp())
        return logits + (_ANSWER_QUERY_GAIN * query_scores + _COPY_GAIN * copy_scores)
