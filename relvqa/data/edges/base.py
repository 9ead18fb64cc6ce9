"""The interface to a source of edges, and the union of several sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from relvqa.config import Control
from relvqa.data.batching.batch import Batch
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.graphs import ImplicitGraph
from relvqa.graphs.base import NO_EDGE
from relvqa.utils.files import hash_values

MAX_LABELS = 1024


@dataclass
class EdgeArrays:
    """A list of edges in host memory."""

    triples: np.ndarray  # [E, 3] subject, object, type
    attr: np.ndarray | None = None  # [E, channels]
    weight: np.ndarray | None = None  # [E]

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros((0, 3), np.int64))

    def select_rows(self, rows: np.ndarray) -> "EdgeArrays":
        attr = None if self.attr is None else self.attr.take(rows, axis=0)
        weight = None if self.weight is None else self.weight[rows]
        return EdgeArrays(self.triples.take(rows, axis=0), attr, weight)


class EdgeSource:
    """A source of stored edges (`gather_edges`) or of edges computed for each batch (`label_pairs`).

    An *entry* is an image index or, if the source is `per_question`, a question index.
    """

    labels: Sequence[str] = ()  # the name of each edge type; type 0 is the self-loop
    edge_channels = 0  # the width of `edge_attr`
    weighted = False  # whether the edges have `edge_weight`
    computed = False  # whether it implements `label_pairs` instead of `gather_edges`
    per_question = False
    learned = False  # whether the model builds the edges itself
    node_channels = 0  # the width of the nodes that a learned builder returns
    nodes: Regions | None = None  # indexed by entry, if the builder replaces the stored regions

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> "EdgeSource":
        """Return the source for `questions`. Raise `InputError` if one of them has no graph."""
        return self

    def gather_edges(self, entries: np.ndarray, node_offsets: np.ndarray) -> EdgeArrays:
        """Return the edges of `entries`, with each graph's node indices shifted by its element of `node_offsets`."""
        return EdgeArrays.create_empty()

    def label_pairs(self, batch: Batch, pairs: Tensor) -> Tensor:
        """Return the edge type [P] of `pairs` [2, P], or -1 for no edge, on the device of `batch`."""
        raise NotImplementedError

    def to_table(self) -> "EdgeSource":
        """Return the same edges as an `EdgeTable`, which the edge controls require."""
        raise NotImplementedError

    def compute_digest(self, entries: np.ndarray) -> str:
        """Return a digest of the edges of `entries`, or "" if other inputs that a run records determine them."""
        return ""


@dataclass
class CompositeEdgeSource:
    """The edges that a model receives. The sources share type 0, and their other types are numbered consecutively.

    Args:
        padded: Keep the pairs without an edge, with type -1, so that the edge count does not depend on the boxes.
        box_control: `no-boxes`, `no-relations` or `none`. It is applied to each batch after its edges are built.
    """

    sources: list[EdgeSource] = field(default_factory=list)
    padded: bool = True
    box_control: Control = "none"

    def exposes_position(self, model_reads_boxes: bool) -> bool:
        """Whether mirroring the boxes changes the model's input."""
        if self.box_control == "none":
            return model_reads_boxes or self.computed or self.learned
        has_labeled_edges = len(self.labels) > len(ImplicitGraph.labels)
        return self.box_control == "no-boxes" and ((self.computed and has_labeled_edges) or self.learned)

    @property
    def labels(self) -> list[str]:
        others = [label for source in self.sources for label in source.labels[1:]]
        return [self.sources[0].labels[0], *others] if self.sources else []

    @property
    def edge_channels(self) -> int:
        return max((source.edge_channels for source in self.sources), default=0)

    @property
    def weighted(self) -> bool:
        return any(source.weighted for source in self.sources)

    @property
    def computed(self) -> bool:
        """Whether any edges are computed from the batch's boxes."""
        return any(source.computed for source in self.sources)

    @property
    def stored(self) -> bool:
        return any(not source.computed for source in self.sources)

    @property
    def learned(self) -> bool:
        return any(source.learned for source in self.sources)

    @property
    def per_question(self) -> bool:
        return any(source.per_question for source in self.sources)

    @property
    def nodes(self) -> Regions | None:
        return next((source.nodes for source in self.sources if source.nodes is not None), None)

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> "CompositeEdgeSource":
        return replace(self, sources=[source.for_questions(questions, vocabulary) for source in self.sources])

    def compute_digest(self, entries: np.ndarray) -> str:
        return hash_values([source.compute_digest(entries) for source in self.sources])

    def _iterate_type_offsets(self) -> Iterator[tuple[EdgeSource, int]]:
        """Yield each source with the offset of its edge types. Only the first source contributes self-loops."""
        type_offset = 0
        for source in self.sources:
            yield source, type_offset
            type_offset += len(source.labels) - 1

    def gather_edges(self, entries: np.ndarray, node_offsets: np.ndarray) -> EdgeArrays:
        """Return the stored edges of a batch. The arguments are those of `EdgeSource.gather_edges`."""
        parts = []
        for source, type_offset in self._iterate_type_offsets():
            if not source.computed:
                edges = source.gather_edges(entries, node_offsets)
                if type_offset:
                    edges = edges.select_rows(np.flatnonzero(edges.triples[:, 2]))
                    edges.triples[:, 2] += type_offset
                parts.append(edges)
        if len(parts) == 1:  # keeps `attr` and `weight`, which only a builder has, and a builder is always alone
            return parts[0]
        return EdgeArrays(np.concatenate([edges.triples for edges in [EdgeArrays.create_empty(), *parts]]))

    def add_computed_edges(self, batch: Batch, pair_count: int) -> None:
        """Prepend the computed edges to those of `batch`. This synchronizes with the device only if not `padded`."""
        if not self.computed:
            return
        pairs = batch.regions.list_pairs(pair_count)
        indices = []
        types = []
        for source, type_offset in self._iterate_type_offsets():
            if source.computed:
                edge_type = source.label_pairs(batch, pairs)
                if batch.is_padded:
                    is_padding = torch.arange(pair_count, device=pairs.device) >= batch.regions.counts.square().sum()
                    edge_type = edge_type.masked_fill(is_padding, NO_EDGE)
                indices.append(pairs)
                types.append(torch.where(edge_type > 0, edge_type + type_offset, NO_EDGE) if type_offset else edge_type)
        if self.stored:
            indices.append(batch.edge_index)
            types.append(batch.edge_type)
        batch.edge_index = indices[0] if len(indices) == 1 else torch.cat(indices, dim=1)
        batch.edge_type = types[0] if len(types) == 1 else torch.cat(types)
        if not self.padded:
            edge_mask = batch.edge_type != NO_EDGE
            batch.edge_index = batch.edge_index[:, edge_mask]
            batch.edge_type = batch.edge_type[edge_mask]
