"""`--resume`: restoring a stored run's config, and checking that its options and inputs are unchanged."""

import json
from dataclasses import asdict, fields, replace
from typing import Any

import torch

from relvqa.config import RECIPE_FLAGS, Config, format_flag
from relvqa.plugins import get_short_name
from relvqa.runs.directory import RunDirectory
from relvqa.runs.migrations.inputs import get_comparable_digests
from relvqa.runs.migrations.record import get_former_options, get_former_recipe
from relvqa.runs.plugin_sources import describe_changed_imports, get_plugin_specs, replace_plugin_specs
from relvqa.runs.record import RunRecord
from relvqa.runs.split_digests import list_differences
from relvqa.training.setup.prepare import TrainingSetup
from relvqa.training.setup.word_vectors import NO_GLOVE
from relvqa.utils.console import log_message
from relvqa.utils.devices import PRECISION_NAMES, get_supported_precision
from relvqa.utils.errors import InputError

_MAX_LISTED_CHANGES = 6


def get_resume_config(
    config: Config, explicit_names: set[str], run: RunDirectory, device: torch.device
) -> tuple[Config, bool]:
    """Return the config with which to resume `run`, and whether the command is bare.

    A bare command sets no option that affects the result. It gets the stored config, overridden by the options in
    `explicit_names`. Any other command must repeat all the run's options.
    """
    default = Config()
    result_fields = [field.name for field in fields(Config) if field.metadata["affects_result"]]
    is_bare = all(getattr(config, name) == getattr(default, name) for name in result_fields)
    stored = run.read_trusted_record(config.trust) if is_bare else _load_record(run, config)
    precision = config.precision
    if is_bare:
        flags = {name: getattr(config, name) for name in explicit_names | {"out", "resume", "trust"}}
        config = replace(stored.config, **flags)
    elif not run.finished:
        former = get_former_options(stored.config, stored.first_format_version)
        config = replace(config, **{group: options | getattr(config, group) for group, options in former.items()})
    if precision == "auto":
        config = replace(config, precision=get_supported_precision(stored.config.precision, device))
        if config.precision != stored.config.precision and not run.finished:
            precision_name = PRECISION_NAMES[stored.config.precision]
            log_message(f"The run began in {precision_name}, which this hardware lacks; it continues in float32")
    return config, is_bare


def _load_record(run: RunDirectory, config: Config) -> RunRecord:
    """Read the record of `run`. A plug-in model is imported only if the user's `config` names it too."""
    record = run.read_record()
    is_same_model = get_short_name(config.model) == get_short_name(record.config.model)
    return run.read_record(config.model) if is_same_model else record


def get_resumed_recipe(run: RunDirectory, is_bare: bool) -> dict[str, Any]:
    """Return the recipe fields of `run` that a later change of a default must not alter."""
    stored = run.read_record()
    if is_bare:
        return asdict(stored.recipe)
    return {} if run.finished else get_former_recipe(stored.config, stored.recipe, stored.first_format_version)


def _flatten_options(record: RunRecord) -> dict[str, Any]:
    """Return the options that affect a run's result, by flag. A path's content is compared by its digest instead."""
    recipe = asdict(record.recipe)
    del recipe["glove"]  # it acts only through --glove
    config = replace(record.config, **{name: recipe.pop(name) for name in RECIPE_FLAGS}, recipe=recipe)
    short_names = {role: get_short_name(spec) for role, spec in get_plugin_specs(config).items()}
    config = replace_plugin_specs(config, short_names)
    flat = {}
    for field in fields(config):
        name = format_flag(field.name)
        value = json.loads(json.dumps(getattr(config, field.name), default=str))
        if field.metadata["path"]:
            flat[name] = "unset" if value in (None, NO_GLOVE) else "given"
        elif isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        elif field.metadata["affects_result"] and field.metadata["help"]:
            flat[name] = value
    return flat


def require_same_inputs(run: RunDirectory, setup: TrainingSetup, ignore_precision: bool) -> None:
    """Reject resuming or reusing a `run` whose options or inputs differ from those in `setup`."""
    stored = _flatten_options(_load_record(run, setup.record.config))
    current = _flatten_options(setup.record)
    if ignore_precision:
        current["--precision"] = stored["--precision"]
    changes = [
        f"{name} was {stored.get(name)} and is now {current.get(name)}" for name in list_differences(stored, current)
    ]
    changes = changes or _describe_changed_inputs(run, setup)
    if changes:
        problem = "is out of date" if run.finished else "cannot be resumed"
        hint = "To train from scratch, move that directory away or choose another --out"
        raise InputError(f"{run.path}: {problem}: {'; '.join(changes[:_MAX_LISTED_CHANGES])}. {hint}")
    if (digests := run.load_training_digests()) is not None:
        for loader in setup.eval_loaders.values():
            image_ids = loader.questions.images.table
            digests.require_same_features(image_ids, loader.stored_regions, True, f"the run {run.path}")


def _describe_changed_inputs(run: RunDirectory, setup: TrainingSetup) -> list[str]:
    record = setup.record
    stored, current = get_comparable_digests(
        run.read_header(), record.made_from, setup.train_loader, setup.vocabulary, run.load_classifier(), run.finished
    )
    changes = [f"the {name} differ" for name in list_differences(stored, current)]
    return changes + describe_changed_imports(record.config, record.sources, run.plugins)
