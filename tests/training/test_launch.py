"""SLURM jobs, simulated by their environment variables on the loopback interface, and cgroup memory limits."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from relvqa.training.launch import get_launcher_layout, launch_fabric
from relvqa.utils.devices import get_free_bytes, read_cgroup_limits
from relvqa.utils.errors import InputError

PROGRAM = """
import json, pathlib, torch
from relvqa.training.launch import get_launcher_layout, launch_fabric

layout = {"devices": 2, "nodes": 1} | get_launcher_layout()
fabric = launch_fabric(torch.device("cpu"), layout["devices"], layout["nodes"], False)
total = float(fabric.all_reduce(fabric.global_rank + 1.0, reduce_op="sum"))
pathlib.Path(f"rank-{fabric.global_rank}.json").write_text(json.dumps([fabric.world_size, total]))
fabric.barrier()
"""


def get_job_variables(task_count, rank=0):
    """What sbatch sets for `--ntasks`."""
    counts = {"NTASKS": task_count, "NNODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank, "JOB_ID": 1234}
    return {f"SLURM_{name}": str(value) for name, value in counts.items()} | {"SLURM_JOB_NAME": "job.sh"}


def get_step_variables(task_count, node_count=1, rank=0):
    """What srun sets."""
    step = {"NUM_TASKS": task_count, "NUM_NODES": node_count, "NODELIST": "127.0.0.1"}
    return get_job_variables(task_count, rank) | {f"SLURM_STEP_{name}": str(value) for name, value in step.items()}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "tasks",
    [[get_job_variables(1)], [get_step_variables(2, rank=rank) for rank in range(2)]],
    ids=["one task with --devices 2", "srun -n 2"],
)
def test_two_processes_form_one_group(tasks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    Path("program.py").write_text(PROGRAM)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    shared["MASTER_ADDR"] = "127.0.0.1"
    processes = [subprocess.Popen([sys.executable, "program.py"], env=os.environ | shared | task) for task in tasks]
    try:
        assert [process.wait(timeout=150) for process in processes] == [0] * len(tasks)
    finally:
        for process in processes:
            process.kill()
    assert [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2)] == [[2, 3.0]] * 2


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (get_job_variables(4), {}),
        (get_step_variables(1), {}),
        (get_step_variables(4, 2) | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, {"devices": 2, "nodes": 2}),
    ],
)
def test_only_a_step_of_several_tasks_sets_the_layout(monkeypatch, variables, expected):
    set_variables(monkeypatch, variables)
    assert get_launcher_layout() == expected


@pytest.mark.parametrize(("task_count", "tasks_per_node"), [(3, "2,1"), (4, "3,1")])
def test_an_uneven_step_is_refused(monkeypatch, task_count, tasks_per_node):
    set_variables(monkeypatch, get_step_variables(task_count, 2) | {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node})
    with pytest.raises(InputError, match="srun --ntasks-per-node"):
        get_launcher_layout()


def test_several_nodes_without_a_launcher_are_refused(monkeypatch):
    set_variables(monkeypatch, get_job_variables(2))
    with pytest.raises(InputError, match="--nodes 2: no launcher"):
        launch_fabric(torch.device("cpu"), 1, 2, False)


V1_LIMIT = "memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 300, "other/memory.max": 1}, [300]),
        ("0::/job/step", {"job/step/memory.max": 200, "job/memory.max": 300}, [200, 300]),
        ("0::/", {"memory.max": 400}, [400]),
        ("5:cpu:/a\n4:memory:/job/step\n0::/", {f"memory/job/{V1_LIMIT}": 500, f"memory/a/{V1_LIMIT}": 1}, [500]),
        ("4:memory:/docker/abc", {f"memory/{V1_LIMIT}": 600}, [600]),
        ("0::/user.slice", {}, []),
    ],
)
def test_limits_come_from_the_cgroup_and_its_ancestors(tmp_path, membership, files, expected):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert read_cgroup_limits(tmp_path) == expected


def test_mapped_libraries_count_against_an_address_space_limit(monkeypatch):
    mib = 2**20
    usage = SimpleNamespace(vms=3000 * mib, data=500 * mib)
    process = SimpleNamespace(rlimit=lambda _: (3584 * mib, -1), memory_info=lambda: usage)
    monkeypatch.setattr(psutil, "RLIMIT_AS", 9, raising=False)
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert get_free_bytes(torch.device("cpu")) == 1024 * mib
