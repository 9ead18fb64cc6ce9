"""The YAML file of `--config`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from relvqa.config import CompareConfig, Config
from relvqa.utils.errors import InputError
from relvqa.utils.files import read_yaml
from relvqa.utils.options import convert_value

Options = dict[str, Any]


def merge_config_file(explicit_options: Options, all_options: Options) -> Options:
    """Return the options of the `--config` file, overridden by `explicit_options`. `all_options` includes defaults."""
    merged = dict(explicit_options)
    path = merged.pop("config", None)
    if path is None:
        return merged
    types = {field.name: field.type for config in (Config, CompareConfig) for field in fields(config)}
    visited = set()
    for key, value in convert_value(read_yaml(Path(path)) or {}, dict[str, Any], path).items():
        name = key.strip().lower().replace("-", "_")
        if name not in all_options or name not in types:
            raise InputError(f"{path}: unknown option {key!r}; see --help")
        if name in visited:
            raise InputError(f"{path}: gives the option {key!r} twice")
        visited.add(name)
        if isinstance(all_options[name], list) and not isinstance(value, list):
            value = all_options[name] if value is None else [value]
        value = convert_value(str(value) if name == "precision" else value, types[name], f"{path}: {key}")
        merged[name] = value | merged.get(name, {}) if isinstance(value, dict) else merged.get(name, value)
    return merged
