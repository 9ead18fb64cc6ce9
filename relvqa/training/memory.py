"""Estimating the memory of a training step, and planning its micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from relvqa.config import Precision
from relvqa.data.batching.batch import Batch, Labels
from relvqa.data.loading.loader import BatchLoader
from relvqa.evaluation.microbatches import (
    MAX_UNPLANNED_PAIRS,
    MICROBATCH_FRACTION,
    AllocationTracker,
    MemoryFootprint,
    MicrobatchPlanner,
    describe_question,
    fit_planner,
)
from relvqa.tasks.losses import ModelWithLoss
from relvqa.utils.devices import create_autocast, is_out_of_memory
from relvqa.utils.errors import InputError

_WORKING_COPIES = 2.5  # of the largest tensor, which a forward pass may hold without saving them for backward
_MAX_QUESTION_FRACTION = 0.7  # of the memory, for a single question


def plan_training(
    network: ModelWithLoss, loader: BatchLoader, batch_size: int, precision: Precision, memory_bytes: int
) -> MicrobatchPlanner | None:
    """Return None if any `batch_size` questions fit together. Reject a question that does not fit alone."""
    if min(batch_size, len(loader)) * int(loader.node_counts.max()) ** 2 <= MAX_UNPLANNED_PAIRS:
        return None

    def measure_footprint(batch: Batch, labels: Labels) -> MemoryFootprint:
        saved_storages = set()

        def record_storage(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                saved_storages.add(tensor.untyped_storage())
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor)
        autocast = create_autocast(precision, loader.source.device)
        with preserve_buffers(network), autocast, AllocationTracker() as tracker, hooks:
            network.train()(batch, labels)
        return MemoryFootprint(sum(storage.nbytes() for storage in saved_storages), tracker.sizes)

    def estimate_peak(saved_bytes: np.ndarray, largest_bytes: np.ndarray) -> np.ndarray:
        """The backward pass allocates up to `saved_bytes` more."""
        return saved_bytes + np.maximum(saved_bytes, _WORKING_COPIES * largest_bytes)

    budget = MICROBATCH_FRACTION[loader.source.device.type] * memory_bytes
    planner = fit_planner(loader, np.arange(len(loader)), measure_footprint, estimate_peak, budget)
    costs = planner.get_costs()
    if costs.max() > (max_bytes := _MAX_QUESTION_FRACTION * memory_bytes):
        raise InputError(
            f"training on {describe_question(loader, int(costs.argmax()))}, would take about "
            f"{costs.max() / 2**30:.1f} GiB; the limit is {max_bytes / 2**30:.1f} GiB. "
            "Keep fewer of its regions, or use a sparser graph or a smaller model"
        )
    return planner


@contextmanager
def preserve_buffers(network: ModelWithLoss) -> Iterator[None]:
    """Restore the buffers afterwards, since batch normalization updates its statistics in training mode."""
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    yield
    with torch.no_grad():
        for name, buffer in network.named_buffers():
            buffer.copy_(buffers[name])


@contextmanager
def translate_oom_error() -> Iterator[None]:
    """Re-raise an out-of-memory error as an `InputError` that suggests `--accumulate`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            hint = "split it with --accumulate N, or keep fewer regions of each image"
            raise InputError(f"there is not enough memory for a step; {hint}") from error
        raise
