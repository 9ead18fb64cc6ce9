"""Word embeddings and question encoders."""

import zlib
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.axes import FROM_DATA, Axes, Axis
from relvqa.nn.dropout import Dropout
from relvqa.nn.linear import Linear
from relvqa.nn.text.recurrent import Cell, Recurrent
from relvqa.utils.packing import Segments, Sequences

SecondEmbedding = Literal["none", "frozen", "tfidf"]
_PREFIX_LENGTHS = 3, 4, 5
_MAX_PREFIX_ROWS = 8192
_PREFIX_ROWS_PER_WORD = 16


class _WordTable(nn.Embedding):
    """An embedding in which word 0, the unknown word, is initialized to zero."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight[0] = 0

    def named_axes(self) -> Axes:
        return {"weight": Axis("words")}


class WordEmbedding(nn.Module):
    """A vector for each word; word 0, the unknown word, is initialized to zero.

    Under a text encoder, it is replaced by `ProjectedWords`, which needs `sequences`, so a model should pass them.

    Args:
        words: The size of the vocabulary.
        second: ReGAT concatenates a second table, which is "frozen", or for "tfidf" is trained from the mean vector
            of the words that each word occurs with.

    Shapes: tokens [W] -> [W, out_channels]
    """

    def __init__(self, words: int, channels: int, second: SecondEmbedding = "none") -> None:
        super().__init__()
        self.second = second
        self.tables = nn.ModuleList(_WordTable(words, channels) for _ in range(1 if second == "none" else 2))
        self.channels = channels
        self.out_channels = channels * len(self.tables)
        for table in self.tables:  # sampled a second time, which keeps each seed's weights reproducible
            reset(table)
        if second == "frozen":
            self.tables[1].requires_grad_(False)

    @torch.no_grad()
    def load_pretrained(self, vectors: Tensor, cooccurrence_means: Tensor | None = None) -> None:
        """Copy pretrained vectors in. A word whose vector is zero keeps its random one."""
        second = vectors if cooccurrence_means is None else cooccurrence_means
        for weight, source in zip(self.parameters(), (vectors, second), strict=False):
            weight.copy_(torch.where(source.any(1, keepdim=True), source, weight))

    def forward(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        return self.alone(tokens)

    def alone(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` that are not part of a sentence."""
        return torch.cat([table(tokens) for table in self.tables], dim=1)


class PrefixEmbedding(nn.Module):
    """The sum of hashed vectors for a word's first 3, 4 and 5 letters, so that "kites" and "kite" share parameters.

    Args:
        words: The size of the vocabulary, which `set_vocabulary` supplies.

    Shapes: tokens [W] -> [W, channels]
    """

    rows: Tensor

    def __init__(self, words: int, channels: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(min(_MAX_PREFIX_ROWS, _PREFIX_ROWS_PER_WORD * words), channels))
        self.register_buffer("rows", torch.zeros(words, len(_PREFIX_LENGTHS), dtype=torch.long))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.4)

    def named_axes(self) -> Axes:
        """A small table grows with the vocabulary. A parent's words come first, and keep the rows that they had."""
        return {"table": Axis("words", group=_PREFIX_ROWS_PER_WORD), "rows": Axis("words")}

    def set_vocabulary(self, words: Sequence[str]) -> None:
        hashes = [[zlib.crc32(f"{n}{word[:n]}".encode()) for n in _PREFIX_LENGTHS] for word in words]
        self.rows.copy_(torch.tensor(hashes) % len(self.table))

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows[tokens], self.table).sum(1)


class RareWordDropout(nn.Module):
    """In training, a word with count n is replaced by the unknown word with probability rarity / (rarity + n).

    A rare word would otherwise let its questions be memorized, and the unknown word would never be trained.

    Args:
        words: The size of the vocabulary.
        rarity: The count at which a word is dropped half of the time.
    """

    probability: Tensor

    def __init__(self, words: int, rarity: float) -> None:
        super().__init__()
        if rarity < 0:
            raise ValueError(f"rarity must be at least 0, not {rarity}")
        self.rarity = rarity
        self.register_buffer("probability", torch.zeros(words))

    def named_axes(self) -> Axes:
        return {"probability": FROM_DATA}

    def count_tokens(self, tokens: Tensor) -> None:
        """Set the dropout probabilities from the `tokens` of all the training questions."""
        counts = tokens.bincount(minlength=len(self.probability)).clamp(min=1)
        self.probability.copy_(self.rarity / (self.rarity + counts))

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training:
            return tokens
        keep_mask = torch.rand(len(tokens), device=tokens.device) >= self.probability[tokens]
        return tokens * keep_mask


class QuestionEncoder(nn.Module):
    """h_1..h_T = RNN(dropout(embedding(words)))

    Args:
        words: The size of the vocabulary.
        cell: "gru" or "lstm".
        dropout: The dropout probability of the embeddings.
        second: A second table of embeddings, as in `WordEmbedding`.

    Shapes: tokens [W] -> [W, channels]
    """

    def __init__(
        self,
        words: int,
        word_channels: int,
        channels: int,
        cell: Cell = "gru",
        dropout: float = 0.0,
        second: SecondEmbedding = "none",
    ) -> None:
        super().__init__()
        self.embedding = WordEmbedding(words, word_channels, second)
        self.dropout = Dropout(dropout)
        self.recurrent = Recurrent(self.embedding.out_channels, channels, cell)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        return self.recurrent(self.dropout(self.embedding(tokens, sequences)), sequences)


class WordConvolutions(nn.Module):
    """For n = 1, 2, ...: W_n [the n words around word t], with zeros beyond the sentence.

    Args:
        filters: The width of the output for each n.

    Shapes: x [W, in_channels] -> for each n, [W, filters[n - 1]]
    """

    def __init__(self, in_channels: int, filters: Sequence[int]) -> None:
        super().__init__()
        self.kernels = nn.ModuleList(Linear(n * in_channels, count) for n, count in enumerate(filters, 1))

    def forward(self, x: Tensor, words: Segments) -> list[Tensor]:
        # The window grows on alternate sides: t, t + 1, t - 1, ...
        offsets = [(n + 1) // 2 if n % 2 else -(n // 2) for n in range(len(self.kernels))]
        window = [words.shift_rows(x, offset) for offset in offsets]
        return [kernel(torch.cat(window[:n], dim=1)) for n, kernel in enumerate(self.kernels, 1)]
