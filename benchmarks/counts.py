"""One bf16 training step at the paper's size on the simulated GPU: its operations, bytes moved and peak memory.

python benchmarks/counts.py ["regat spatial butd" mcan ...] [--batch-size 256] [--largest 500] [--lines 20]

These are counts, not timings. They need no GPU, and only shapes are computed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import simulated_cuda.install  # noqa: F401

# isort: split
import numpy as np
import torch
from batches import synthetic_loader
from simulated_cuda.counter import Counts
from simulated_cuda.tensor import CUDA, state
from synthetic import ANSWERS, CHANNELS, region_counts
from timing import print_row

import relvqa
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.training.optim.optimizer import ClippedOptimizer
from relvqa.utils.console import console
from relvqa.utils.devices import create_autocast

CASES = "regat implicit butd", "regat spatial butd", "regat semantic butd", "mcan", "multigraph"


def count_step(case: str, regions: np.ndarray) -> Counts:
    """The second step, on images with the given numbers of regions, whose features are already on the device."""
    name, graph, fusion = [*case.split(), None, None][:3]
    model = relvqa.create_model(name, graph=graph, fusion=fusion)
    network = ModelWithLoss(model, Objective(model.recipe, model, ANSWERS, 1)).to(CUDA)
    optimizer = ClippedOptimizer(network, model.recipe)
    with tempfile.TemporaryDirectory() as directory:
        loader = synthetic_loader(Path(directory), graph or model.default_graph, regions, CUDA)
        features = torch.empty(int(regions.sum()), CHANNELS, dtype=torch.bfloat16, device=CUDA)
        loader.source.resident[loader.source.regions] = features
        with Counts() as counts:
            for _ in range(2):
                counts.restart()
                state.waits.clear()
                batch, labels = loader.load_batch(np.arange(len(regions)))
                with create_autocast("bf16", CUDA):
                    loss = network(batch, labels)
                loss.backward()
                optimizer.step(1e-4)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="each a model, and optionally a graph and a fusion")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--largest", type=int, help="give one image this many regions")
    parser.add_argument("--lines", type=int, default=0, help="also list this many of the costliest source lines")
    options = parser.parse_args()
    console.quiet = True
    state.backing = "meta"
    regions = region_counts(options.batch_size, None, np.random.default_rng(1))
    if options.largest:
        regions[0] = options.largest

    print_row("Step", "Operations", "GB moved", "Peak GiB", "Waits for the device", header=True)
    for case in options.cases:
        counts = count_step(case, regions)
        moved = f"{counts.bytes.total() / 1e9:.1f}"
        print_row(case, counts.operations.total(), moved, f"{counts.peak / 2**30:.1f}", state.waits.total())
        costliest = counts.bytes.most_common(options.lines) + counts.operations.most_common(options.lines)
        for line in sorted({line for line, _ in costliest}):
            print_row(f"- {line}", counts.operations[line], f"{counts.bytes[line] / 1e9:.2f}", "", "")


if __name__ == "__main__":
    main()
