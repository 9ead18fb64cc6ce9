"""Time each CPU fast path of `relvqa.nn` against its plain form: `python benchmarks/kernels.py`.

A time is the median of a forward and backward pass, in milliseconds. Weight casting, fused linear layers, cuDNN's
recurrence and fused attention run only on a GPU, and are not timed.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import cycle, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relvqa import nn
from relvqa.nn.fast import plain
from relvqa.nn.fusion import FactorizedBilinear
from relvqa.nn.fusion.bilinear import power_normalize
from relvqa.utils.devices import enable_fast_settings
from relvqa.utils.packing import Segments, Sequences

_MIN_SECONDS = 0.3
_MIN_REPEATS = 3
_NUM_RELATIONS = 12

Forward = Callable[[], Tensor]


class Size(NamedTuple):
    batch_size: int
    channels: int
    heads: int
    factors: int


SIZES = {"small": Size(32, 128, 4, 3), "paper": Size(32, 1024, 16, 5)}


def sample_segments(size: Size, low: int = 10, high: int = 60) -> Segments:
    return Segments.from_counts(np.random.default_rng(0).integers(low, high, size.batch_size))


def sample_rows(segments: Segments, channels: int) -> Tensor:
    return torch.randn(len(segments.batch), channels, requires_grad=True)


def build_linear(size: Size) -> Forward:
    layer = nn.Linear(size.channels, size.channels)
    x = sample_rows(sample_segments(size), size.channels)
    return lambda: layer(x)


def build_weight_norm(size: Size) -> Forward:
    layer = nn.Linear(size.channels, size.channels, weight_norm=True)
    question = torch.randn(size.batch_size, size.channels, requires_grad=True)
    return lambda: layer(question)


def build_bf16_linear(size: Size) -> Forward:
    """The row count differs between calls, as it does between batches."""
    layer = nn.Linear(size.channels, size.channels)
    x = sample_rows(sample_segments(size), size.channels).detach()
    row_counts = cycle((len(x) - np.random.default_rng(0).permutation(128)).tolist())
    return torch.autocast("cpu", torch.bfloat16)(lambda: layer(x[: next(row_counts)]))


def build_recurrence(size: Size) -> Forward:
    layer = nn.Recurrent(size.channels, size.channels)
    sequences = Sequences.from_segments(sample_segments(size, 3, 15))
    x = sample_rows(sequences.segments, size.channels)
    return lambda: layer(x, sequences)


def build_box_bias(size: Size) -> Forward:
    layer = nn.BoxBias(size.heads)
    nodes = sample_segments(size)
    corner = 300 * torch.rand(len(nodes.batch), 2)
    box = torch.cat([corner, corner + 200 * torch.rand_like(corner)], dim=1)
    return lambda: layer(box, nn.CompleteGraph(nodes, nodes))


def build_contraction(size: Size) -> Forward:
    """At the small size, `should_contract` is false and both forms run the same product."""
    layer = FactorizedBilinear(size.channels, size.channels, size.channels, size.factors)
    nodes = sample_segments(size)
    x = sample_rows(nodes, size.channels).detach()
    question = torch.randn(size.batch_size, size.channels)
    return lambda: layer(x, question, nodes)[0]


def build_signed_root(size: Size) -> Forward:
    x = sample_rows(sample_segments(size), size.channels)
    return lambda: power_normalize(x)


def build_dropout(size: Size) -> Forward:
    layer = nn.Dropout(0.2)
    x = sample_rows(sample_segments(size), size.channels)
    return lambda: layer(x)


def build_block_attention(size: Size) -> Forward:
    layer = nn.GraphHeads(size.heads)
    nodes = sample_segments(size)
    x = sample_rows(nodes, size.channels)
    return lambda: layer(x, x, x, nn.CompleteGraph(nodes, nodes))


def build_counted_attention(size: Size) -> Forward:
    """One pair in eight has an edge."""
    layer = nn.GraphHeads(size.heads, num_relations=_NUM_RELATIONS, channels=size.channels)
    nodes = sample_segments(size)
    x = sample_rows(nodes, size.channels)
    edge_index = nodes.list_pairs()[:, ::8]
    edge_type = torch.randint(_NUM_RELATIONS, edge_index.shape[1:])
    return lambda: layer(x, x, x, nn.LabelledGraph(nodes, edge_index, edge_type, directed=False))


CASES = {
    "matmul: float32": build_linear,
    "matmul: weight norm": build_weight_norm,
    "matmul: bf16, varying rows": build_bf16_linear,
    "recurrence": build_recurrence,
    "box_sinusoids": build_box_bias,
    "contraction": build_contraction,
    "signed_root": build_signed_root,
    "dropout": build_dropout,
    "block_attention": build_block_attention,
    "counted_attention": build_counted_attention,
}


def measure_milliseconds(forward: Forward) -> float:
    """Return the median time of `forward` and its backward pass, after one warm-up call."""
    durations: list[float] = []
    while len(durations) <= _MIN_REPEATS or sum(durations[1:]) < _MIN_SECONDS:
        start = time.perf_counter()
        out = forward()
        out.backward(torch.ones_like(out))
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[1:])


def main() -> None:
    print("| Fast path | Size | Plain (ms) | Fast (ms) | Speedup |\n|---|---|--:|--:|--:|")
    for case, size in product(CASES, SIZES):
        times = []
        for form in (plain, nullcontext):
            torch.manual_seed(0)
            with form():
                times.append(measure_milliseconds(CASES[case](SIZES[size])))
        print(f"| {case} | {size} | {times[0]:.2f} | {times[1]:.2f} | {times[0] / times[1]:.2f} |", flush=True)


if __name__ == "__main__":
    with enable_fast_settings():  # as in training
        main()
