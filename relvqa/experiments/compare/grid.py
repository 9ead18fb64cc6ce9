"""Expanding a comparison's grid and variants into rows, each with a name and a training config."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from relvqa import plugins
from relvqa.config import CompareConfig, Config, Control, format_flag
from relvqa.data.edges.sources import GRAPHS, is_control_applicable, is_semantic
from relvqa.experiments.compare.priors import PRIOR_OPTIONS, PRIORS
from relvqa.experiments.compare.sweep import (
    AXES,
    apply_sweep_values,
    format_sweep_values,
    parse_sweep,
    require_run_limit,
)
from relvqa.experiments.ensemble import PAPER_WEIGHTS
from relvqa.models import MODELS, Sizes, VQAModel
from relvqa.runs.record import get_model_spec, get_objective_class
from relvqa.training.setup.resolve import INIT_FILE_OPTIONS, takes_conv
from relvqa.utils.errors import InputError, require_choice
from relvqa.utils.files import hash_values
from relvqa.utils.options import get_option_parameters

ENSEMBLE = "regat-ensemble"

# Options that only some rows use. They are reset in the other rows, and at least one row must use each.
_ROW_OPTIONS = "fusion", "fusion_options", "conv", "conv_options", "relations", "debias_options", *INIT_FILE_OPTIONS
_GRID_OPTIONS = {"model": "models", "graph": "graphs", "debias": "losses", "control": "controls", "seed": "seeds"}
_NON_VARIANT_OPTIONS = {"seed", "out", "resume", "trust"}
_UNUSED_AXES = {ENSEMBLE: ["graph"]} | {prior: ["graph", "conv", "debias", "control"] for prior in PRIORS}
_MAX_DIRECTORY_BYTES = 230  # file names are limited to 255, and a lock's name also has the seed


@dataclass
class Row:
    name: str
    config: Config
    sweep_values: dict[str, Any] = field(default_factory=dict)

    def get_directory(self, out: Path, seed: int) -> Path:
        name = re.sub(r"[^\w.+-]+", "_", self.name).lstrip(".")
        if len(name.encode()) > _MAX_DIRECTORY_BYTES:
            name = f"{name[:40]}-{hash_values(self.name)}"
        return out / name / f"seed-{seed}"

    def list_members(self) -> list["Row"]:
        """The rows of the members of ReGAT's ensemble."""
        configs = (replace(self.config, model="regat", graph=graph) for graph in PAPER_WEIGHTS)
        return [_create_swept_row(_reset_unused_options(config), self.sweep_values) for config in configs]


def expand_grid(grid: CompareConfig, base: Config) -> list[Row]:
    default = Config()
    for name, axis in _GRID_OPTIONS.items():
        if getattr(base, name) != getattr(default, name):
            raise InputError(f"a comparison takes {format_flag(axis)}, not {format_flag(name)}")
    sweep = parse_sweep(grid.sweep, base)
    grid_rows = [row for axis_row in _expand_axes(grid, base) for row in _expand_sweep(axis_row.config, sweep)]
    variant_rows = [_complete_variant(_build_variant(name, grid, base), grid, sweep) for name in grid.variants]
    rows: dict[Path, Row] = {}
    for row in [*grid_rows, *variant_rows]:
        if rows.setdefault(row.get_directory(Path(), 0), row) != row:
            raise InputError(f"two different rows are both called {row.name!r}; name one under `variants`")
    if not rows or not grid.seeds:
        raise InputError("there is nothing to compare: give at least one model and one seed")
    if not all(0 <= seed < 2**32 for seed in grid.seeds):
        raise InputError(f"--seeds must lie between 0 and 2^32, got {grid.seeds}")
    require_run_limit(len(rows) * len(set(grid.seeds)), sweep)
    if unused := [key for key in sweep if not any(key in row.sweep_values for row in grid_rows)]:
        raise InputError(f"none of the rows reads {unused[0]}, of the sweep")
    _require_options_used(grid, base, list(rows.values()))
    return list(rows.values())


def _create_row(config: Config) -> Row:
    parts = [config.model, config.conv, config.graph, config.control, config.debias]
    name_parts = [plugins.get_short_name(part) for part in parts if part not in (None, "none")]
    if config.graph == "none" and config.model in MODELS and MODELS[config.model].default_graph != "none":
        name_parts.insert(1, "no-graph")
    return Row(" ".join(name_parts), config)


def _create_swept_row(config: Config, sweep_values: dict[str, Any]) -> Row:
    """The row of `config` with those of `sweep_values` that it reads."""
    sweep_values = {key: value for key, value in sweep_values.items() if _is_option_read(config, key, value)}
    name = " ".join([_create_row(config).name, *format_sweep_values(sweep_values)])
    return Row(name, apply_sweep_values(config, sweep_values), sweep_values)


def _expand_sweep(config: Config, sweep: dict[str, list[Any]]) -> list[Row]:
    """A row for each combination of values. Rows that differ only in options that they do not read are equal."""
    require_run_limit(math.prod(map(len, sweep.values())), sweep)  # before the combinations are enumerated
    return [_create_swept_row(config, dict(zip(sweep, values, strict=True))) for values in product(*sweep.values())]


def _is_option_read(config: Config, key: str, value: Any) -> bool:
    """Whether the model, graph or loss of `config` would read the sweep's option `key` if it were set to `value`."""
    name, _, entry = key.partition(".")
    if config.model in PRIORS:
        return name in PRIOR_OPTIONS
    if config.model == ENSEMBLE:
        return any(_is_option_read(replace(config, model="regat", graph=graph), key, value) for graph in PAPER_WEIGHTS)
    cls = plugins.find_class(config.model, VQAModel, "model", MODELS)
    if name == "options":
        return entry in get_option_parameters(cls)
    if name == "debias_options":
        return entry in get_option_parameters(get_objective_class(config.debias))
    if name == "graph_options":
        graph = config.graph or cls.default_graph
        return graph not in GRAPHS or entry in get_option_parameters(GRAPHS[graph].open)
    return name not in _ROW_OPTIONS or name not in _list_unused_options(apply_sweep_values(config, {key: value}))


def _expand_axes(grid: CompareConfig, base: Config) -> Iterator[Row]:
    for model in grid.models:
        if model in PRIORS:
            yield Row(model, _reset_options(replace(base, model=model), _ROW_OPTIONS))
        elif model == ENSEMBLE:
            for loss, control in product(grid.losses, _select_controls(grid, PAPER_WEIGHTS)):
                yield _create_row(replace(base, model=model, debias=loss, control=control))
        else:
            cls = plugins.find_class(model, VQAModel, "model", MODELS)
            graphs = (grid.graphs if cls.takes_edges else []) or [cls.default_graph]
            convs = [None if conv == "none" else conv for conv in grid.convs] or [base.conv]
            for graph, conv, loss in product(graphs, convs, grid.losses):
                for control in _select_controls(grid, [graph]):
                    config = replace(base, model=model, graph=graph, conv=conv, debias=loss, control=control)
                    yield _create_row(_reset_unused_options(config))


def _select_controls(grid: CompareConfig, graphs: Collection[str]) -> list[Control]:
    """The grid's controls that apply to all of `graphs`, or else "none"."""
    controls = [control for control in grid.controls if all(is_control_applicable(control, name) for name in graphs)]
    return controls or ["none"]


def _parse_variant(name: str, settings: Any, base: Config) -> dict[str, Any]:
    """The fields of `base` that a variant replaces. A mapping, such as `options`, is merged into that of `base`."""
    if not isinstance(settings, dict):
        raise InputError(f"the variant {name!r} must be a mapping of train options, got {settings!r}")
    valid_options = {option.name for option in fields(Config) if option.metadata["help"]} - _NON_VARIANT_OPTIONS
    changes = {str(key).replace("-", "_"): value for key, value in settings.items()}
    for key, value in changes.items():
        require_choice(f"option in the variant {name!r}:", key, sorted(valid_options))
        if isinstance(value, dict) and isinstance(getattr(base, key), dict):
            changes[key] = getattr(base, key) | value
    if changes.get("conv") == "none":
        changes["conv"] = None
    return changes


def _build_variant(name: str, grid: CompareConfig, base: Config) -> Row:
    """A variant takes the grid's value on each axis that it does not name. That value must be unique."""
    changes = _parse_variant(name, grid.variants[name], base)
    config = replace(base, **changes)
    axes = {axis: getattr(grid, axis) for axis in AXES.values()}
    axes |= {axis: [changes[key]] for key, axis in AXES.items() if key in changes}
    defaults: dict[str, Any] = {"models": [config.model], "losses": [config.debias], "graphs": [], "convs": []}
    for axis, default in defaults.items():
        axes[axis] = [value for value in axes[axis] if value is not None] or default
    candidates = [row.config for row in _expand_axes(replace(grid, **axes), config)]

    choices = {key: list(dict.fromkeys(getattr(item, key) or "none" for item in candidates)) for key in AXES}
    if ambiguous := {key: values for key, values in choices.items() if len(values) > 1 and key not in changes}:
        alternatives = "; ".join(f"{key} could be {' or '.join(values)}" for key, values in ambiguous.items())
        example = ", ".join(f"{key}: {values[0]}" for key, values in ambiguous.items())
        raise InputError(
            f"the variant {name!r} is ambiguous: {alternatives}. Name one in the variant, as in `{example}`"
        )

    config = replace(candidates[0], **changes)
    for key in _UNUSED_AXES.get(config.model, ()):
        if changes.get(key) not in (None, "none"):
            raise InputError(f"the variant {name!r} sets {key}: {changes[key]}, which {config.model} does not read")
    return Row(name, config)


def _complete_variant(row: Row, grid: CompareConfig, sweep: dict[str, list[Any]]) -> Row:
    """Each key of `sweep` is an axis too, so a variant that reads it must set it, unless it has only one value."""
    changes = _parse_variant(row.name, grid.variants[row.name], Config())
    sweep_values = {}
    for key, values in sweep.items():
        name, _, entry = key.partition(".")
        if not _is_option_read(row.config, key, values[0]):
            continue
        if entry in getattr(row.config, name) if entry else name in changes:
            sweep_values[key] = changes[name][entry] if entry else changes[name]
        elif len(values) == 1:
            sweep_values[key] = values[0]
        else:
            example = f"{name}: {{{entry}: {values[0]}}}" if entry else f"{name}: {values[0]}"
            raise InputError(
                f"the variant {row.name!r} is ambiguous: the sweep has several values of {key}. "
                f"Name one in the variant, as in `{example}`"
            )
    return Row(row.name, apply_sweep_values(row.config, sweep_values), sweep_values)


def _reset_options(config: Config, names: Collection[str]) -> Config:
    default = Config()
    return replace(config, **{name: getattr(default, name) for name in names})


def _reset_unused_options(config: Config) -> Config:
    return _reset_options(config, _list_unused_options(config))


def _list_unused_options(config: Config) -> list[str]:
    """The `_ROW_OPTIONS` that the model, graph and loss of `config` do not use."""
    cls = plugins.find_class(config.model, VQAModel, "model", MODELS)
    unused = []
    if not (cls.takes_edges and cls.default_fusion is not None):  # the standalone BAN model has a fixed fusion
        unused += ["fusion", "fusion_options"]
        config = _reset_options(config, unused)
    graph = config.graph or cls.default_graph
    if graph == "none" or not takes_conv(config):
        unused += ["conv", "conv_options"]
    if config.conv is None and "conv" not in config.options:
        unused.append("conv_options")
    if not is_semantic(graph):
        unused.append("relations")
    if config.debias == "none":
        unused.append("debias_options")
    if any(getattr(config, name) for name in INIT_FILE_OPTIONS):
        init_files = get_model_spec(config).build_model(Sizes(words=2, answers=2, region_channels=8)).starting_files
        unused += [name for name in INIT_FILE_OPTIONS if name not in init_files]
    return unused


def _require_options_used(grid: CompareConfig, base: Config, rows: list[Row]) -> None:
    configs = [row.config for row in rows]
    if grid.convs and base.conv:
        raise InputError("--conv gives every row one layer, so it does not go with --convs")
    if unused := set(grid.convs) - {"none", *(config.conv for config in configs)}:
        raise InputError(f"none of the rows can take {min(unused)}, of --convs")
    for name in _ROW_OPTIONS:
        if getattr(base, name) and not any(getattr(config, name) for config in configs):
            raise InputError(f"none of the rows reads {format_flag(name)}")
    for name in ("graph", "control", "debias"):
        used = {getattr(config, name) for config in configs}
        for value in getattr(grid, _GRID_OPTIONS[name]):
            if value not in used and value != "none":
                raise InputError(f"none of the rows can take {value}, of {format_flag(_GRID_OPTIONS[name])}")
