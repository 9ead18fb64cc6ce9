"""`compare --jobs`, and several commands on one directory. Local processes simulate the machines."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, TINY, TINY_FLAGS, have_same_weights

from relvqa.config import CompareConfig, Config
from relvqa.experiments.compare import jobs
from relvqa.experiments.compare.command import run_comparison
from relvqa.experiments.compare.results import get_run_result
from relvqa.experiments.compare.worker_pool import partition_resources
from relvqa.runs.directory import RunDirectory
from relvqa.training.trainer import Trainer

# A logger runs inside training. This one records the trainer's pid, and can block a run or kill its process.
PROBE_LOGGER = """
import os, signal, time
from pathlib import Path

class ProbeLogger:
    def __init__(self, run):
        self.run = Path(run)
        with (self.run / "trainer-pids").open("a") as file:
            print(os.getpid(), file=file)

    def save(self):
        if self.run.parent.name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        (self.run / "saved").touch()
        while Path(f"block-{self.run.name}").exists():
            time.sleep(0.05)

    def log_hyperparams(self, params): pass
    def log_metrics(self, metrics, step): pass
    def finalize(self, status): pass
"""
LOGGER = {"class_path": "probe.py", "init_args": {"run": "{run}"}}
SETTINGS = TINY | {"options": {"channels": 16}}
GRID = {"graphs": ["semantic"], "seeds": [0, 1]}
RUNS = "regat_semantic/seed-0", "regat_semantic/seed-1"


@pytest.fixture(scope="module")
def serial_out(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("serial")
    run_comparison(CompareConfig(**GRID), Config(data=str(demo), out=str(out), **SETTINGS))
    return out


@pytest.fixture
def start_command(demo):
    """A function that starts `relvqa compare` with its output in the file `name`."""
    Path("probe.py").write_text(PROBE_LOGGER)
    processes = []

    def start_process(name, *flags, **variables):
        grid = "--graphs", "semantic", "--seeds", "0", "1", "--logger", str(LOGGER)
        arguments = "-m", "relvqa", "compare", "--data", str(demo), "--out", "t", *grid, *TINY_FLAGS, *flags
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
        with Path(name).open("w") as log:
            processes.append(subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=environment))
        return processes[-1]

    yield start_process
    for block_file in Path().glob("block-*"):
        block_file.unlink()
    for process in processes:
        process.kill()
        process.wait()


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, [log.read_text() for log in Path().glob("*.log")]
        time.sleep(0.05)


def read_trainer_pids(run):
    return list(map(int, Path("t", run, "trainer-pids").read_text().split()))


def test_parallel_jobs_match_serial_weights_and_tolerate_failed_and_killed_workers(
    demo, serial_out, monkeypatch, capsys
):
    monkeypatch.setenv("RELVQA_CACHE", str(Path("cache").absolute()))  # both workers need the relation classifier
    Path("probe.py").write_text(PROBE_LOGGER)
    variants = {"killed": {"model": "butd"}, "diverging": {"model": "butd", "lr": 1e30}}
    grid = CompareConfig(graphs=["semantic"], seeds=[0, 1], variants=variants, jobs=2)
    summary = run_comparison(grid, Config(data=str(demo), out="t", logger=[LOGGER], **SETTINGS))

    assert all(have_same_weights(serial_out / run, Path("t", run)) for run in RUNS)
    assert len(summary["problems"]) == 4
    for problem in summary["problems"]:
        assert ("killed by signal 9" if problem.startswith("killed") else "finite") in problem
    assert "[regat semantic, seed 1] Epoch 2/2" in capsys.readouterr().err
    assert len(list(Path("cache").glob("[!.]*-relations"))) == 1
    workers = {pid for file in Path("t").rglob("trainer-pids") for pid in map(int, file.read_text().split())}
    assert os.getpid() not in workers and not any(map(psutil.pid_exists, workers))


def test_ctrl_c_saves_every_job_and_the_same_command_resumes(demo, serial_out, start_command):
    block_files = [Path("block-seed-0"), Path("block-seed-1")]
    for block_file in block_files:
        block_file.touch()
    process = start_command("first.log", "--jobs", "2", "--save-every", "0")
    wait_until(lambda: all(Path("t", run, "saved").exists() for run in RUNS), process)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Saving the runs" in Path("first.log").read_text(), process)
    for block_file in block_files:
        block_file.unlink()
    assert process.wait() == 130
    log = Path("first.log").read_text()
    assert "The same command goes on" in log and "Traceback" not in log and "failed" not in log
    for run in RUNS:
        assert not RunDirectory(Path("t", run)).finished and not psutil.pid_exists(read_trainer_pids(run)[0])

    assert not run_comparison(CompareConfig(**GRID), Config(data=str(demo), out="t", **SETTINGS))["problems"]
    assert all(have_same_weights(serial_out / run, Path("t", run)) for run in RUNS)


def test_machines_divide_the_rows_and_take_over_from_one_that_crashes(serial_out, start_command):
    Path("block-seed-0").touch()
    first = start_command("first.log")
    wait_until(Path("t", RUNS[0], "saved").exists, first)
    # As under srun, which numbers its tasks. The third machine has a separate cache.
    srun = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "1"}
    others = [start_command("second.log", **srun), start_command("third.log", RELVQA_CACHE="elsewhere", **srun)]
    wait_until(RunDirectory(Path("t", RUNS[1])).result_file.exists, others[0])
    assert read_trainer_pids(RUNS[0]) == [first.pid]
    first.kill()
    first.wait()
    Path("block-seed-0").unlink()

    assert [process.wait() for process in others] == [0, 0]
    assert len(read_trainer_pids(RUNS[0])) == 2 and len(read_trainer_pids(RUNS[1])) == 1
    assert all(have_same_weights(serial_out / run, Path("t", run)) for run in RUNS)
    lines = [
        next(line for line in Path(log).read_text().splitlines() if "±" in line) for log in ("second.log", "third.log")
    ]
    assert lines[0] == lines[1] and lines[0].split()[:3] == ["regat", "semantic", "2"]


def test_a_row_that_fails_here_but_finishes_elsewhere_is_in_the_table(demo, monkeypatch):
    def fail_after_training(config, directory):
        was_finished = directory.finished
        result = get_run_result(config, directory)  # the first call simulates the other machine
        if not was_finished:
            raise MemoryError
        return result

    monkeypatch.setattr(jobs, "get_run_result", fail_after_training)
    summary = run_comparison(CompareConfig(seeds=[0]), Config(data=str(demo), out="t", max_steps=1, **TINY))
    assert not summary["problems"] and summary["rows"][0]["seeds"] == 1


def test_ctrl_c_in_a_runs_last_step_stops_the_comparison_too(demo, monkeypatch):
    monkeypatch.setattr(Trainer, "_set_step_seed", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="same command"):
        run_comparison(CompareConfig(seeds=[0, 1]), Config(data=str(demo), out="t", max_steps=1, **TINY))
    assert RunDirectory("t/regat_implicit/seed-0").finished and not Path("t/regat_implicit/seed-1").exists()


def test_gpus_and_threads_are_partitioned_among_workers(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assignments = [
        (environment["CUDA_VISIBLE_DEVICES"], environment["OMP_NUM_THREADS"]) for environment in partition_resources(3)
    ]
    assert assignments == [("3", "5"), ("5", "5"), ("3", "5")]
