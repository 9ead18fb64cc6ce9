"""Upgrading the content of a `vocabulary.json`."""

from typing import Any

# It drops symbols and combining marks, and needs spaces between words.
_ALPHANUMERIC = r"[\p{L}\p{N}_]"
FORMAT_1_PATTERN = rf"'s(?!{_ALPHANUMERIC})|{_ALPHANUMERIC}+(?:'(?!s(?!{_ALPHANUMERIC})){_ALPHANUMERIC}+)?"


def upgrade_vocabulary(vocabulary: dict[str, Any]) -> None:
    """Upgrade `vocabulary` in place. Format 1 did not store the pattern that splits words."""
    vocabulary.setdefault("word_pattern", FORMAT_1_PATTERN)
