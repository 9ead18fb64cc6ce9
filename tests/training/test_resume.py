"""A run survives a signal, a kill, a concurrent run and a diverging loss."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import TINY, have_same_weights

import relvqa
from relvqa.runs.directory import RunDirectory
from relvqa.training.optim.optimizer import ClippedOptimizer
from relvqa.training.signals import Interrupted
from relvqa.utils.errors import InputError

SETTINGS = TINY | {
    "graph": "spatial",
    "epochs": 3,
    "options": TINY["options"] | {"dropout": 0.2},
    "recipe": {"optimizer": "adamax"},
}


@pytest.fixture(scope="module")
def reference_run(demo, tmp_path_factory):
    return relvqa.train(data=demo, out=str(tmp_path_factory.mktemp("whole") / "run"), **SETTINGS)["run"]


def call_at_step(monkeypatch, step_count, action):
    step, calls = ClippedOptimizer.step, []

    def step_and_call(optimizer, *arguments):
        calls.append(step(optimizer, *arguments))
        if len(calls) == step_count:
            action(optimizer)

    monkeypatch.setattr(ClippedOptimizer, "step", step_and_call)


def interrupt_run(demo, monkeypatch, signal_number=signal.SIGINT, step=11):
    call_at_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal_number))
    with pytest.raises(Interrupted, match=f"Saved at step {step}.*--resume"):
        relvqa.train(data=demo, out="run", **SETTINGS)


@pytest.mark.parametrize(("signal_number", "step"), [(signal.SIGINT, 11), (signal.SIGTERM, 8)])
def test_a_signal_saves_first_and_resuming_is_exact(demo, reference_run, monkeypatch, signal_number, step):
    interrupt_run(demo, monkeypatch, signal_number, step)
    relvqa.train(out="run", resume=True)
    assert have_same_weights("run", reference_run)
    steps = [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert steps == sorted({8, 16, 24, step})


def train_until_killed(demo, die_in_save):
    if die_in_save:
        save = torch.save

        def save_half_and_die(state, file):
            save(state, file)
            if Path("run/checkpoint.pt").exists():
                file.truncate(file.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = save_half_and_die
    relvqa.train(data=demo, out="run", resume=True, save_every=0, **SETTINGS)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd cannot fork once it has threads for a GPU")
def test_kills_at_random_moments_change_no_bit(demo, reference_run):
    moments, exits = random.Random(0), []
    while not Path("run/result.json").exists():
        process = multiprocessing.get_context("fork").Process(target=train_until_killed, args=(demo, len(exits) < 2))
        process.start()
        process.join(60 if len(exits) < 2 else moments.uniform(0, 0.05 * len(exits)))
        process.kill()
        process.join()
        exits.append(process.exitcode)
        assert process.exitcode in (0, -signal.SIGKILL)
    assert exits[:3] == [-signal.SIGKILL] * 3 and have_same_weights("run", reference_run)


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint():
    run = RunDirectory("run")
    run.save_checkpoint({"step": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(InputError, match=r"checkpoint\.pt: cannot be written: File too large"):
            run.save_checkpoint({"step": 2, "network": torch.zeros(2**20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.load_checkpoint() == {"step": 1}


def train_with_cache(demo, out, barrier):
    barrier.wait()
    relvqa.train(data=demo, out=out, **TINY | {"graph": "semantic", "epochs": 1})


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd cannot fork once it has threads for a GPU")
def test_two_runs_can_build_one_cache_at_once(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / "cache"))
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    processes = [context.Process(target=train_with_cache, args=(demo, out, barrier)) for out in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0] and have_same_weights("a", "b")


def test_resuming_with_another_config_or_other_data_names_the_difference(demo, reference_run, tmp_path, monkeypatch):
    interrupt_run(demo, monkeypatch)
    with pytest.raises(InputError, match="--seed was 0 and is now 1"):
        relvqa.train(data=demo, out="run", resume=True, seed=1, **SETTINGS)
    with pytest.raises(InputError, match=r"--options.dropout was 0.2 and is now 0.0"):
        relvqa.train(data=demo, out="run", resume=True, **SETTINGS | {"options": TINY["options"]})
    moved = shutil.copytree(demo, tmp_path / "moved")
    original = (moved / "train.jsonl").read_text()
    (moved / "train.jsonl").write_text(original.replace('"answer": "man"', '"answer": "boy"', 1))
    with pytest.raises(InputError, match="training answers differ"):
        relvqa.train(data=moved, out="run", resume=True, **SETTINGS)
    (moved / "train.jsonl").write_text(original)
    relvqa.train(data=moved, out="run", resume=True, **SETTINGS)
    assert have_same_weights("run", reference_run)
    assert relvqa.load("run").record.config.data == str(moved)


def test_a_run_is_never_overwritten_nor_trained_twice_at_once(demo, reference_run, monkeypatch):
    with pytest.raises(InputError, match="holds a run already"):
        relvqa.train(data=demo, out=reference_run, **SETTINGS)
    with pytest.raises(InputError, match="not an empty directory"):
        relvqa.train(data=demo, out=str(demo), resume=True, **SETTINGS)
    call_at_step(monkeypatch, 2, lambda _: relvqa.train(out="run", resume=True))
    with pytest.raises(InputError, match="another process is training"):
        relvqa.train(data=demo, out="run", **SETTINGS)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(demo, reference_run, monkeypatch):
    call_at_step(monkeypatch, 11, lambda optimizer: optimizer.parameters[0].data.fill_(torch.nan))
    with pytest.raises(InputError, match=r"stopped being finite.*checkpoint.pt is the last good state"):
        relvqa.train(data=demo, out="run", **SETTINGS)
    assert torch.load("run/checkpoint.pt")["step"] == 8
    relvqa.train(out="run", resume=True)
    assert have_same_weights("run", reference_run)
