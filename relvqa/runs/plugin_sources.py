"""A run's plug-ins: recording, copying and verifying their source files."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvqa.config import Config
from relvqa.plugins import get_short_name, is_plugin, trust
from relvqa.plugins.import_records import list_changed_imports, update_manifest
from relvqa.plugins.source import PluginSource
from relvqa.utils.errors import wrap_read_errors
from relvqa.utils.files import hash_values

_CONFIG_ROLES = "model", "graph", "fusion", "debias"  # fields of `Config`; the role `conv` is a model option


def get_plugin_specs(config: Config) -> dict[str, str]:
    """Return the spec of each plug-in in `config`, by role."""
    specs = {role: getattr(config, role) for role in _CONFIG_ROLES} | {"conv": config.options.get("conv")}
    return {role: spec for role, spec in specs.items() if isinstance(spec, str) and is_plugin(spec)}


def replace_plugin_specs(config: Config, specs: dict[str, str]) -> Config:
    fields: dict[str, Any] = {role: spec for role, spec in specs.items() if role in _CONFIG_ROLES}
    options = {role: spec for role, spec in specs.items() if role not in _CONFIG_ROLES}
    return replace(config, options=config.options | options, **fields)


def record_sources(config: Config) -> dict[str, PluginSource]:
    """Find the source files of each plug-in in `config`, and mark them as trusted, since the user named them."""
    sources = {}
    for role, spec in get_plugin_specs(config).items():
        sources[role] = PluginSource.from_spec(spec)
        trust.mark_trusted(spec, sources[role])
    return sources


def hash_plugin_sources(config: Config, sources: dict[str, PluginSource]) -> dict[str, str]:
    names = {role: get_short_name(spec) for role, spec in get_plugin_specs(config).items()}
    return {f"source files of --{role}": hash_values(names[role], source.digest) for role, source in sources.items()}


def copy_sources(sources: dict[str, PluginSource], directory: Path) -> None:
    for role, source in sources.items():
        for name, original in source.files.items():
            copy = directory / role / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            with wrap_read_errors(original):
                shutil.copyfile(original, copy)


def record_runtime_imports(config: Config, sources: dict[str, PluginSource], directory: Path) -> None:
    """Record and copy the local files that the plug-ins have imported so far, beyond those in `sources`."""
    for role, spec in get_plugin_specs(config).items():
        update_manifest(spec, sources[role], directory / role)


def describe_changed_imports(config: Config, sources: dict[str, PluginSource], directory: Path) -> list[str]:
    """Describe each file that `record_runtime_imports` recorded and that has changed since."""
    return [
        f"the source files of --{role} differ in {path}"
        for role, spec in get_plugin_specs(config).items()
        for path in list_changed_imports(spec, sources[role], directory / role)
    ]


def resolve_trusted_config(config: Config, sources: dict[str, PluginSource], directory: Path, trusted: bool) -> Config:
    """Return a stored `config` with only trusted plug-in specs, or raise an `InputError`."""
    specs = {
        role: trust.resolve_trusted_spec(spec, sources.get(role), directory / role, directory.parent, trusted)
        for role, spec in get_plugin_specs(config).items()
    }
    return replace_plugin_specs(config, specs)
