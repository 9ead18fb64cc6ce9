"""A comparison's `sweep`: train options, each with a list of values. A key is a field of `Config`, or `FIELD.ENTRY`."""

import json
from collections.abc import Iterator
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

from relvqa.config import Config, format_flag
from relvqa.utils.errors import InputError
from relvqa.utils.options import convert_value

MAX_SWEEP_RUNS = 500  # rows x seeds
AXES = {"model": "models", "graph": "graphs", "conv": "convs", "debias": "losses", "control": "controls"}

_FIELDS = {field.name: field for field in fields(Config)}
_LIST_OPTIONS = AXES | {"seed": "seeds"}


def parse_sweep(sweep: dict[str, Any], base: Config) -> dict[str, list[Any]]:
    """Validate `sweep` against the options in `base`. Return it with normalized keys and converted values."""
    parsed: dict[str, list[Any]] = {}
    for key, values in _flatten_mapping(sweep):
        name, separator, entry = key.strip().partition(".")
        key = name.lower().replace("-", "_") + separator + entry
        _validate_key(key, base)
        if key in parsed:
            raise InputError(f"the sweep gives {key} twice")
        if not isinstance(values, list) or not values:
            raise InputError(f"the sweep's {key} must be a list of values in brackets, as in [1, 2]; got {values!r}")
        if key == "precision":
            values = list(map(str, values))  # YAML reads 32 as a number
        if not entry:  # an entry is converted by the model, loss or builder that receives it
            values = [convert_value(value, _FIELDS[key].type, f"the sweep's {key}") for value in values]
        if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
            raise InputError(f"the sweep's {key} lists {repeated[0]!r} twice")
        parsed[key] = values
    return parsed


def _flatten_mapping(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`{options: {heads: VALUES}}` means `{options.heads: VALUES}`."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _validate_key(key: str, base: Config) -> None:
    name, separator, entry = key.partition(".")
    if name in _LIST_OPTIONS or name in _LIST_OPTIONS.values():
        raise InputError(f"the sweep cannot set {key}; list its values in {format_flag(_LIST_OPTIONS.get(name, name))}")
    if name not in _FIELDS:
        suggestion = [*get_close_matches(name, _FIELDS, 1), f"options.{key}"][0]
        raise InputError(f"the sweep's {key!r} is not an option of `relvqa train`; did you mean {suggestion}?")
    if not _FIELDS[name].metadata["affects_result"]:
        raise InputError(f"the sweep cannot set {key}, which does not affect a run's result")
    value = getattr(base, name)
    if isinstance(value, dict) and (not entry or "." in entry):
        raise InputError(f"the sweep's {key} must name one entry of {name}, as in {name}.NAME")
    if separator and not isinstance(value, dict):
        raise InputError(f"the sweep's {key} is invalid, because {name} has no entries")
    if entry in value if entry else value != getattr(Config(), name):
        raise InputError(f"{key} is set both in the sweep and for every row; remove one of them")


def apply_sweep_values(config: Config, values: dict[str, Any]) -> Config:
    for key, value in values.items():
        name, _, entry = key.partition(".")
        config = replace(config, **{name: getattr(config, name) | {entry: value} if entry else value})
    return config


def format_sweep_values(values: dict[str, Any]) -> list[str]:
    """The parts of a row's name, such as `lr=0.001`."""
    texts = (value if isinstance(value, str) else json.dumps(value, default=str) for value in values.values())
    return [f"{key}={text}" for key, text in zip(values, texts, strict=True)]


def require_run_limit(run_count: int, sweep: dict[str, list[Any]]) -> None:
    if sweep and run_count > MAX_SWEEP_RUNS:
        sizes = " x ".join(f"{len(values)} of {key}" for key, values in sweep.items())
        raise InputError(
            f"the sweep ({sizes}) needs at least {run_count:,} runs, and the limit is {MAX_SWEEP_RUNS}; "
            "list fewer values, rows or --seeds"
        )
