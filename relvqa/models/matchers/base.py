"""The interface between a model and its matcher."""

from typing import NamedTuple

from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.batching.lexicon import Lexicon
from relvqa.data.initialization import InitializationData
from relvqa.nn import Edges
from relvqa.nn.axes import FROM_DATA, Axes


class Matches(NamedTuple):
    """How well texts match regions. Column t is word t of the region's question."""

    words: Tensor  # [N, T] logits that a word describes a region
    kinds: Tensor  # [N, T, kinds] from 0 to 1, for `MatchReader`
    answers: Tensor | None = None  # [N, answers] logits that an answer describes a region


class AnswerInputs(NamedTuple):
    """What a model has computed, from which a matcher scores the answers."""

    matches: Matches
    edges: Edges
    x: Tensor  # [N, channels] the regions' final states
    attention: Tensor  # [N, 1] on the region that the question asks about
    context: Tensor  # [W, channels] the words' states
    question: Tensor  # [B, channels]
    joint: Tensor  # [B, joint_channels]


class TextMatcher(nn.Module):
    """Holds a fixed encoding of each word and answer. A model calls `forward`, `transform_inputs`, `score_answers`.

    Args:
        lexicon: Encodes words. The batch carries the encodings of out-of-vocabulary words.
        words, answers: Zeros with a row for each, which `load_vectors` fills.
    """

    words: Tensor
    answers: Tensor
    kinds = 1

    def __init__(self, lexicon: Lexicon, words: Tensor, answers: Tensor) -> None:
        super().__init__()
        self.lexicon = lexicon
        self.register_buffer("words", words)
        self.register_buffer("answers", answers)

    def named_axes(self) -> Axes:
        return {"words": FROM_DATA, "answers": FROM_DATA}

    def load_vectors(self, pretrained: InitializationData) -> None:
        self.words[1:] = self.lexicon.embed(pretrained.vocabulary.words[1:])  # the unknown word's row stays zero

    def get_answer_heads(self) -> list[nn.Module]:
        raise NotImplementedError

    def rate_factors(self) -> dict[str, float]:
        return {}

    def get_word_vectors(self, batch: Batch) -> Tensor:
        """[W, width]"""
        vectors = self.words[batch.tokens]
        return vectors if batch.unseen_words is None else vectors + batch.unseen_words

    def transform_inputs(self, batch: Batch, embedded: Tensor, matches: Matches) -> tuple[Batch, Tensor]:
        """`batch` with the region features for the model's learned layers, and the word embeddings for them."""
        return batch, embedded

    def forward(self, batch: Batch, edges: Edges, feature_scale: float) -> Matches:
        raise NotImplementedError

    def regularize_readout(self, readout: Tensor) -> Tensor:
        return readout

    def score_answers(self, logits: Tensor, batch: Batch, inputs: AnswerInputs) -> Tensor:
        """The classifier's `logits` [B, answers], with the answers that are copied from the image."""
        raise NotImplementedError
