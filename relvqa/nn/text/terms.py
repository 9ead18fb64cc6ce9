"""Terms: short texts, such as a word, a name, an attribute, a predicate or an answer, as rows of hashes.

A hash needs no vocabulary, so a term that training never saw still equals itself.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

TERM_WIDTH = 5  # the hash of the whole term, then those of its last four stems
_INFLECTION = re.compile(r"(?<=\w{3})(?:ing|ied|ies|ed|es|e|y|(?<!s)s)$")
_DOUBLED_LETTER = re.compile(r"(?<=\w{2})(\w)\1$")
_IRREGULAR_PLURALS = {
    **{"men": "man", "women": "woman", "children": "child", "people": "person", "feet": "foot", "teeth": "tooth"},
    **{"mice": "mouse", "geese": "goose", "knives": "knife", "leaves": "leaf", "shelves": "shelf", "calves": "calf"},
}


def _stem_word(word: str) -> str:
    """Remove an English inflection, so that "riding", "rides" and "ride" are equal. Stored runs depend on this rule."""
    singular = _IRREGULAR_PLURALS.get(word, word)
    return _DOUBLED_LETTER.sub(r"\1", _INFLECTION.sub("", singular))


def _hash_text(text: str, seed: int) -> int:
    return xxh3_64_intdigest(text.encode(), seed) >> 1


def hash_terms(terms: Sequence[str]) -> Tensor:
    """[terms, TERM_WIDTH]: each term's hash, then those of its stems, last first. 0 is padding, and the empty term."""
    rows = []
    for term in terms:
        words = term.lower().split()
        whole = [_hash_text(" ".join(words), seed=0)] if words else []
        stems = [_hash_text(_stem_word(word), seed=1) for word in reversed(words)]
        rows.append((whole + stems + [0] * TERM_WIDTH)[:TERM_WIDTH])
    return torch.tensor(rows, dtype=torch.long).view(-1, TERM_WIDTH)


def contains_word(terms: Tensor, words: Tensor) -> Tensor:
    """Whether each term has a word with the same stem as each of `words`.

    Shapes: terms [..., TERM_WIDTH], words [..., T, TERM_WIDTH], whose leading axes broadcast -> [..., T]
    """
    stems = words[..., 1].where(words[..., 1] != 0, -1)
    matches = terms[..., 1:2] == stems
    for column in range(2, TERM_WIDTH):
        matches = matches | (terms[..., column : column + 1] == stems)
    return matches


def find_terms(terms: Tensor, table: Tensor) -> Tensor:
    """The row of `table` [A, TERM_WIDTH] that equals each of `terms` [..., TERM_WIDTH], or A if there is none."""
    keys, order = table[:, 0].sort(stable=True)
    hashes = terms[..., 0].contiguous()
    position = torch.searchsorted(keys, hashes).clamp(max=len(keys) - 1)
    return order[position].where((keys[position] == hashes) & (hashes != 0), len(keys))


class TermEmbedding(nn.Module):
    """e(term) = sum of E[h mod rows] over the term's n hashes h, divided by sqrt(n). An empty term gets zero.

    Terms that share a stem share parameters, whether they are words, names, attributes, predicates or answers.

    Args:
        channels: The width of e.
        rows: The number of rows of E.

    Shapes: terms [K, TERM_WIDTH], or [K, S, TERM_WIDTH] to embed each group of S terms as one -> [K, channels]
    """

    def __init__(self, channels: int, rows: int = 2**13) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(rows, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.5)

    def forward(self, terms: Tensor) -> Tensor:
        hashes = terms.flatten(1)
        present = hashes != 0
        rows = (1 + hashes % (len(self.table) - 1)) * present
        sums = nn.functional.embedding_bag(rows, self.table, mode="sum", padding_idx=0)
        return sums * present.sum(1, keepdim=True).clamp(min=1).rsqrt()
