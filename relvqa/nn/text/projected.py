"""The replacements of the word embedding and the recurrent layer in a model with a pretrained text encoder."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from relvqa.nn.axes import FROM_DATA, Axes
from relvqa.nn.linear import ConditionedLinear, Linear
from relvqa.utils.errors import InputError
from relvqa.utils.packing import Sequences, promote_to_float32


@dataclass
class EncodedSequences(Sequences):
    """Sequences with the hidden states of a pretrained text encoder."""

    states: Tensor  # [W, the encoder's width], one for each word

    @classmethod
    def from_sequences(cls, sequences: Sequences, states: Tensor) -> Self:
        return cls(sequences.segments, sequences.time_major_index, sequences.steps, states)


class ProjectedWords(nn.Module):
    """x_t = W e_t + b, for the state e_t that the encoder gives word t. It replaces a `WordEmbedding`.

    Args:
        in_channels: The width of the encoder's states.
        lone_words: The size of the vocabulary if the model calls `alone`, or else 0.

    Shapes: tokens [W] -> [W, out_channels]
    """

    lone_states: Tensor

    def __init__(self, in_channels: int, out_channels: int, lone_words: int = 0) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.project = Linear(in_channels, out_channels, init_scale=3**0.5)  # the scale of a new nn.Embedding
        self.register_buffer("lone_states", torch.zeros(lone_words, in_channels))

    def named_axes(self) -> Axes:
        return {"lone_states": FROM_DATA}

    def forward(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        if not isinstance(sequences, EncodedSequences):
            raise InputError(
                "under a text encoder, a WordEmbedding needs whole sentences: call it as "
                "embedding(batch.tokens, batch.sequences), on the batch that the model's forward receives"
            )
        return promote_to_float32(self.project(sequences.states.to(self.project.weight.dtype)))

    def alone(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` without context, from the states that the encoder gave each word before training."""
        if not len(self.lone_states):
            raise InputError("a model that calls WordEmbedding.alone must set `embeds_lone_words = True`")
        return promote_to_float32(self.project(self.lone_states[tokens]))


class SentenceContext(nn.Module):
    """h_t = tanh(W x_t + U mean_s x_s + b). It replaces a `Recurrent`.

    The inputs are already contextual. The mean is added because models use the last h as the sentence vector.

    Shapes: x [W, in_channels] -> [W, channels]
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.mix = ConditionedLinear(in_channels, in_channels, channels)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        words = sequences.segments
        return promote_to_float32(self.mix(x, words.mean(x), words)).tanh()
