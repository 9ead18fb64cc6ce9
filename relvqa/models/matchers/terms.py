"""Matching by spelling, for regions that have names."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.batching.lexicon import TermLexicon, encode_texts
from relvqa.data.initialization import InitializationData
from relvqa.models.matchers.base import AnswerInputs, Matches, TextMatcher
from relvqa.models.sizes import Sizes
from relvqa.nn import CopyHead, Edges, GraphTerms, TermEmbedding, match_words
from relvqa.nn.axes import FROM_DATA, Axes
from relvqa.nn.matching import MATCH_KINDS
from relvqa.nn.text.terms import TERM_WIDTH

_EMBEDDING_GAIN = 2  # gives an embedding unit variance, as the features have


def reads_features(sizes: Sizes, word_channels: int) -> bool:
    """False if the features only encode the terms, and in more columns than the terms' embeddings have."""
    return not sizes.features_encode_terms or sizes.region_channels <= 2 * word_channels


class TermMatcher(TextMatcher):
    """Embeds, matches and copies the names and attributes of regions and the labels of edges, as text.

    One `TermEmbedding` serves these, the question's words and the answers. A region's features are extended by the
    embeddings of its name and of its attributes, or replaced by them; see `reads_features`.

    Args:
        word_channels: The width of the model's word embeddings.
        channels, joint_channels: As for `CopyHead`.
        name_dropout: In training, the probability of zeroing a word that matches a name, and that of zeroing a
            matched region's name, with any features that only encode terms. The match remains, so a model cannot
            memorize the answer for a pair of names.
    """

    labels: Tensor
    kinds = len(MATCH_KINDS)

    def __init__(
        self, sizes: Sizes, word_channels: int, channels: int, joint_channels: int, name_dropout: float
    ) -> None:
        if not 0 <= name_dropout < 1:
            raise ValueError(f"name_dropout must be at least 0 and below 1, not {name_dropout}")
        if not sizes.named:
            raise ValueError("matcher='terms' needs region names, and the data has none")
        words, answers, labels = (
            torch.zeros(count, TERM_WIDTH, dtype=torch.long)
            for count in (sizes.words, sizes.answers, max(1, sizes.num_relations))
        )
        super().__init__(TermLexicon(reads_features(sizes, word_channels)), words, answers)
        self.register_buffer("labels", labels)
        self.name_dropout = name_dropout
        self.features_encode_terms = sizes.features_encode_terms
        self.embedding = TermEmbedding(word_channels)
        self.copy = CopyHead(channels, joint_channels, word_channels)

    def named_axes(self) -> Axes:
        return {**super().named_axes(), "labels": FROM_DATA}

    def load_vectors(self, pretrained: InitializationData) -> None:
        super().load_vectors(pretrained)
        self.answers.copy_(encode_texts(pretrained.vocabulary.answers))
        labels = pretrained.train.source.graph.labels[: len(self.labels)]
        self.labels[: len(labels)] = encode_texts(labels)

    def get_answer_heads(self) -> list[nn.Module]:
        return [self.copy]

    def transform_inputs(self, batch: Batch, embedded: Tensor, matches: Matches) -> tuple[Batch, Tensor]:
        assert batch.terms is not None
        names = _EMBEDDING_GAIN * self.embedding(batch.terms[:, 0])
        attributes = _EMBEDDING_GAIN * self.embedding(batch.terms[:, 1:])
        features = batch.x if self.lexicon.reads_features else batch.x[:, :0]
        embedded = embedded + self.embedding(self.get_word_vectors(batch))
        if self.training:
            is_name = matches.kinds[..., 0]
            embedded = embedded * self._sample_keep_mask(batch.words.from_dense(batch.regions.max(is_name)))
            keep_mask = self._sample_keep_mask(is_name.amax(1))
            names = names * keep_mask
            features = features * keep_mask if self.features_encode_terms else features
        return replace(batch, features=torch.cat([features, names, attributes], dim=1), rows=None), embedded

    def _sample_keep_mask(self, is_matched: Tensor) -> Tensor:
        """[rows] -> [rows, 1]"""
        return (1 - is_matched * (torch.rand_like(is_matched) < self.name_dropout)).unsqueeze(1)

    def forward(self, batch: Batch, edges: Edges, feature_scale: float) -> Matches:
        assert batch.terms is not None
        kinds = match_words(batch.terms, self.get_word_vectors(batch), self.labels, edges, batch.regions, batch.words)
        describes = kinds[..., :3].amax(2)
        return Matches(8 * describes - 6, kinds)  # about the range of a detector's logits

    def score_answers(self, logits: Tensor, batch: Batch, inputs: AnswerInputs) -> Tensor:
        assert batch.terms is not None
        return self.copy(
            logits,
            joint=inputs.joint,
            attention=inputs.attention,
            x=inputs.x,
            states=inputs.context,
            answer_embeddings=_EMBEDDING_GAIN * self.embedding(self.answers),
            terms=GraphTerms(batch.terms, self.get_word_vectors(batch), self.labels, self.answers),
            edges=inputs.edges,
            nodes=batch.regions,
            words=batch.words,
        )
