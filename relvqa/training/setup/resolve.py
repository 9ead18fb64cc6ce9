"""Validating the user's options, and resolving every default."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from relvqa import plugins
from relvqa.config import RECIPE_FLAGS, Config, format_flag
from relvqa.data.edges.sources import check_graph, is_semantic
from relvqa.models.registry import ModelSpec
from relvqa.models.text_encoder import locate_encoder
from relvqa.runs.plugin_sources import get_plugin_specs, replace_plugin_specs
from relvqa.runs.record import get_model_spec, get_objective_class
from relvqa.utils.errors import InputError
from relvqa.utils.options import convert_value, require_positive, resolve_options

INIT_FILE_OPTIONS = "answer_images", "detector_layer"  # each is read by the models that declare it
_COUNT_OPTIONS = "epochs", "max_steps", "batch_size", "min_answer_count", "devices", "nodes", "accumulate"
_PATH_KEYWORDS = {"regions": "scenes", "glove": "none", "relations": "bundled"}  # values that are not paths


def resolve_config(config: Config) -> Config:
    """Return a validated copy of `config`, with absolute paths and an explicit value for every model option."""
    config = Config(**{field.name: _convert_field(config, field) for field in fields(config)})
    require_positive(config, *_COUNT_OPTIONS, "lr", "text_encoder_lr")
    for name in ("seed", "resplit"):
        if not 0 <= (value := getattr(config, name) or 0) < 2**32:
            raise InputError(f"--{name} must lie between 0 and 2^32, got {value}")
    config = _move_conv_to_options(config)
    model_spec = get_model_spec(config)
    check_graph(model_spec.graph, config.graph_options, config.control)
    _reject_unused_options(config, model_spec)
    _reject_replaced_weights(config, model_spec)
    objective = get_objective_class(config.debias)
    config = replace(
        config,
        graph=model_spec.graph,
        fusion=model_spec.fusion,
        size=config.resolved_size,
        options=model_spec.options,
        fusion_options=model_spec.fusion_options,
        debias_options=resolve_options(objective, config.debias_options, f"--debias {config.debias}"),
    )
    specs = {role: plugins.make_absolute(spec) for role, spec in get_plugin_specs(config).items()}
    return replace_plugin_specs(config, specs)


def _convert_field(config: Config, field: Any) -> Any:
    value = getattr(config, field.name)
    value = convert_value(str(value) if isinstance(value, Path) else value, field.type, format_flag(field.name))
    if value == "":
        raise InputError(f"{format_flag(field.name)} is empty")
    if field.name == "text_encoder" and value:
        return locate_encoder(value)
    if field.metadata["path"] and value and value != _PATH_KEYWORDS.get(field.name):
        return str(Path(value).expanduser().resolve())
    return value


def _move_conv_to_options(config: Config) -> Config:
    """A run records `--conv` and `--conv-options` as options of its model."""
    options = {name: value for name in ("conv", "conv_options") if (value := getattr(config, name))}
    if options and not takes_conv(config):
        flag = format_flag(next(iter(options)))
        raise InputError(f"the model {config.model} has no layer to replace; {flag} goes with regat and multigraph")
    return replace(config, conv=None, conv_options={}, options=config.options | options)


def takes_conv(config: Config) -> bool:
    return "conv" in get_model_spec(config).options


def _reject_unused_options(config: Config, model_spec: ModelSpec) -> None:
    if config.relations and not is_semantic(model_spec.graph):
        raise InputError(f"--relations gives semantic edges, and --graph {model_spec.graph} has none")
    if config.keep == "best" and config.train_on != "train":
        raise InputError(f"--keep best chooses by val, and --train-on {config.train_on} leaves no val to choose by")
    if config.answers and config.min_answer_count:
        raise InputError("--answers lists the answers, so it does not go with --min-answer-count")
    for name in RECIPE_FLAGS:
        if (value := getattr(config, name)) is not None:
            other = convert_value(config.recipe.get(name, value), type(value), f"--recipe.{name}")
            if other != value:
                raise InputError(f"{format_flag(name)} and --recipe.{name} disagree: {value} and {other}; give one")


def _reject_replaced_weights(config: Config, model_spec: ModelSpec) -> None:
    """Reject options that initialize weights which `--init` or `--text-encoder` would replace."""
    for name in INIT_FILE_OPTIONS:
        if config.init and getattr(config, name):
            raise InputError(f"{format_flag(name)} gives weights that --init would replace; give one of them")
    if config.text_encoder is None:
        if config.text_encoder_lr is not None:
            raise InputError("--text-encoder-lr needs a --text-encoder to fine-tune")
        return
    if config.glove not in (None, "none"):
        raise InputError("--glove starts the word embeddings, which --text-encoder replaces; give one of them")
    model_spec.require_no_word_options(config.model, config.resolved_size)
