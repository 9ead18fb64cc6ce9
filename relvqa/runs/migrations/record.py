"""Upgrading the content of a `run.json`, and the former defaults that resuming the run needs."""

from dataclasses import asdict
from typing import Any

from relvqa.config import RECIPE_FLAGS, Config
from relvqa.models import MODELS, Recipe, VQAModel
from relvqa.plugins import find_class, is_plugin
from relvqa.runs.migrations.builder import EDGES_ONLY
from relvqa.runs.migrations.models import had_no_geometry, upgrade_format_3_options, upgrade_options

_OPTION_GROUPS = "options", "fusion_options", "debias_options", "graph_options"


def upgrade_record(record: dict[str, Any], model_spec: str | None = None) -> None:
    """Upgrade `record` in place.

    Args:
        model_spec: The run's plug-in model, if it may be imported. Its options are upgraded only then.
    """
    version = record["format_version"]
    if version >= 4:
        return
    config = record["config"]
    # Release 0.2.0 rewrote a run of format 1 as format 2 on resuming it, and marked it with `data_rules`.
    first_version = record.setdefault("first_format_version", min(version, config.pop("data_rules", version)))
    record["format_version"] = 4
    if version == 1:
        _upgrade_format_1(record)
    if version < 3 and first_version == 1 and is_plugin(config["graph"]):
        config["graph_options"][EDGES_ONLY] = True

    if is_plugin(config["model"]) and model_spec is None:
        return
    model = find_class(model_spec or config["model"], VQAModel, "model", MODELS)
    if version < 3:
        config["options"] = upgrade_options(model, config, first_version)
    config["options"] = upgrade_format_3_options(model, config["options"])


def _upgrade_format_1(record: dict[str, Any]) -> None:
    config = record["config"]
    record["stored_channels"] = record["sizes"]["region_channels"]
    record["annotated"] = (record["extractor"] or "").startswith("scene-graph tags")
    if config["model"] == "where-to-look" and record["sizes"]["task"] == "choice":
        del config["options"]["shortlist"]  # it had no effect, and is now rejected
    if config["fusion"] in ("mfb", "mfh"):
        config["fusion_options"]["score_dropout"] = 0.0
    if config["debias"] == "rmlvqa":
        loss_options = config["debias_options"]
        if loss_options["learned_margins"]:
            loss_options["stage_epochs"] = 15
        if not loss_options["second_head"]:
            del loss_options["mix"]


def get_former_options(config: Config, first_format_version: int) -> dict[str, dict[str, Any]]:
    """Return the options of a stored `config`, by group, that may have come from defaults of its format."""
    if first_format_version == 1:
        groups = {group: dict(getattr(config, group)) for group in _OPTION_GROUPS}
        groups["options"].pop("conv", None)  # it names code, which must never come from an untrusted run
        return groups
    if first_format_version < 4:
        names = ["grounding", "base_options", "trigrams", "matcher"]
        if first_format_version == 2 and had_no_geometry(config.graph, config.control):
            names.append("geometry")
        return {"options": {name: config.options[name] for name in names if name in config.options}}
    return {}


def get_former_recipe(config: Config, recipe: Recipe, first_format_version: int) -> dict[str, Any]:
    """Return the fields of a stored `recipe` that came from defaults which may have changed since."""
    if first_format_version >= 4:
        return {}
    explicit = {*config.recipe, *(name for name in RECIPE_FLAGS if getattr(config, name) is not None)}
    return {name: value for name, value in asdict(recipe).items() if name not in explicit}
