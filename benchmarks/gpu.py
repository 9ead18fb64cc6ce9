"""The training loop on differing batches, beside plain padded PyTorch on the same device. `gpu.sh` runs it.

Each measurement has a process. They all warm up at once, since compiling is slow, and are then timed one at a time.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from padded import PaddedMCAN, PaddedReGAT
from synthetic import ANSWERS, CHANNELS, WORDS, question_lengths, random_boxes, region_counts, write_vqa
from timing import measure_seconds, print_row

import relvqa
from relvqa.training.trainer import Trainer
from relvqa.utils.console import console
from relvqa.utils.devices import choose_device, create_autocast, enable_fast_settings

CASES = "regat implicit butd", "regat spatial butd", "regat semantic butd", "mcan"
BASELINES = {"regat implicit butd": PaddedReGAT, "mcan": PaddedMCAN}
MODES = {"--eager": {"eager": True}, "default": {}, "--compile": {"compile": True}}
_QUESTIONS_PER_IMAGE = 20
_BASELINE_STEPS = 10


def wait_for_turn(parent: Connection) -> None:
    parent.send("ready")
    parent.recv()


def time_padded_baseline(parent: Connection, case: str, batch_size: int, device: torch.device, compiled: bool) -> None:
    """Steps on one batch that is already on the device, padded to its largest image."""
    random = np.random.default_rng(1)
    counts = region_counts(batch_size, None, random)
    lengths = question_lengths(batch_size, random)
    arrays = (
        random.random((batch_size, counts.max(), CHANNELS), np.float32),
        random_boxes(batch_size * counts.max(), random).reshape(batch_size, -1, 4),
        np.arange(counts.max()) >= counts[:, None],
        random.integers(WORDS, size=(batch_size, 14)),
        np.arange(14) >= lengths[:, None],
    )
    inputs = [torch.from_numpy(array).to(device) for array in arrays]
    targets = torch.eye(batch_size, ANSWERS, device=device)
    model = BASELINES[case](WORDS, ANSWERS).to(device)
    parameters = list(model.parameters())
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True) if case == "mcan" else torch.optim.Adamax(parameters)

    def run_steps() -> torch.Tensor:
        for _ in range(_BASELINE_STEPS):
            with create_autocast("auto", device):
                loss = torch.nn.functional.binary_cross_entropy_with_logits(forward(*inputs), targets) * ANSWERS
            optimizer.zero_grad()
            loss.backward()
            if case != "mcan":
                torch.nn.utils.clip_grad_norm_(parameters, 0.25)
            optimizer.step()
        return loss.detach()

    with enable_fast_settings():
        measure_seconds(run_steps, repeats=1)
        wait_for_turn(parent)
        parent.send((_BASELINE_STEPS * batch_size / measure_seconds(run_steps), 0.0, run_steps().item()))
        parent.recv()
        wait_for_turn(parent)


def time_training(parent: Connection, settings: dict[str, Any], profile_file: Path | None) -> None:
    """Send the medians of the second epoch's log, without its first row, in which the step is captured again."""

    def fit(trainer: Trainer) -> None:
        trainer.stop_requests = []
        trainer._train_epoch(0)
        wait_for_turn(parent)
        first_row = len(trainer.metrics) + 1
        trainer._train_epoch(1)
        rows = trainer.metrics[first_row:] or trainer.metrics[-1:]
        keys = "questions_per_second", "data_wait", "loss"
        parent.send([statistics.median(row[key] for row in rows) for key in keys])
        parent.recv()
        if profile_file is not None:
            write_profile(trainer, profile_file)
        wait_for_turn(parent)  # until it is killed, so that its exit does not disturb the next measurement

    console.quiet = True
    with patch.object(Trainer, "fit", fit):
        relvqa.train(**settings)


def write_profile(trainer: Trainer, path: Path) -> None:
    """Write the microseconds of each kernel of one step, in order."""
    step = trainer.training_step
    plan = [np.arange(trainer.recipe.batch_size)] * 3
    batches = step.load_batches(plan)
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile:
        for rows in plan:
            step.backward(batches, rows)
            step.update(0.0)
            torch.cuda.synchronize()
            profile.step()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.time_range.start)
    path.write_text("".join(f"{kernel.device_time:8.1f} {kernel.name}\n" for kernel in kernels))


def start_measurement(function: Callable[..., None], *arguments: object) -> Connection:
    context = multiprocessing.get_context("spawn")
    parent, child = context.Pipe()
    context.Process(target=function, args=(child, *arguments)).start()
    child.close()
    return parent


def start_measurements(options: argparse.Namespace, scratch: Path) -> dict[tuple[str, str], Connection]:
    question_count = options.steps * options.batch_size
    semantic = any("semantic" in case for case in options.cases)
    data = write_vqa(scratch / "data", question_count // _QUESTIONS_PER_IMAGE + 1, question_count, None, 4, semantic)
    measurements = {}
    for case in options.cases:
        for mode, flags in MODES.items():
            settings = dict(zip(("model", "graph", "fusion"), case.split(), strict=False)) | flags
            settings |= {"data": data, "device": options.device, "batch_size": options.batch_size, "size": options.size}
            settings["out"] = str(scratch / case / mode)
            profile_file = options.profile and options.profile / f"{case} {mode}.txt"
            measurements[case, f"relvqa, {mode}"] = start_measurement(time_training, settings, profile_file)
        if case in BASELINES:
            for name, compiled in (("padded PyTorch", False), ("padded PyTorch, torch.compile", True)):
                arguments = case, options.batch_size, choose_device(options.device), compiled
                measurements[case, name] = start_measurement(time_padded_baseline, *arguments)
    return measurements


def print_measurements(measurements: dict[tuple[str, str], Connection]) -> int:
    """Return the number of measurements that failed."""
    for connection in measurements.values():
        with suppress(EOFError):  # a failure is reported below
            connection.recv()
    print_row("Model", "Run as", "Questions a second", "Waiting for data", "Loss", header=True)
    failure_count = 0
    for names, connection in measurements.items():
        try:
            connection.send("start")
            speed, wait, loss = connection.recv()
            print_row(*names, f"{speed:,.0f}", f"{wait:.0%}", f"{loss:.2f}")
            connection.send("profile")
            connection.recv()
        except (EOFError, ConnectionError):
            print_row(*names, "failed", "", "")
            failure_count += 1
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="each a model, and optionally a graph and a fusion")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200, help="in an epoch")
    parser.add_argument("--size", choices=["small", "paper"], default="paper")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--profile", type=Path, help="a directory for the time of each kernel")
    options = parser.parse_args()
    print("torch", torch.__version__, "on", torch.cuda.get_device_name() if options.device == "cuda" else "the CPU")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # A process raises EOFError if its connection is garbage-collected before it is killed.
            measurements = start_measurements(options, Path(scratch))
            failure_count = print_measurements(measurements)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
