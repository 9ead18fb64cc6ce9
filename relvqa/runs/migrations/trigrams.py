"""The matcher of stored multigraph runs on named regions, which compares character trigrams."""

import zlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from relvqa.data.batching.batch import Batch, ExampleMetadata
from relvqa.data.batching.lexicon import TermLexicon
from relvqa.data.initialization import InitializationData
from relvqa.data.questions.words import tokenize_text
from relvqa.data.regions.regions import Regions
from relvqa.models.matchers import Matches
from relvqa.models.matchers.pointer import Pointer, PointerMatcher
from relvqa.models.sizes import Sizes
from relvqa.nn import Edges
from relvqa.nn.linear import linear

_CHANNELS = 512


@cache
def _hash_trigrams(text: str) -> list[int]:
    """The column of each character trigram in the words of `text`, with "<" and ">" as word boundaries."""
    words = [f"<{word}>" for word in tokenize_text(text.replace("_", " "))]
    trigrams = [word[start : start + 3] for word in words for start in range(len(word) - 2)]
    return [zlib.crc32(trigram.encode()) % _CHANNELS for trigram in trigrams]


def _encode_names(names: Sequence[str]) -> Tensor:
    vectors = np.zeros((len(names), _CHANNELS), np.float32)
    for vector, name in zip(vectors, names, strict=True):
        vector[_hash_trigrams(name)] = 1
    return torch.from_numpy(vectors)


def _encode_words(texts: Sequence[str]) -> Tensor:
    vectors = _encode_names(texts)
    return vectors / vectors.sum(1, keepdim=True).clamp(min=1)


class _TrigramLexicon(TermLexicon):
    """`Batch.terms` is [N, trigrams]."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = _encode_words

    def read_terms(self, regions: Regions, images: np.ndarray) -> Tensor:
        return _encode_names([name for image in images.tolist() for name in regions.get_names(image) or [""]])

    def encode_terms(self, examples: Sequence[ExampleMetadata]) -> Tensor:
        return _encode_names([name for example in examples for name in example.names or [""]])


class TrigramMatcher(PointerMatcher):
    """Matches a text by the fraction of its character trigrams that occur in the region's name."""

    def __init__(self, sizes: Sizes, channels: int) -> None:
        super().__init__(_TrigramLexicon(), torch.zeros(sizes.words, _CHANNELS), torch.zeros(sizes.answers, _CHANNELS))
        self.pointer = Pointer(channels, sizes.answers)

    def load_vectors(self, pretrained: InitializationData) -> None:
        super().load_vectors(pretrained)
        self.answers.copy_(_encode_words(pretrained.vocabulary.answers))

    def forward(self, batch: Batch, edges: Edges, feature_scale: float) -> Matches:
        assert batch.terms is not None
        with torch.autocast(batch.features.device.type, enabled=False):
            words = 8 * self.dot_with_words(batch.terms, batch) - 6
            return Matches(words, words.sigmoid().unsqueeze(2), 8 * linear(batch.terms, self.answers) - 6)
