"""`--keep best`, on a dataset whose best epoch is an early one."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from custom_datasets import write_overfitting_dataset, write_rows
from support import TINY, have_same_weights, load_weights

import relvqa
from relvqa.runs.directory import RunDirectory
from relvqa.training.signals import Interrupted
from relvqa.training.trainer import Trainer
from relvqa.utils.errors import InputError

SETTINGS = TINY | {"model": "butd", "epochs": 6, "batch_size": 20, "lr": 0.01, "keep": "best"}
STEPS_PER_EPOCH = 3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_overfitting_dataset(tmp_path_factory.mktemp("set"))


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    return relvqa.train(data=data, out=str(tmp_path_factory.mktemp("reference") / "run"), **SETTINGS)


def read_val_scores(run):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [row["val_accuracy"] for row in rows if "val_accuracy" in row]


def interrupt_at_step(data, monkeypatch, step):
    def seed_and_signal(trainer, seed=Trainer._set_step_seed):
        seed(trainer)
        if trainer.step + 1 == step:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "_set_step_seed", seed_and_signal)
        relvqa.train(data=data, out="run", **SETTINGS)


def test_it_ends_on_the_weights_that_a_plain_run_had_at_its_best_epoch(data, reference, monkeypatch):
    def save(run, state, save=RunDirectory.save_checkpoint):
        save(run, state)
        shutil.copy(run.checkpoint_file, f"step-{state['step']}.pt")

    monkeypatch.setattr(RunDirectory, "save_checkpoint", save)
    last = relvqa.train(data=data, out="last", **SETTINGS | {"keep": "last"})
    scores = read_val_scores("last")
    assert last["scores"]["val"]["accuracy"] == scores[-1] < max(scores)
    assert last["kept_epoch"] == 6 and not last["caveats"]

    assert reference["kept_epoch"] == scores.index(max(scores)) + 1
    expected = torch.load(f"step-{reference['kept_epoch'] * STEPS_PER_EPOCH}.pt")["network"]
    assert all(weight.equal(expected[name]) for name, weight in load_weights(reference["run"]).items())
    for report in (reference["scores"]["val"] | reference, relvqa.evaluate(reference["run"])):
        assert report["accuracy"] == max(scores) and "chosen on val" in report["caveats"][0]


@pytest.mark.parametrize("step", [1, STEPS_PER_EPOCH, 5 * STEPS_PER_EPOCH + 1])
def test_an_interrupted_run_resumes_exactly(data, reference, monkeypatch, step):
    interrupt_at_step(data, monkeypatch, step)
    assert relvqa.train(out="run", resume=True)["kept_epoch"] == reference["kept_epoch"]
    assert have_same_weights("run", reference["run"])


@pytest.mark.parametrize("file", ["checkpoint.pt", "weights.safetensors", "result.json"])
def test_a_crash_while_any_file_is_saved_changes_nothing(data, reference, monkeypatch, file):
    def replace_or_exit(partial, target, replace=Path.replace):
        if target.name == file and Path("run/checkpoint.pt").exists():
            raise SystemExit
        return replace(partial, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_or_exit)
        relvqa.train(data=data, out="run", **SETTINGS)
    assert relvqa.train(out="run", resume=True)["scores"] == reference["scores"]
    assert have_same_weights("run", reference["run"])


def test_an_unfinished_run_answers_with_its_best_epoch_so_far(data, reference, monkeypatch):
    interrupt_at_step(data, monkeypatch, 5 * STEPS_PER_EPOCH + 1)
    report = relvqa.evaluate("run")
    assert report["accuracy"] == reference["scores"]["val"]["accuracy"]
    assert f"epoch {reference['kept_epoch']}, its best so far" in report["caveats"][-1]


def test_val_is_then_an_input_of_the_run():
    data = write_overfitting_dataset("d")
    relvqa.train(data=data, out="run", **SETTINGS | {"epochs": 1})
    with pytest.raises(InputError, match="--keep was best and is now last"):
        relvqa.train(out="run", resume=True, keep="last")
    write_rows("d/val.csv", [(image, "And this one?", "blue") for image in range(30, 40)])
    with pytest.raises(InputError, match="out of date: the val answers, by which --keep best chooses, differ"):
        relvqa.train(out="run", resume=True)


def test_it_is_refused_without_val(data):
    with pytest.raises(InputError, match="leaves no val to choose by"):
        relvqa.train(data=data, out="run", train_on="train+val", **SETTINGS)
    assert not Path("run").exists()
