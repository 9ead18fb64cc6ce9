"""Choosing a run's recipe: the model's default, adapted to the task and the data, with the user's overrides."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from relvqa.config import RECIPE_FLAGS, Config
from relvqa.data.dataset import DatasetSplits, find_image_indices
from relvqa.models import Recipe, VQAModel
from relvqa.tasks.base import Task
from relvqa.utils.errors import InputError
from relvqa.utils.options import resolve_options

_EXAMPLE_BUDGET = 384_000  # the training examples of a run at `--size small`
_MIN_EPOCHS = 6
_REFERENCE_REGIONS = 8  # images with more regions cost more, and shorten the run by up to half

# For a field that only some recipes read: the field that it depends on, and the values under which it is read.
_CONDITIONAL_FIELDS = {
    "warmup": ("schedule", {"epochs", "steps"}),
    "milestones": ("schedule", {"epochs", "steps"}),
    "decay": ("schedule", {"epochs", "steps"}),
    "warmup_steps": ("schedule", {"steps"}),
    "step_decay": ("schedule", {"steps"}),
    "margin": ("loss", {"margin", "ranking"}),
    "soft_targets": ("loss", {"bce", "softmax"}),
    "negatives": ("loss", {"ranking"}),
    "betas": ("optimizer", {"adamax", "adamw", "muon", "sgd"}),
    "eps": ("optimizer", {"adamax", "adamw", "muon", "adadelta", "rmsprop"}),
}


def choose_recipe(
    config: Config, model: type[VQAModel], task: Task, dataset: DatasetSplits, resumed: dict[str, Any]
) -> Recipe:
    """`resumed` holds the recipe fields of a resumed run. The fields that `config` sets override them."""
    overrides = config.recipe | {name: value for name in RECIPE_FLAGS if (value := getattr(config, name)) is not None}
    recipe = _choose_small_recipe(model, dataset) if config.size == "small" else model.recipe
    default = task.adapt_recipe(recipe, model, dataset)
    if overrides.get("steps") and "epochs" in overrides and not resumed:
        raise InputError("--epochs and --recipe.steps both set the run's length; give one of them")
    if "epochs" in overrides:
        default = replace(default, steps=None)
    recipe = Recipe(**resolve_options(Recipe, asdict(default) | resumed | overrides, "the recipe"))

    if recipe.loss not in task.losses:
        raise InputError(f"--recipe.loss {recipe.loss} does not suit this model and data, whose task is {task.name!r}")
    if recipe.balanced_pairs and recipe.batch_size % 2 and dataset.benchmark.pairs:
        raise InputError("balanced pairs need an even --batch-size; or pass --recipe.balanced_pairs false")
    if not resumed:
        changed = [name for name in overrides if getattr(recipe, name) != getattr(default, name)]
        _reject_unused_fields(recipe, changed, dataset)
    return recipe


def count_small_epochs(question_count: int, mean_regions: float, max_epochs: int) -> int:
    """The length of a run at `--size small`."""
    epochs = max(_MIN_EPOCHS, _EXAMPLE_BUDGET / question_count)
    cost_factor = float(np.clip(_REFERENCE_REGIONS / mean_regions, 0.5, 1))
    return min(max_epochs, round(epochs * cost_factor))


def _choose_small_recipe(model: type[VQAModel], dataset: DatasetSplits) -> Recipe:
    questions = dataset.get_split("train")
    mean_regions = dataset.regions.counts[find_image_indices(questions, dataset.regions)].mean()
    epochs = count_small_epochs(len(questions), mean_regions, model.small_recipe.epochs)
    return replace(model.small_recipe, epochs=epochs)


def _reject_unused_fields(recipe: Recipe, changed: list[str], dataset: DatasetSplits) -> None:
    for name in changed:
        condition, values = _CONDITIONAL_FIELDS.get(name, (name, None))
        if values is not None and getattr(recipe, condition) not in values:
            raise InputError(f"--recipe.{name} has no effect with the {condition} {getattr(recipe, condition)}")
    if "balanced_pairs" in changed and recipe.balanced_pairs and not dataset.benchmark.pairs:
        raise InputError(f"{dataset.file_index.root}: has no complementary pairs, which --recipe.balanced_pairs needs")
