"""Merging the caveats of several runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


def merge_caveats(by_name: Mapping[str, Iterable[str]]) -> list[str]:
    """Return each distinct caveat, prefixed with the names that it applies to unless it applies to all."""
    owners = defaultdict(list)
    for name, caveats in by_name.items():
        for caveat in caveats:
            owners[caveat].append(name)
    return [_format_prefix(names, by_name) + text for text, names in owners.items()]


def _format_prefix(names: list[str], all_names: Iterable[str]) -> str:
    other_names = [name for name in all_names if name not in names]
    if not other_names:
        return ""
    is_exclusion_shorter = len(other_names) + 2 < len(names)
    return f"All except {', '.join(other_names)}: " if is_exclusion_shorter else f"{', '.join(names)}: "
