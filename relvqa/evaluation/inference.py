"""Batched forward passes within the available memory. A `plan` is a list of batches, each an array of row indices."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, starmap

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from relvqa.config import Precision
from relvqa.data.batching.batch import Batch, Labels
from relvqa.data.loading.capture import CapturedBatchFunction
from relvqa.data.loading.layout import BatchLayout
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.order import plan_evaluation_batches, plan_training_batches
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
from relvqa.utils.console import track_progress
from relvqa.utils.devices import create_autocast, get_free_bytes, is_out_of_memory
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import compute_offsets

_MAX_BATCH_SIZE = 1024
_CPU_REGIONS_PER_BATCH = 8192  # with fewer, the per-call overhead dominates


def plan_evaluation(loader: BatchLoader) -> list[np.ndarray]:
    counts = loader.source.regions.counts
    batch_size = _MAX_BATCH_SIZE
    if loader.source.device.type == "cpu":
        batch_size = int(np.clip(_CPU_REGIONS_PER_BATCH / counts.mean(), _MAX_BATCH_SIZE // 4, _MAX_BATCH_SIZE))
    return list(plan_evaluation_batches(loader.images, counts, batch_size))


def map_batches(
    compute: Callable[[Batch], Sequence[Tensor]], loader: BatchLoader, precision: Precision, plan: Sequence[np.ndarray]
) -> Iterator[Sequence[Tensor]]:
    """Yield the matrices that `compute` returns for each batch of `plan`, using micro-batches if memory requires."""

    def run_forward(batch: Batch) -> Sequence[Tensor]:
        with torch.no_grad(), create_autocast(precision, loader.source.device):
            return compute(batch)

    def run_or_split(rows: np.ndarray, batch: Batch) -> Sequence[Tensor]:
        """Split a batch that runs out of memory in two, recursively."""
        try:
            return run_forward(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(rows) == 1:
            raise _make_memory_error(loader, int(rows[0]))
        halves = ((half, loader.load_batch(half, share_images=True)[0]) for half in np.array_split(rows, 2))
        return _concatenate_outputs(list(starmap(run_or_split, halves)))

    planner = _plan_inference(run_forward, loader, plan)
    groups = [[rows] if planner is None else planner.split_batch(rows) for rows in plan]
    batches = loader.iterate_batches(chain.from_iterable(groups), share_images=True)
    for rows, microbatches in zip(plan, groups, strict=True):
        outputs = [run_or_split(microbatch, next(batches)[0]) for microbatch in microbatches]
        if len(outputs) == 1:
            yield outputs[0]
        else:
            order = np.argsort(np.concatenate(microbatches))[np.argsort(np.argsort(rows))]
            yield [matrix[order] for matrix in _concatenate_outputs(outputs)]


def _plan_inference(
    run_forward: Callable[[Batch], object], loader: BatchLoader, plan: Sequence[np.ndarray]
) -> MicrobatchPlanner | None:
    """Return None if no batch of `plan` needs splitting. Raise `InputError` if a single question exceeds memory."""
    pair_counts = np.square(loader.node_counts.astype(np.int64))
    if all(pair_counts[rows].sum() <= MAX_UNPLANNED_PAIRS for rows in plan):
        return None

    def measure_footprint(batch: Batch, _: Labels) -> MemoryFootprint:
        with AllocationTracker() as tracker:
            run_forward(batch)
        return MemoryFootprint(tracker.peak_bytes, tracker.sizes)

    device = loader.source.device
    memory_bytes = get_free_bytes(device)
    budget = MICROBATCH_FRACTION[device.type] * memory_bytes
    if device.type == "cpu" and torch.distributed.is_available() and torch.distributed.is_initialized():
        budget /= torch.distributed.get_world_size()  # the processes may share one machine
    rows = np.concatenate(plan)
    try:
        # An operator may hold one more copy of the largest tensor internally.
        planner = fit_planner(loader, rows, measure_footprint, np.add, budget)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _make_memory_error(loader, int(rows[pair_counts[rows].argmax()])) from error
        raise
    costs = planner.get_costs(rows)
    if costs.max() > memory_bytes:
        raise _make_memory_error(loader, int(rows[costs.argmax()]))
    return planner


def _make_memory_error(loader: BatchLoader, row: int) -> InputError:
    return InputError(
        f"{loader.questions.source}: there is not enough memory to answer about {describe_question(loader, row)}; "
        "keep fewer of its regions, or use a machine with more memory"
    )


def _concatenate_outputs(outputs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [_concatenate_padded(parts) for parts in zip(*outputs, strict=True)]


def _concatenate_padded(parts: Sequence[Tensor]) -> Tensor:
    columns = max(part.shape[1] for part in parts)  # questions differ in their number of choices
    return torch.cat([pad(part, (0, columns - part.shape[1]), value=-1) for part in parts])


def predict_probabilities(
    network: ModelWithLoss, loader: BatchLoader, precision: Precision, plan: Sequence[np.ndarray]
) -> Iterator[Tensor]:
    """Yield probabilities [rows, answers] for each batch of `plan`."""
    network.eval()
    return (
        scores
        for (scores,) in map_batches(lambda batch: [network.predict_probabilities(batch)], loader, precision, plan)
    )


def select_best_answers(
    scores: Iterator[Tensor], plan: Sequence[np.ndarray], loader: BatchLoader
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the score of each question's best answer; -1 and 0 for questions outside `plan`."""
    # Preallocated: a small tensor kept per batch would fragment the heap, and prevent the reuse of freed scores.
    bounds = compute_offsets([len(rows) for rows in plan]).tolist()
    indices = torch.empty(bounds[-1], dtype=torch.int64, device=loader.source.device)
    values = torch.empty(bounds[-1], device=loader.source.device)
    for (start, stop), batch in zip(pairwise(bounds), track_progress(scores, "Answering", len(plan)), strict=True):
        values[start:stop], indices[start:stop] = batch.max(1)
    if not values.isfinite().all():
        raise InputError("the model's answer scores are not finite; if it is training, try a lower --lr")

    answer_indices = np.full(len(loader), -1)
    confidence = np.zeros(len(loader), np.float32)
    if plan:
        rows = np.concatenate(plan)
        answer_indices[rows] = indices.cpu().numpy()
        confidence[rows] = values.cpu().numpy()
    return answer_indices, confidence


def _replay_probabilities(
    network: ModelWithLoss, loader: BatchLoader, precision: Precision, plan: Sequence[np.ndarray], layout: BatchLayout
) -> Iterator[Tensor]:
    """As `predict_probabilities`, by a CUDA graph. Each result is overwritten by the next."""

    def run_forward(batch: Batch, _: Labels) -> Tensor:
        with torch.no_grad(), create_autocast(precision, loader.source.device):
            return network.predict_probabilities(batch)

    network.eval()
    captured_forward = CapturedBatchFunction(run_forward, loader)
    for rows, transfer in zip(plan, loader.iterate_transfers(plan, layout=layout), strict=True):
        if transfer.host_value.batch.is_padded:
            yield captured_forward(transfer)[: len(rows)]
        else:
            yield from predict_probabilities(network, loader, precision, [rows])


def predict_answers(
    network: ModelWithLoss,
    loader: BatchLoader,
    precision: Precision,
    batch_slice: slice = slice(None),
    layout: BatchLayout | None = None,
) -> np.ndarray:
    """With a `layout`, the forward pass is a CUDA graph, unless the questions have choices."""
    if layout is None or loader.choices is not None:
        plan = plan_evaluation(loader)[batch_slice]
        scores = predict_probabilities(network, loader, precision, plan)
    else:  # a layout fits random batches, and not those that are sorted by size
        plan = plan_training_batches(len(loader), layout.batch_size, seed=0, epoch=0)[batch_slice]
        scores = _replay_probabilities(network, loader, precision, plan, layout)
    return select_best_answers(scores, plan, loader)[0]
