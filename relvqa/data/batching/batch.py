"""The input of a model and of a loss. A batch has B questions, and a total of N regions, W words and E edges."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from relvqa.config import Control
from relvqa.data.questions.answers import compute_vote_score
from relvqa.utils.packing import Segments, Sequences

# The fields of a `Batch` that have a row for each node, and for each edge.
PER_NODE = "features", "box", "terms"
PER_EDGE = "edge_type", "edge_attr", "edge_weight"


@dataclass
class Choices:
    """All K choices of a batch of multiple-choice questions."""

    segments: Segments  # the question of each choice
    answer: Tensor  # [K] the index in the answer vocabulary, or the vocabulary size if unknown
    tokens: Tensor  # packed word indices
    sequences: Sequences
    box: Tensor | None  # [K, 4] if the choices are boxes
    text: list[str] | None = None  # the original text of each choice


class ExampleMetadata(NamedTuple):
    """The inputs of a learned builder that are not among the batch's tensors."""

    image_id: str
    names: list[str] | None
    text: str
    grid: Tensor | None
    terms: list[list[str]] | None = None


@dataclass
class Batch:
    features: Tensor  # [N, C]; or each distinct image's rows once, when `rows` is set
    rows: Tensor | None  # [N] each node's row of `features`
    box: Tensor | None  # [N, 4] xyxy, pixels
    image_size: Tensor  # [B, 2] width, height
    regions: Segments
    tokens: Tensor  # [W]
    sequences: Sequences
    edge_index: Tensor  # [2, E] subject, object
    edge_type: Tensor  # [E]; -1 marks a pair without an edge
    grid: Tensor | None  # [total cells, C'], for a model that reads a grid beside the regions
    cells: Segments | None
    image: Tensor | None = None  # [B] a hash of each image's id
    choices: Choices | None = None
    metadata: list[ExampleMetadata] | None = None  # for a learned builder
    edge_attr: Tensor | None = None  # [E, edge channels]
    edge_weight: Tensor | None = None  # [E], non-negative
    example_mask: Tensor | None = None  # [B] 1, or 0 for a padding example
    text: list[str] | None = None  # the original text of each question, without padding examples
    # For a model with a `Lexicon`.
    unseen_words: Tensor | None = None  # [W, C] the vectors of the words whose token is 0; None if there are none
    terms: Tensor | None = None  # [N, S, TERM_WIDTH] each region's name and attributes, as `hash_terms` encodes them
    pending_control: Control = "none"  # applied after a learned builder has run on the true boxes

    @property
    def words(self) -> Segments:
        return self.sequences.segments

    @property
    def is_padded(self) -> bool:
        """Whether the batch has the shapes of a `BatchLayout`."""
        return self.regions.pair_capacity > 0

    @property
    def x(self) -> Tensor:
        """[N, C]"""
        return self.per_node(self.features)

    def per_node(self, values: Tensor) -> Tensor:
        """Expand `values`, which has a row for each row of `features`, to [N, ...]."""
        return values if self.rows is None else values.index_select(0, self.rows)


@dataclass
class Labels:
    """The supervision that a loss receives. Models never see it."""

    votes: Tensor  # [B, K] each annotator's answer index; the vocabulary size if unknown or absent
    voters: Tensor  # [B]
    question_type: Tensor  # [B]
    weight: Tensor  # [B] 1, or 0 for a padding example
    image: Tensor | None = None  # [B] as in the batch
    choice_votes: Tensor | None = None  # [B, max choices] the vote count of each choice
    vote_scores: Tensor | None = None  # [B, K] the accuracy of each answer in `votes`

    def compute_soft_targets(self, answer_count: int) -> Tensor:
        """Return the VQA accuracy [B, answer_count] of each answer in the vocabulary."""
        assert self.vote_scores is not None
        targets = self.vote_scores.new_zeros(self.votes.shape[0], answer_count + 1)
        return targets.scatter_(1, self.votes, self.vote_scores)[:, :-1]

    def compute_choice_targets(self) -> Tensor:
        """Return the VQA accuracy [B, max choices] of each choice."""
        return compute_vote_score(self.choice_votes, self.voters[:, None])
