"""Upgrading stored weights and checkpoints. Each function leaves current content unchanged."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from relvqa.models import Recipe
from relvqa.tasks.losses import ModelWithLoss

# The attributes that format 3 renamed, by the name of the relvqa class that has them now: {old: new}.
_RENAMED_ATTRIBUTES = {
    "Multigraph": {
        "backwards": "backward_recurrent",
        "instruct": "summary_scores",
        "marks": "fit_projection",
        "reader": "word_attention",
        "mix": "mlp",
        "namer": "embedding_head",
        "verdict": "phrase_head",
        "texts": "matcher",
        "pointer": "matcher.pointer",
    },
    "PhraseMultigraph": {"relation": "grounding.relation"},
    "Readout": {"goals": "queries", "selects": "scorers", "seen": "feature_projection", "counted": "count_projection"},
    "AnswerEmbeddingHead": {"say": "query"},
    "EmbeddingMatcher": {"say": "answer_query", "echo": "copy_gate"},
    "Pointer": {
        "phrases": "locator.phrases",
        "geometry": "locator.geometry",
        "place": "locator.box_embedding",
        "marks": "locator.fit_projection",
        "seeking_gains": "locator.gains",
        "naming_gain": "gain",
    },
    "Grounding": {"ease": "word_bias"},
    "WordGrounding": {"trust": "match_gain"},
    "RelationGrounding": {"votes": "label_scores", "likeness": "similarity"},
    "PairFeatures": {"itself": "self_embedding", "likeness": "similarity"},
    "RareWordDropout": {"chance": "probability"},
    "_Unit": {"own": "self_attention"},  # MCAN's
    "_Branch": {"own": "source"},  # Dual-MFA's
    "WhereToLook": {"guess": "question_classifier"},
    "LearnedMixinH": {"trust": "gate"},
    "RMLVQA": {"centres": "centers"},
    "RUBi": {"guess": "question_head"},
}


def upgrade_key(key: str, module: nn.Module) -> str:
    """The current name of a format 1 or 2 `key` in the `state_dict` of `module`, which may be a user's model."""
    name, dot, suffix = key.partition(".")
    for cls in type(module).__mro__:
        new_name = _RENAMED_ATTRIBUTES.get(cls.__name__, {}).get(name)
        if new_name and cls.__module__.startswith("relvqa.") and not hasattr(module, name):
            return upgrade_key(new_name + dot + suffix, module)
    child = getattr(module, name, None)
    return f"{name}.{upgrade_key(suffix, child)}" if isinstance(child, nn.Module) else key


def upgrade_weights(weights: dict[str, Tensor], network: ModelWithLoss) -> list[str]:
    """Upgrade `weights` in place, for loading into `network`. Returns the names of the tensors that it added.

    Edge labels once changed only attention scores. A `label_value` of zeros computes the same function.
    """
    for key in list(weights):
        weights[upgrade_key(key, network)] = weights.pop(key)
    if "prior" not in network.objective.state_dict():
        weights.pop("objective.prior", None)  # format 1 saved this table, which is now counted again on resuming
    zeros = {
        name: torch.zeros_like(parameter)
        for name, parameter in network.named_parameters()
        if name.endswith(".label_value") and name not in weights
    }
    weights.update(zeros)
    return list(zeros)


def upgrade_checkpoint(checkpoint: dict[str, Any], network: ModelWithLoss, recipe: Recipe) -> None:
    """Upgrade `checkpoint` in place, for resuming the training of `network`."""
    added_names = upgrade_weights(checkpoint["network"], network)
    if best := checkpoint.get("best"):
        upgrade_weights(best["network"], network)
    groups = checkpoint["optimizer"]["param_groups"]
    if "names" not in groups[0]:
        for group, names in zip(groups, _group_format_1_parameters(network, recipe, added_names), strict=True):
            group["names"] = names
    for group in groups:
        group["names"] = [upgrade_key(name, network) for name in group["names"]]
    if added_names:
        start = sum(len(group["params"]) for group in groups)
        indices = list(range(start, start + len(added_names)))
        settings = {"factor": 1.0, "weight_decay": recipe.weight_decay, "hidden": False}
        groups.append(groups[0] | settings | {"names": added_names, "params": indices})


def _group_format_1_parameters(network: ModelWithLoss, recipe: Recipe, added_names: list[str]) -> list[list[str]]:
    """The parameter names of each optimizer group, which format 1 did not store."""
    factors = {f"model.{name}": factor for name, factor in network.model.rate_factors().items()}
    hidden = _find_hidden_matrices(network) if recipe.optimizer == "muon" else set()
    groups = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and name not in added_names:
            decay = recipe.weight_decay if parameter.dim() > 1 else 0.0
            groups[factors.get(name, 1.0), decay, parameter in hidden].append(name)
    return list(groups.values())


def _find_hidden_matrices(network: ModelWithLoss) -> set[Tensor]:
    """Format 1 took any matrix with a row for each answer to be the classifier."""
    layers = (module for module in network.model.modules() if isinstance(module, nn.Linear | nn.ParameterDict))
    matrices = (weight for layer in layers for weight in layer.parameters() if weight.dim() == 2)
    return {weight for weight in matrices if min(weight.shape) >= 32 and len(weight) != network.objective.answers}
