"""The values of the option `matcher`: how a model compares words and answers with regions, without training."""

from collections.abc import Mapping
from typing import Any, Literal

from relvqa.models.matchers.base import AnswerInputs, Matches, TextMatcher
from relvqa.models.matchers.embedding import EmbeddingMatcher
from relvqa.models.matchers.terms import TermMatcher, reads_features
from relvqa.models.sizes import Sizes
from relvqa.utils.errors import InputError

__all__ = [
    "AnswerInputs",
    "EmbeddingMatcher",
    "MatcherName",
    "Matches",
    "TermMatcher",
    "TextMatcher",
    "count_region_channels",
    "reject_unused_matcher_options",
    "select_matcher",
]

MatcherName = Literal["embedding", "terms", "none"]
_OPTION_READERS = {"name_dropout": "terms", "feature_dropout": "embedding"}


def select_matcher(sizes: Sizes, text_side: bool = True, names: bool = True) -> MatcherName:
    """The first matcher that the data supports. `text_side` and `names` rule out one each."""
    if text_side and sizes.text_side is not None:
        return "embedding"
    return "terms" if names and sizes.named else "none"


def reject_unused_matcher_options(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse those of a model's resolved `options` that differ from `defaults` and that only another matcher reads."""
    matcher = options.get("matcher")
    for name, reader in _OPTION_READERS.items():
        if matcher not in (None, reader) and name in defaults and options.get(name, defaults[name]) != defaults[name]:
            raise InputError(f"the option {name} does nothing when matcher is {matcher}; it needs matcher {reader}")


def count_region_channels(matcher: MatcherName, sizes: Sizes, word_channels: int) -> int:
    """The width of the features that the `transform_inputs` of `matcher` returns."""
    if matcher != "terms":
        return sizes.region_channels
    return sizes.region_channels * reads_features(sizes, word_channels) + 2 * word_channels
