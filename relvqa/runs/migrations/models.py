"""The options that give a stored run's model the forward pass that it was trained with."""

from collections.abc import Iterable, Mapping
from typing import Any

from relvqa.models import MODELS, VQAModel
from relvqa.models.fusion_only import FusionOnly
from relvqa.models.multigraph import Multigraph
from relvqa.plugins import is_plugin
from relvqa.runs.migrations.networks import get_builtin_base, select_model_class
from relvqa.utils.options import get_option_parameters

# For a deleted option, the value that gives the current network. Any other value selects a class in `networks.py`.
_DELETED_DEFAULTS = {"multigraph": ("grounding", "words"), "san": ("attention_dropout", 0.0)}


def had_no_geometry(graph: str | None, control: str) -> bool:
    """Whether multigraph dropped its geometry under format 2, whatever its options."""
    return graph == "none" or control != "none"


def upgrade_options(model: type[VQAModel], config: Mapping[str, Any], first_format_version: int) -> dict[str, Any]:
    """The options in a stored `config`, with those added since and without those that are now refused."""
    options = dict(config["options"])
    if first_format_version == 1:
        added = {name: value for name, value in _get_format_1_options(model, config).items() if name not in options}
    else:
        added = _get_format_2_options(model, config)
    options |= added
    if issubclass(model, (Multigraph, MODELS["mcan"], MODELS["dfaf"])):
        options.pop("label_messages", None)  # `upgrade_weights` writes zeros, which compute the same function
    for name, (option, default) in _DELETED_DEFAULTS.items():
        if issubclass(model, MODELS[name]) and options.get(option) == default:
            del options[option]

    options = _move_to_base_options(model, options, added)
    if first_format_version == 1:
        options = _drop_unused_options(model, config, options)
    if first_format_version == 1 and _needs_padded_edges(config):
        options = {"base_options": None} | options | {"padded_edges": True}
    return options


def upgrade_format_3_options(model: type[VQAModel], options: dict[str, Any]) -> dict[str, Any]:
    """Format 3 had no matcher in ReGAT, and another in multigraph."""
    if issubclass(model, Multigraph):
        return _move_to_base_options(model, options | {"trigrams": True}, ["trigrams"])
    if issubclass(model, MODELS["regat"]) and "matcher" in get_option_parameters(model):
        return {"matcher": "none"} | options
    return options


def _move_to_base_options(model: type[VQAModel], options: dict[str, Any], added: Iterable[str]) -> dict[str, Any]:
    """Move those `added` options that a user's subclass does not expose to `base_options`."""
    accepted = get_option_parameters(select_model_class(model, options))
    moved = {name: options.pop(name) for name in added if name in options and name not in accepted}
    if not moved:
        return options
    # The class that takes `base_options` also records `padded_edges`.
    return {"padded_edges": False} | options | {"base_options": (options.get("base_options") or {}) | moved}


def _get_format_2_options(model: type[VQAModel], config: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if config["model"] == "multigraph" and "grounding" not in config["options"]:
        options["grounding"] = "phrases"
    if issubclass(model, Multigraph) and had_no_geometry(config["graph"], config["control"]):
        options["geometry"] = False
    return options


def _get_format_1_options(model: type[VQAModel], config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the built-in models have gained since format 1, with the values that it had."""
    stored = config["options"]
    by_model: dict[str, dict[str, Any]] = {
        "regat": {
            "conv": None,
            "conv_options": None,
            "self_term": False,
            "second_branch": False,
            "last_state": False,
            "output_dropout": 0.0,
        },
        "multigraph": {
            "grounding": "phrases",
            "text_side": False,
            "names": False,
            "geometry": False,
            "feature_dropout": 0.0,
        },
        "dfaf": {
            "residual": False,
            "weight_norm": False,
            "input_dropout": 0.0,
            "classifier_expansion": 2,
            "classifier_dropout": stored.get("dropout", 0.1),
        },
        "updown": {"unit_entries": False},
        "san": {"decay_embedding": True, "attention_dropout": stored.get("dropout", 0.5)},
        "mfb": {"input_dropout": 0.0, "pool_dropout": 0.0},
        "visual7w": {"end_token": False},
    }
    options = next((options for name, options in by_model.items() if issubclass(model, MODELS[name])), {})
    accepted = get_option_parameters(select_model_class(get_builtin_base(model), options))
    return {name: value for name, value in options.items() if name in accepted}


def _drop_unused_options(model: type[VQAModel], config: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Format 1 recorded options that had no effect."""
    if issubclass(model, FusionOnly) and config["fusion"] in ("mutan", "mcb", "mfb", "mfh"):
        options = options | ({"classifier_dropout": 0.0} if "classifier_dropout" in options else {})
    unused = set(model.find_unused_options({"graph": config["graph"], "fusion": config["fusion"]} | options))
    if issubclass(model, (MODELS["diff-dan"], MODELS["diff-dcn"])):
        unused |= {"correction", "triplet", "margin"} - get_option_parameters(model).keys()
    return {name: value for name, value in options.items() if name not in unused}


def _needs_padded_edges(config: Mapping[str, Any]) -> bool:
    """Format 1 gave padded edges to every model: to a user's, and to one whose options left it no use for them."""
    if config["graph"] == "none":
        return False
    options = config["options"]
    return is_plugin(config["model"]) or options.get("region_attention") is False or options.get("flows") == "inter"
