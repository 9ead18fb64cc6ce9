"""Several linear layers of one input as one product, on a GPU, where a step is bound by kernel launches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relvqa.nn.fast import is_fast_path
from relvqa.nn.kernels.matmul import linear, normalize_weight
from relvqa.nn.kernels.weight_casting import CastableLinear, get_cast_operands


def can_fuse(x: Tensor, layers: Sequence[nn.Module]) -> bool:
    """False if one of `layers` has hooks (as a lazy one does) or a custom class, because it must then be called."""
    if not (x.is_cuda and is_fast_path()):
        return False
    if any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers):
        return False
    return all(type(layer).__base__ is CastableLinear for layer in layers)  # that is, exactly `Linear`


def _get_operands(layer: CastableLinear) -> tuple[Tensor, Tensor | None]:
    if operands := get_cast_operands(layer):
        return operands
    return layer.weight if layer.gain is None else normalize_weight(layer.weight, layer.gain), layer.bias


def apply_fused(x: Tensor, layers: Sequence[CastableLinear]) -> Tensor:
    """Return the concatenated outputs of `layers`. Either all of them have a bias, or none has."""
    weights, biases = zip(*map(_get_operands, layers), strict=True)
    return linear(x, torch.cat(weights), None if biases[0] is None else torch.cat(biases))


def project_fused(x: Tensor, *layers: CastableLinear) -> Sequence[Tensor]:
    """Return each layer's output for `x`, through `apply_fused` if possible."""
    if not can_fuse(x, layers):
        return [layer(x) for layer in layers]
    return apply_fused(x, layers).split([layer.out_features for layer in layers], dim=1)
