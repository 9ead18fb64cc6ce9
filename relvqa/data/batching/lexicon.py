"""Encodings of words and of regions' terms, for a model that compares the two."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from relvqa.data.batching.batch import ExampleMetadata
from relvqa.data.questions.words import tokenize_text
from relvqa.data.regions.regions import Regions
from relvqa.nn.text.terms import hash_terms


def encode_texts(texts: Sequence[str]) -> Tensor:
    """`hash_terms` of `texts`, split into words as questions are."""
    return hash_terms([" ".join(tokenize_text(text.replace("_", " "))) for text in texts])


class Lexicon:
    """Computes and caches `Batch.unseen_words`.

    Args:
        embed: Returns the encodings [words, C] of a list of words.
    """

    reads_features = True  # if False, the trainer's `Batch.features` has no columns

    def __init__(self, embed: Callable[[Sequence[str]], Tensor]) -> None:
        self.embed = embed
        self._words: dict[str, Tensor] = {}

    def cache_words(self, words: Sequence[str]) -> None:
        """Embed `words` in one call, which is faster than a few in each batch."""
        if missing := sorted(set(words).difference(self._words)):
            self._words.update(zip(missing, self.embed(missing), strict=True))

    def embed_unseen_words(self, tokens: np.ndarray, lengths: np.ndarray, sentences: Sequence[list[str]]) -> Tensor:
        """Return `Batch.unseen_words` for the packed `tokens`. `sentences` holds the words of each question."""
        words = []
        for sentence, length in zip(sentences, lengths.tolist(), strict=True):
            words += (sentence + [""] * length)[:length]  # a long question is truncated, and an empty one has one token
        indices = np.flatnonzero(tokens == 0)
        unseen = [words[index] for index in indices]
        self.cache_words(unseen)
        vectors = torch.stack([self._words[word] for word in unseen])
        return vectors.new_zeros(len(tokens), vectors.shape[1]).index_copy(0, torch.from_numpy(indices), vectors)


class TermLexicon(Lexicon):
    """Also computes `Batch.terms`."""

    def __init__(self, reads_features: bool = True) -> None:
        super().__init__(encode_texts)
        self.reads_features = reads_features
        self._table: tuple[list[str], Tensor] = [], torch.zeros(0)  # the last `Regions.term_table`, and its hashes

    def read_terms(self, regions: Regions, images: np.ndarray) -> Tensor:
        """The terms of stored `images`."""
        if self._table[0] is not regions.term_table:
            self._table = regions.term_table, encode_texts(regions.term_table)
        indices = regions.read_terms(images)
        indices = np.pad(indices, ((0, 0), (0, max(0, 2 - indices.shape[1]))))  # a name and an attribute, at least
        return torch.from_numpy(self._table[1].numpy().take(indices, axis=0))

    def encode_terms(self, examples: Sequence[ExampleMetadata]) -> Tensor:
        """The terms of PyG items."""
        rows = [terms for item in examples for terms in item.terms or [[name] for name in item.names or [""]]]
        slots = list(zip_longest(*rows, fillvalue=""))
        slots += [("",) * len(rows)] * (2 - len(slots))
        return torch.stack([encode_texts(slot) for slot in slots], dim=1)
