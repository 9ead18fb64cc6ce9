"""An image, or a question about one, as a PyG `Data`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_geometric.data import Data
from torch_geometric.data.storage import GlobalStorage

from relvqa.config import Control
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.plugins import get_short_name
from relvqa.utils.files import hash_values

_NODE_KEYS = {"x", "box", "pos", "names", "terms"}
_GRAPH_KEYS = {"image_size", "grid", "cells", "image_id", "question_id", "text", "tokens", "y"}
_GRAPH_KEYS |= {"choices", "choice_tokens", "choice_lengths", "choice_answer", "choice_box"}
_GRAPH_KEYS |= {"encoding", "encoded_text"}


@dataclass(frozen=True)
class Encoding:
    """Digests of an item's vocabulary and edge labels, by which a model detects an item encoded for another."""

    vocabulary: str
    graph: str
    pending_control: Control = "none"  # as in `Batch`: the item keeps its boxes for a learned builder

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, graph: str, labels: Sequence[str]) -> "Encoding":
        words = hash_values(vocabulary.words, vocabulary.answers, vocabulary.max_words, vocabulary.word_pattern)
        if graph in ("none", "implicit"):
            return cls(words, graph)
        return cls(words, f"{get_short_name(graph)} ({hash_values(list(labels))[:6]})")


@dataclass(frozen=True)
class EncodedText:
    """An item's texts and tokens as the dataset created them, for detecting an edited text with stale tokens."""

    text: str
    tokens: list[int]
    choices: list[str] | None
    choice_tokens: list[int] | None

    @classmethod
    def from_item(cls, item: Data) -> "EncodedText":
        if "choices" not in item:
            return cls(item.text, item.tokens.tolist(), None, None)
        return cls(item.text, item.tokens.tolist(), list(item.choices), item.choice_tokens.tolist())


class _QuestionStorage(GlobalStorage):
    def is_node_attr(self, key: str) -> bool:
        return key not in _GRAPH_KEYS and not key.startswith("edge_") and super().is_node_attr(key)

    def is_edge_attr(self, key: str) -> bool:
        return key not in _GRAPH_KEYS and key not in _NODE_KEYS and super().is_edge_attr(key)


class QuestionGraph(Data):
    """A `Data` that declares its graph-level attributes.

    PyG infers an attribute's level from its size, so it would index or coalesce `tokens` along with the nodes or
    edges whenever their counts are equal.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Transforms such as `ToUndirected` query the storage directly, and `Data` has no parameter for its class.
        self.__dict__["_store"] = _QuestionStorage(self.to_dict(), _parent=self)


def build_image_graph(regions: Regions, image: int) -> QuestionGraph:
    """One image without edges, as a builder receives it."""
    attributes = regions.graph(image).to_dict()
    return QuestionGraph(**attributes, image_id=regions.ids[image], **regions.get_text_attributes(image))


def derive_terms(original: Data, names: Sequence[str] | None) -> list[list[str]] | None:
    """The terms of the nodes in `original` that have `names`. Any other name is its node's only term."""
    if names is None or "terms" not in original:
        return None
    if list(names) == original.names:
        return original.terms
    terms_by_name = dict(zip(original.names, original.terms, strict=True))
    return [terms_by_name.get(name, [str(name)]) for name in names]


def update_terms(built: Data, original: Data) -> None:
    """Validate `built.terms` if a transform of `original` set them. Otherwise derive them from `built.names`."""
    terms = built.get("terms")
    if terms is None or terms == original.get("terms"):
        built.terms = derive_terms(original, built.get("names"))
    elif len(terms) != len(built.x) or not all(_is_term_row(row) for row in terms):
        raise ValueError(f"`terms` must have a non-empty list of strings for each node ({len(built.x)})")
    elif len(built.get("names", ())) != len(terms):
        built.names = [row[0] for row in terms]


def _is_term_row(row: object) -> bool:
    return isinstance(row, list | tuple) and bool(row) and all(isinstance(term, str) for term in row)
