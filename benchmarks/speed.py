"""Training and evaluation as users run them, on batches that differ as real ones do, as Markdown tables.

python benchmarks/speed.py [command] [models] [scaling] [precision] [loader] [layers] [--precision 32|bf16]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from layers import print_layer_times
from synthetic import ANSWERS, write_vqa
from timing import (
    measure_matmul_rate,
    measure_reference_time,
    measure_seconds,
    monitor_process,
    print_row,
    run_in_subprocess,
)
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.training.launch import launch_fabric
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.training.step_selection import create_training_step
from relvqa.training.trainer import LOG_STEPS
from relvqa.utils.console import console
from relvqa.utils.devices import choose_device, choose_precision, enable_fast_settings

MAIN = "regat implicit butd", "regat spatial butd", "regat semantic butd", "mcan"
OTHERS = [
    "regat implicit ban",
    "regat implicit mutan",
    *(n for n in relvqa.list_models() if n not in ("regat", "mcan")),
]
BATCH = 64
TIMED_STEPS = 100  # after a warm-up of `LOG_STEPS`


@dataclass
class Bench:
    scratch: Path
    precision: str
    reference_seconds: float
    cases: list[str]  # in place of a section's own, if any
    steps: int

    def get_data_directory(self, regions: int | None = None, images: int = 2048) -> Path:
        """With None, adaptive regions. An epoch is long enough for the command's steps."""
        directory = self.scratch / f"data-{regions}-{images}"
        if not directory.exists():
            questions = max(ANSWERS, BATCH * (LOG_STEPS + self.steps))
            write_vqa(directory, images, questions, regions, val_images=max(1, images // 20))
        return directory


def parse_case(case: str) -> dict[str, str]:
    return dict(zip(("model", "graph", "fusion"), case.split(), strict=False))


def format_flags(case: str) -> list[str]:
    return [word for name, value in parse_case(case).items() for word in (f"--{name}", value)]


def run_command(*arguments: object) -> str:
    words = [sys.executable, "-m", "relvqa", *map(str, arguments)]
    finished = subprocess.run(words, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return finished.stdout


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_last_metrics(run: Path) -> dict[str, Any]:
    return read_metrics(run)[-1]


def time_steps(settings: dict[str, Any], warm_up: int, timed: int, repeated: bool = False) -> dict[str, Any]:
    """The trainer's own step, loading included. A `repeated` batch is the one of most usual size among fifty."""
    console.quiet = True
    device = choose_device()
    setup = prepare_training(resolve_config(relvqa.Config(**{"batch_size": BATCH} | settings)), device)
    loader = setup.train_loader
    recipe = setup.record.recipe
    step = create_training_step(launch_fabric(device, 1, 1, False), setup)
    setup.network.eval().model.start_epoch(loader)
    setup.network.train()
    random = np.random.default_rng(0)
    plan = [random.choice(len(loader), recipe.batch_size, replace=False) for _ in range(max(50, warm_up + timed))]
    if repeated:
        mean_total = recipe.batch_size * loader.node_counts.mean()
        plan = list(repeat(min(plan, key=lambda rows: abs(loader.node_counts[rows].sum() - mean_total)), len(plan)))
    plan = plan[: warm_up + timed]

    batches = step.load_batches(plan)
    with enable_fast_settings():
        for index, rows in enumerate(plan):
            if index == warm_up:
                start = time.perf_counter()
            loss = step.backward(batches, rows)
            step.update(1e-4)
        float(loss)  # waits for a GPU
    return {"seconds": (time.perf_counter() - start) / timed, "parameters": setup.network.model.count_parameters()}


def time_evaluation(run: Path) -> dict[str, Any]:
    model = relvqa.load(run)
    questions = relvqa.evaluate(model)["questions"]
    return {"seconds": measure_seconds(lambda: relvqa.evaluate(model), repeats=1, warm_up=False) * BATCH / questions}


def time_command(bench: Bench, case: str) -> dict[str, Any]:
    """Seconds for a batch in `relvqa train`, after its warm-up, and its private memory."""
    run = bench.scratch / case
    flags = "--batch-size", BATCH, "--max-steps", LOG_STEPS + bench.steps, "--precision", bench.precision
    usage = monitor_process(
        "-m", "relvqa", "train", "--data", bench.get_data_directory(), "--out", run, *flags, *format_flags(case)
    )
    windows = read_metrics(run)[1:]
    return {
        "seconds": float(np.mean([BATCH / window["questions_per_second"] for window in windows])),
        "wait": float(np.mean([window["data_wait"] for window in windows])),
        "memory": usage.typical_megabytes(),
        "run": run,
    }


def print_command_times(bench: Bench) -> None:
    names = "Train (s)", "Reference times", "Over one repeated batch", "Waiting for data", "Private MB", "Evaluate (s)"
    print_row("Command", *names, header=True)
    for case in bench.cases or MAIN:
        result = time_command(bench, case)
        settings = parse_case(case) | {"data": bench.get_data_directory(), "precision": bench.precision}
        repeated = run_in_subprocess(time_steps, settings, 3, 20, True)["seconds"]
        evaluation = run_in_subprocess(time_evaluation, result["run"])["seconds"]
        ratios = f"{result['seconds'] / bench.reference_seconds:.2f}", f"{result['seconds'] / repeated:.2f}x"
        memory = " to ".join(map(str, result["memory"]))
        print_row(case, f"{result['seconds']:.3f}", *ratios, f"{result['wait']:.1%}", memory, f"{evaluation:.3f}")


def _print_step_times(bench: Bench, cases: Iterator[tuple[str, int | None, int]], warm_up: int, timed: int) -> None:
    print_row("Step", "Regions", "Batch", "Parameters (M)", "Seconds", "Reference times", "Peak MB", header=True)
    for case, regions, batch_size in cases:
        data = bench.get_data_directory(regions, 16 if (regions or 0) > 100 else 512)
        settings = parse_case(case) | {"data": data, "precision": bench.precision, "batch_size": batch_size}
        result = run_in_subprocess(time_steps, settings, warm_up, timed)
        times = f"{result['seconds']:.2f}", f"{result['seconds'] / bench.reference_seconds:.2f}"
        print_row(
            case,
            regions or "adaptive",
            batch_size,
            f"{result['parameters'] / 1e6:.1f}",
            *times,
            result["peak"] >> 20,
        )


def print_model_times(bench: Bench) -> None:
    _print_step_times(bench, ((case, None, BATCH) for case in bench.cases or OTHERS), 3, 5)


def print_scaling_times(bench: Bench) -> None:
    shapes = (1, 1), (10, 512), (1000, 1)
    cases = bench.cases or ("regat implicit butd", "regat spatial butd", "mcan")
    _print_step_times(bench, ((case, *shape) for case in cases for shape in shapes), 1, 2)


def print_precision_times(bench: Bench) -> None:
    """What `--precision auto` chooses between."""
    print_row("Step", "Size", "float32 (s)", "bf16 (s)", header=True)
    for case in bench.cases or ("regat implicit butd", "mcan", "multigraph"):
        for size, warm_up, timed in (("small", 20, 30), ("paper", 3, 5)):
            settings = parse_case(case) | {"data": bench.get_data_directory(images=512), "size": size}
            times = (
                run_in_subprocess(time_steps, settings | {"precision": name}, warm_up, timed) for name in ("32", "bf16")
            )
            print_row(case, size, *(f"{result['seconds']:.3f}" for result in times))


def print_loader_times(bench: Bench) -> None:
    """Batches alone: from `VQADataset` with PyG's loader, and from the trainer's."""
    print_row("Graph", "Regions", "PyG's loader (ms)", "The trainer's (ms)", header=True)
    for graph, regions in (
        ("spatial", 10),
        ("implicit", None),
        ("spatial", None),
        ("semantic", None),
        ("spatial", 100),
    ):
        dataset = relvqa.VQADataset(bench.get_data_directory(regions, 512), graph=graph)
        plan = np.random.default_rng(0).permutation(len(dataset))[: 20 * BATCH].reshape(20, BATCH)
        pyg_time = measure_seconds(
            lambda dataset=dataset, plan=plan: _consume_batches(DataLoader(dataset, batch_sampler=plan.tolist()))
        )
        trainer_time = measure_seconds(
            lambda dataset=dataset, plan=plan: _consume_batches(dataset.loader.iterate_batches(plan))
        )
        print_row(
            graph,
            regions or "adaptive",
            *(f"{1000 * total / len(plan):.1f}" for total in (pyg_time, trainer_time)),
        )


def _consume_batches(batches: Any) -> None:
    for _ in batches:
        pass


SECTIONS = {
    "command": print_command_times,
    "models": print_model_times,
    "scaling": print_scaling_times,
    "precision": print_precision_times,
    "loader": print_loader_times,
    "layers": print_layer_times,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--precision", choices=["auto", "32", "bf16"], default="auto")
    parser.add_argument("--cases", nargs="+", default=[], help="each a model, and optionally a graph and a fusion")
    parser.add_argument("--steps", type=int, default=TIMED_STEPS, help="how many the command times")
    options = parser.parse_args()
    device = choose_device()
    chosen = choose_precision(options.precision, device)
    rate = measure_matmul_rate(device.type, torch.bfloat16 if chosen == "bf16" else torch.float32)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            Path(scratch), options.precision, measure_reference_time(device.type), options.cases, options.steps
        )
        print(f"{hardware}, torch {torch.__version__}, precision {chosen}")
        print(f"Reference time {bench.reference_seconds:.3f} s; matrix products {rate / 1e9:.0f} GFLOP/s")
        for section in options.sections or SECTIONS:
            SECTIONS[section](bench)


if __name__ == "__main__":
    main()
