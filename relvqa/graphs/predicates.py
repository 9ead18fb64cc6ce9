"""The selection of the predicates that become edge labels, and their aliases."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from relvqa.utils.errors import InputError
from relvqa.utils.files import read_text

# The predicates that ReGAT's first author lists, with common Visual Genome spellings of each.
PRESETS = {
    "regat": """
        wearing, wears, wear, wearing a, wearing an
        sitting on, sits on, sit on, seated on, sitting on top of
        standing on, stands on, stand on
        riding, rides, ride, riding on, riding a
        eating, eats, eat
        hanging from, hangs from, hang from
        carrying, carries, carry
        attached to, attach to
        walking on, walks on, walk on
        playing, plays, play
        covering, covers, cover
        lying on, laying on, lies on, lays on
        watching, watches, watch
        looking at, looks at, look at, look
    """
}


def normalize_predicate(predicate: str) -> str:
    return " ".join(predicate.lower().split())


def is_lateral(predicate: str) -> bool:
    """Whether `predicate` says left or right, as "to the left of" does and "right next to" does not."""
    return re.search(r"\b(left|right)( side)?( of)?$", predicate) is not None


def read_aliases(text: str, location: object, strict: bool = True) -> dict[str, str]:
    """Return alias -> predicate from `text`, whose lines each list a predicate and then its aliases."""
    aliases: dict[str, str] = {}
    for line_number, line in enumerate(text.splitlines(), 1):
        cells = line.partition("#")[0].replace(";", ",").replace("\t", ",").split(",")
        group = [name for cell in cells if (name := normalize_predicate(cell.strip().strip('"')))]
        for name in group:
            if aliases.setdefault(name, group[0]) != group[0] and strict:
                raise InputError(f"{location}, line {line_number}: {name!r} already stands for {aliases[name]!r}")
    return aliases


def load_predicates(source: str) -> dict[str, str]:
    aliases = read_aliases(PRESETS.get(source) or read_text(Path(source)), source)
    if not aliases:
        raise InputError(f"{source}: lists no predicates")
    return aliases


def select_frequent_predicates(predicates: Iterable[str], max_count: int, synonyms: dict[str, str]) -> dict[str, str]:
    """Return alias -> predicate for the `max_count` most frequent `predicates`, in descending order of frequency."""
    counts = Counter(synonyms.get(name, name) for name in predicates if name)
    selected = {name: name for name in sorted(counts, key=lambda name: (-counts[name], name))[:max_count]}
    return selected | {alias: name for alias, name in synonyms.items() if name in selected and alias not in selected}
