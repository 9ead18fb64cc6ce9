"""Launches by torchrun, of CPU processes that meet on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from custom_datasets import write_overfitting_dataset
from support import ROOT, TINY_FLAGS, load_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")

# Each process saves the weights that it scores with. The second has memory for only two questions at a time.
REPORTING = """
import os, sys, torch
from types import SimpleNamespace
from relvqa.cli.main import main
from relvqa.training import step, train

def build_result(fabric, setup, *rest, score=train.build_result):
    torch.save(setup.network.state_dict(), f"rank-{fabric.global_rank}-of-{fabric.world_size}.pt")
    return score(fabric, setup, *rest)

train.build_result = build_result
if os.environ["RANK"] == "1":
    step.plan_training = lambda *_: SimpleNamespace(split_batch=lambda rows: [rows[:2], rows[2:]])
main()
"""

# Every process is stopped within its first step, and the run is saved at the end of that epoch.
INTERRUPTED = """
import signal
from relvqa.cli.main import main
from relvqa.training.step import TrainingStep

def update(*arguments, update=TrainingStep.update):
    update(*arguments)
    signal.raise_signal(signal.SIGTERM)

TrainingStep.update = update
main()
"""


def run_torchrun(directories, processes, program, *arguments):
    """Start one node in each of `directories`. Return the exit code and the output of each."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    nodes = []
    for rank, directory in enumerate(directories):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "program.py").write_text(program)
        layout = f"--nnodes={len(directories)}", f"--node-rank={rank}", f"--nproc-per-node={processes}"
        launcher = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"
        command = [*launcher, *layout, "program.py", "train", "--out", "run", "--device", "cpu", *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        nodes.append(subprocess.Popen(command, cwd=directory, env=environment, **output))
    try:
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    return [(node.returncode, output) for node, output in zip(nodes, outputs, strict=True)]


def test_without_devices_it_trains_one_run_with_one_set_of_batch_statistics(demo):
    flags = "--data", demo, "--size", "small", "--model", "where-to-look", "--batch-size", 16, "--max-steps", 3
    [(code, output)] = run_torchrun(["."], 2, REPORTING, *flags)
    assert code == 0, output
    for rank in range(2):
        state = torch.load(f"rank-{rank}-of-2.pt")
        assert state["model.norm.running_mean"].any()
        for name, saved in load_weights("run").items():
            assert name.endswith("num_batches_tracked") or state[name].equal(saved), name


def test_two_nodes_without_a_shared_disk_train_but_refuse_to_resume(demo):
    nodes = ["first", "second"]
    flags = "--data", demo, "--size", "small", "--model", "butd", "--batch-size", 120, "--epochs", 2
    for _, output in run_torchrun(nodes, 1, INTERRUPTED, *flags):
        assert "Saved at step 2" in output, output
    assert not Path("second/run").exists()
    checkpoint = Path("first/run/checkpoint.pt").read_bytes()

    plain = "from relvqa.cli.main import main; main()"
    for code, output in run_torchrun(nodes, 1, plain, *flags, "--resume"):
        assert code != 0 and "is not the same on every machine" in output, output
    assert Path("first/run/checkpoint.pt").read_bytes() == checkpoint


def test_several_processes_resume_and_all_end_on_the_best_epoch():
    data = write_overfitting_dataset(Path("d").absolute())
    recipe = "--epochs", 6, "--batch-size", 20, "--lr", 0.01, "--keep", "best"
    flags = "--data", data, "--model", "butd", *TINY_FLAGS, *recipe
    run_torchrun(["."], 2, INTERRUPTED, *flags)
    first_epoch = torch.load("run/checkpoint.pt")["network"]

    [(code, output)] = run_torchrun(["."], 2, REPORTING, "--resume")
    assert code == 0 and "Keeping epoch 1 of 6" in output, output
    for state in (load_weights("run"), torch.load("rank-0-of-2.pt"), torch.load("rank-1-of-2.pt")):
        assert all(state[name].equal(weight) for name, weight in first_epoch.items())
