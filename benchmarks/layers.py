"""The relation layers and the spatial builder by themselves, on PyG batches. `speed.py layers` runs this."""

import time
from collections.abc import Callable
from itertools import cycle
from timeit import timeit
from typing import Any

import numpy as np
import torch
from synthetic import SIZE, random_boxes, region_counts
from timing import measure_seconds, print_row, run_in_subprocess
from torch_geometric.data import Batch, Data
from torch_geometric.nn import TransformerConv

import relvqa.nn
from relvqa.graphs import ImplicitGraph, SpatialGraph
from relvqa.nn import ImplicitRelationConv
from relvqa.utils.devices import choose_device

LAYERS = "TransformerConv", "ImplicitRelationConv", "ExplicitRelationConv", "GatedRelationConv"
_EDGE_CHANNELS = 64
_TYPES = 12


def _make_images(counts: np.ndarray, channels: int) -> Batch:
    random = np.random.default_rng(2)
    size = torch.tensor([SIZE])
    boxes = (torch.from_numpy(random_boxes(count, random)) for count in counts)
    return Batch.from_data_list([Data(x=torch.randn(len(box), channels), box=box, image_size=size) for box in boxes])


def _make_arguments(name: str, counts: np.ndarray, channels: int) -> tuple[torch.Tensor, ...]:
    batch = ImplicitGraph()(_make_images(counts, channels).to(choose_device()))
    x = batch.x.requires_grad_()
    question = x.new_ones(len(counts), channels).normal_()
    if name == "TransformerConv":
        return x, batch.edge_index, x.new_ones(batch.num_edges, _EDGE_CHANNELS).normal_()
    if name == "ImplicitRelationConv":
        return x, batch.box, question, batch.batch
    types = batch.edge_type * torch.randint_like(batch.edge_type, 1, _TYPES)
    return x, batch.edge_index, types, question, batch.batch


def _build_step(name: str, channels: int, heads: int, regions: int | None, images: int) -> Callable[[], None]:
    """Forward and backward in float32, on the complete graphs of three differing batches."""
    widths = channels, channels // heads
    if name == "TransformerConv":
        conv = TransformerConv(*widths, heads, edge_dim=_EDGE_CHANNELS)
    elif name == "ImplicitRelationConv":
        conv = ImplicitRelationConv(*widths, channels, heads)
    else:
        conv = getattr(relvqa.nn, name)(*widths, channels, _TYPES, heads)
    conv.to(choose_device())
    random = np.random.default_rng(1)
    batches = cycle([_make_arguments(name, region_counts(images, regions, random), channels) for _ in range(3)])

    def run_step() -> None:
        conv.zero_grad()
        conv(*next(batches)).square().sum().backward()

    return run_step


def time_layer(name: str, *sizes: Any) -> dict[str, Any]:
    return {"seconds": measure_seconds(_build_step(name, *sizes))}


def measure_cpu_ratios(*sizes: Any, rounds: int = 40) -> np.ndarray:
    """Each layer's median CPU time over `TransformerConv`'s. The layers alternate, so the machine's load cancels."""
    steps = [_build_step(name, *sizes) for name in LAYERS]
    seconds = np.array([[timeit(step, timer=time.process_time, number=3) for step in steps] for _ in range(rounds)])
    return np.median(seconds[:, 1:] / seconds[:, :1], axis=0)


def print_layer_times(_: object) -> None:
    print_row("Width", "Regions", "Images", *(f"{name} (ms, MB)" for name in LAYERS), header=True)
    for channels, heads, regions, images in (
        (128, 4, None, 64),
        (1024, 16, None, 64),
        (128, 4, 500, 1),
    ):
        measurement = [run_in_subprocess(time_layer, name, channels, heads, regions, images) for name in LAYERS]
        cells = (f"{1000 * row['seconds']:.1f}, {row['peak'] >> 20}" for row in measurement)
        print_row(channels, regions or "adaptive", images, *cells)

    print_row("Regions", "Images", *(f"{name} / TransformerConv" for name in LAYERS[1:]), header=True)
    for regions, images in ((5, 1), (8, 8), (16, 4), (8, 32)):
        print_row(regions, images, *(f"{ratio:.2f}" for ratio in measure_cpu_ratios(128, 4, regions, images)))

    print_row("SpatialGraph, boxes", "Images", "Microseconds an image", header=True)
    for regions, images in ((36, 1), (36, 64), (36, 512), (1000, 1)):
        batch = _make_images(np.full(images, regions), 1).to(choose_device())
        print_row(regions, images, f"{measure_seconds(lambda batch=batch: SpatialGraph()(batch)) / images * 1e6:.0f}")
