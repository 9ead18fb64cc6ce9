"""Final logits in float32 under bf16 autocast. bf16 keeps eight bits, so the two best answers often tie in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.base import Output, VQAModel
from relvqa.utils.packing import promote_to_float32


def forward_with_float32_logits(model: VQAModel, batch: Batch) -> Output:
    """`model(batch)`, with its answer heads outside autocast. A model without answer heads runs fully outside."""
    device_type = batch.features.device.type
    if not (model.float32_logits and torch.is_autocast_enabled(device_type)):
        return model(batch)
    if not model.get_answer_heads():
        with torch.autocast(device_type, enabled=False):
            return model(replace(batch, **{name: _upcast_value(value) for name, value in vars(batch).items()}))
    with ExitStack() as heads:
        for head in model.get_answer_heads():
            heads.enter_context(_outside_autocast(head, device_type))
        return model(batch)


def _upcast_value(value: Any) -> Any:
    return promote_to_float32(value) if isinstance(value, Tensor) and value.is_floating_point() else value


@contextmanager
def _outside_autocast(module: nn.Module, device_type: str) -> Iterator[None]:
    """Within the block, each call of `module` has autocast off and its arguments in float32."""
    call = ExitStack()

    def disable_autocast(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        call.enter_context(torch.autocast(device_type, enabled=False))
        return tuple(map(_upcast_value, args)), {name: _upcast_value(value) for name, value in kwargs.items()}

    with (
        module.register_forward_pre_hook(disable_autocast, with_kwargs=True),
        module.register_forward_hook(lambda *_: call.close(), always_call=True),
    ):
        yield
