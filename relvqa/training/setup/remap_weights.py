"""Copying a parent run's weights into a child's network, with words, answers and edge labels matched by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relvqa.nn import Linear
from relvqa.nn.axes import FROM_DATA, Axis, collect_axes
from relvqa.runs.record import NetworkSpec
from relvqa.tasks.losses import ModelWithLoss

_SIZE_FIELDS = {"words": "words", "answers": "answers", "labels": "num_relations"}  # the field of `Sizes` for each kind


@dataclass
class RunWeights:
    """A parent's or a child's network, and the names of the entries along its data-dependent axes."""

    spec: NetworkSpec
    network: ModelWithLoss
    words: list[str]
    answers: list[str]

    def get_names(self, kind: str) -> list[str]:
        return {"words": self.words, "answers": self.answers, "labels": self.spec.labels}[kind]


@dataclass
class RemapResult:
    """The names of the child's tensors, by outcome."""

    copied: list[str] = field(default_factory=list)  # whole, or entry by entry
    reinitialized: dict[str, list[str]] = field(default_factory=dict)  # by the kind of data that changed
    unmatched: list[str] = field(default_factory=list)  # missing from one network, or of different shapes


def match_names(source_names: Sequence[str], target_names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the source index and the target index of each shared name. Duplicates are matched in order."""
    source_indices: dict[str, list[int]] = {}
    for index, name in enumerate(source_names):
        source_indices.setdefault(name, []).append(index)
    return [(source_indices[name].pop(0), index) for index, name in enumerate(target_names) if source_indices.get(name)]


@torch.no_grad()
def remap_state_dict(parent: RunWeights, child: RunWeights, same_features: bool) -> RemapResult:
    """Load the weights of `parent` into `child.network`.

    Only a declared `Axis` is matched by name. Any other tensor that depends on changed data keeps its initial value.
    """
    changed = [kind for kind in _SIZE_FIELDS if parent.get_names(kind) != child.get_names(kind)]
    dependent = _find_dependent_tensors(parent.spec, child.spec, changed if same_features else [*changed, "features"])
    parent_axes = collect_axes(parent.network)
    axes = collect_axes(child.network)
    source = parent.network.state_dict()
    state = child.network.state_dict()
    result = RemapResult(unmatched=[name for name in source if name not in state and name.startswith("model.")])
    for name, initial in state.items():
        axis = axes.get(name)
        if axis == FROM_DATA:
            continue
        by_name = isinstance(axis, Axis) and axis == parent_axes.get(name)
        causes = [kind for kind, names in dependent.items() if name in names]
        value = source.get(name)
        if isinstance(axis, Axis) and by_name and axis.names in causes:
            causes.remove(axis.names)
            if value is not None and not causes:
                value = _copy_entries_by_name(value, initial, axis, parent, child)
        if value is not None and causes:
            result.reinitialized.setdefault(causes[0], []).append(name)
        elif value is not None and (is_lazy(initial) or value.shape == initial.shape):
            state[name] = value
            result.copied.append(name)
        else:
            result.unmatched.append(name)
    _rescale_weight_norm_gains(child.network, source, state, result)
    child.network.load_state_dict(state)
    return result


def _copy_entries_by_name(
    source: Tensor, initial: Tensor, axis: Axis, parent: RunWeights, child: RunWeights
) -> Tensor | None:
    """Return `initial` with the entries of `source` for the shared names; None if their other dimensions differ."""
    source_names = parent.get_names(axis.names)
    target_names = child.get_names(axis.names)
    source = source.movedim(axis.dim, 0)
    target = initial.clone().movedim(axis.dim, 0)
    source_tail = source[len(source_names) * axis.group :]
    target_tail = target[len(target_names) * axis.group :]
    if source_tail.shape != target_tail.shape:
        return None
    target_tail.copy_(source_tail)
    if axis.names == "answers" and axis.group == 1 and source_names and source.is_floating_point():
        # A new answer gets the mean row. Trained logits are mostly very negative, so a random row would outscore them.
        target[: len(target_names)] = source[: len(source_names)].mean(0)
    matches = torch.tensor(match_names(source_names, target_names), dtype=torch.long).view(-1, 2, 1)
    indices = matches * axis.group + torch.arange(axis.group)
    target[indices[:, 1].flatten()] = source[indices[:, 0].flatten()]
    return target.movedim(0, axis.dim)


def _rescale_weight_norm_gains(
    network: nn.Module, source: Mapping[str, Tensor], state: dict[str, Tensor], result: RemapResult
) -> None:
    """Weight normalization divides by the whole matrix's norm. Rescale each gain so that copied rows are unchanged."""
    for prefix, layer in network.named_modules():
        weight = f"{prefix}.weight"
        gain = f"{prefix}.gain"
        if isinstance(layer, Linear) and layer.gain is not None and gain in result.copied:
            if weight in result.copied:
                state[gain] = source[gain] * (state[weight].norm() / source[weight].norm())
            else:
                state[gain] = layer.gain
                result.copied.remove(gain)


def _find_dependent_tensors(parent: NetworkSpec, child: NetworkSpec, kinds: list[str]) -> dict[str, set[str]]:
    """For each of `kinds`, find the child's tensors whose shape changes when only that size changes.

    Comparing the parent's shapes with the child's is not enough: both may have two answers, in a different order.
    """
    shapes = _get_shapes(child) if kinds else {}
    dependent = {}
    for kind in kinds:
        resized_shapes = _get_shapes(_resize_spec(child, parent, kind))
        names = {name for name, shape in shapes.items() if resized_shapes.get(name) != shape}
        if kind == "features":  # reinitialize the whole layer; any lazy layer may read the features
            layers = {_get_layer_name(name) for name, shape in shapes.items() if name in names or shape is None}
            names = {name for name in shapes if _get_layer_name(name) in layers - {"model"}} | names
        dependent[kind] = names
    return dependent


def _get_layer_name(name: str) -> str:
    return name.rpartition(".")[0]


def _resize_spec(child: NetworkSpec, parent: NetworkSpec, kind: str) -> NetworkSpec:
    sizes = child.sizes
    if kind == "features":
        wider = replace(sizes, region_channels=2 * sizes.region_channels, grid_channels=2 * sizes.grid_channels)
        return replace(child, sizes=wider, stored_channels=2 * child.stored_channels)
    count = getattr(sizes, _SIZE_FIELDS[kind])
    parent_count = getattr(parent.sizes, _SIZE_FIELDS[kind])
    return replace(
        child,
        sizes=replace(sizes, **{_SIZE_FIELDS[kind]: parent_count if parent_count not in (0, count) else count + 1}),
    )


def _get_shapes(spec: NetworkSpec) -> dict[str, torch.Size | None]:
    with torch.random.fork_rng(devices=[]):
        state = replace(spec, text_encoder=None).build_network().state_dict()
    return {name: None if is_lazy(tensor) else tensor.shape for name, tensor in state.items()}
