"""Converting the arguments of `relvqa.compare` to a `CompareConfig` and a `Config`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.config import SINGLE_RUN_OPTIONS, CompareConfig, Config
from relvqa.plugins.instances import register_instance
from relvqa.utils.config_file import merge_config_file
from relvqa.utils.errors import InputError
from relvqa.utils.options import convert_value

_GRID_NAMES = [field.name for field in fields(CompareConfig)]


def parse_arguments(config: str | Path | None, settings: dict[str, Any]) -> tuple[CompareConfig, Config]:
    """`settings` override the options in the YAML file `config`."""
    if not isinstance(config, str | Path | None):
        raise InputError(f"config must be the path of a YAML file, not a {type(config).__name__}; use keywords instead")
    configs = Config(), CompareConfig()
    defaults = {field.name: getattr(default, field.name) for default in configs for field in fields(default)}
    if unknown := settings.keys() - defaults:
        raise InputError(f"compare has no option {min(unknown)!r}; see `relvqa compare --help`")
    file_defaults = {name: value for name, value in defaults.items() if name not in SINGLE_RUN_OPTIONS}
    options = merge_config_file(_convert_to_builtins(settings) | {"config": config}, file_defaults)
    for name, value in options.items():
        if isinstance(defaults[name], list) and not isinstance(value, list):
            options[name] = defaults[name] if value is None else [value]

    grid_options = {name: options.pop(name) for name in _GRID_NAMES if name in options}
    grid_options["graphs"] = list(map(_get_graph_spec, grid_options.get("graphs", [])))
    grid = convert_value(grid_options, CompareConfig, "the options of compare")
    for variant in grid.variants.values():
        if isinstance(variant, dict) and "graph" in variant:
            variant["graph"] = _get_graph_spec(variant["graph"])
    return grid, Config(**options)


def _convert_to_builtins(value: Any) -> Any:
    """A copy of `value` in which paths are strings, NumPy scalars are numbers, and sequences are lists."""
    if isinstance(value, dict):
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_convert_to_builtins, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _get_graph_spec(graph: object) -> Any:
    """A builder instance is pickled into the cache, so that each run loads its own copy, in any process."""
    with register_instance(graph) as spec:
        return spec
