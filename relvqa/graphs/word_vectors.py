"""Fixed word vectors, and the lookup of an object's name among them."""

import re
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor, nn

UNKNOWN_INDEX = 0  # its vector is zero
_QUALIFIER = re.compile(r"[(,/;].*| (of|on|in|with|for|at) .*")
_PLURAL_ENDINGS = ("s", ""), ("es", ""), ("ies", "y"), ("ves", "f")
_NUMBERED_CLASS = re.compile(r"(class|label)[ _]?\d+", re.IGNORECASE)
_MIN_STEM_LENGTH = 4
_ABBREVIATIONS = {"tv": "television", "tvs": "television", "pc": "computer"}  # two-letter words have no vector


def normalize_name(name: str) -> str:
    """Return the words of `name` in lower case, without digits or punctuation: "Traffic_light2" is "traffic light"."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _list_fallbacks(name: str) -> Iterator[str]:
    """Yield `name`, then ever more general substitutes. The last part of an English compound is its head."""
    if _NUMBERED_CLASS.fullmatch(name):
        return
    yield normalize_name(name)
    words = normalize_name(_QUALIFIER.sub("", name)).split()
    phrases = [separator.join(words[start:]) for start in range(len(words)) for separator in (" ", "")]
    for phrase in [*phrases, *reversed(words)]:
        yield from (phrase, _ABBREVIATIONS.get(phrase, phrase))
        for plural, singular in _PLURAL_ENDINGS:
            if phrase.endswith(plural):
                yield phrase.removesuffix(plural) + singular
    for word in words[-1:]:
        for length in range(len(word) - 1, _MIN_STEM_LENGTH - 1, -1):
            yield from (word[-length:], word[:length])


class WordVectors(nn.Module):
    """A vector for each of `words`, stored as int8. Row 0 is for unknown names, so word i has row i + 1."""

    table: Tensor

    def __init__(self, words: Sequence[str], channels: int) -> None:
        super().__init__()
        self.words = list(words)
        self.register_buffer("table", torch.zeros(len(words) + 1, channels, dtype=torch.int8))
        self._word_indices = {word: index for index, word in enumerate(words, 1)}
        self._name_indices: dict[str, int] = {}

    @classmethod
    def from_float(cls, words: Sequence[str], vectors: Tensor) -> Self:
        """Quantize `vectors` [words, channels]. Only their directions are kept."""
        word_vectors = cls(words, vectors.shape[1])
        word_vectors.table[1:] = (vectors / vectors.abs().amax(1, keepdim=True) * 127).round()
        return word_vectors

    def find_index(self, name: str) -> int:
        if name not in self._name_indices:
            indices = filter(None, map(self._word_indices.get, _list_fallbacks(name)))
            self._name_indices[name] = next(indices, UNKNOWN_INDEX)
        return self._name_indices[name]

    def forward(self, names: Sequence[str]) -> Tensor:
        """Return [names, channels] with a root mean square of 1 in each row, or 0 for an unknown name."""
        indices = torch.tensor(list(map(self.find_index, names)), dtype=torch.long, device=self.table.device)
        return nn.functional.normalize(self.table[indices].float(), dim=1) * self.table.shape[1] ** 0.5
