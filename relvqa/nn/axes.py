"""Declares which of a module's tensors are indexed by word, answer or edge label.

A module's `named_axes` method maps the names of such tensors to an `Axis` or to `FROM_DATA`. A run that is
initialized from a parent run then copies their entries by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal

from torch import nn

FROM_DATA: Final = "from the data"  # a tensor that each run computes from its training data


@dataclass(frozen=True)
class Axis:
    """An axis with entries for each name, in order. Any further entries are aligned by their index from the end.

    Args:
        names: The vocabulary that indexes the axis.
        dim: The index of the axis in the tensor.
        group: The number of adjacent entries for each name.
    """

    names: Literal["words", "answers", "labels"]
    dim: int = 0
    group: int = 1


Axes = Mapping[str, Axis | Literal["from the data"]]


def declare_output_axis(layer: str, axis: Axis) -> Axes:
    """Declare `axis` as the output axis of the linear submodule named `layer`."""
    return {f"{layer}.weight": axis, f"{layer}.bias": axis}


def collect_axes(root: nn.Module) -> Axes:
    """Return the declarations of `root` and its submodules, by `state_dict` key."""
    declared: dict[str, Axis | Literal["from the data"]] = {}
    for prefix, module in root.named_modules():
        if hasattr(type(module), "named_axes"):
            module_axes = type(module).named_axes(module)  # type: ignore[attr-defined]
            declared |= {f"{prefix}.{name}".lstrip("."): axis for name, axis in module_axes.items()}
    return declared
