"""Starting the processes of a run, or joining those that a launcher started."""

import logging
import os
import re
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy
from lightning_fabric.utilities.rank_zero import rank_zero_only

from relvqa.utils.console import console
from relvqa.utils.errors import InputError


class _SrunEnvironment(SLURMEnvironment):
    """The tasks of one srun step. Fabric's class describes the whole job, and requires `--ntasks-per-node`."""

    @staticmethod
    def detect() -> bool:
        # A batch script has SLURM_NTASKS too, but only srun sets the step's variables.
        return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and SLURMEnvironment.detect()

    @staticmethod
    def _validate_srun_variables() -> None:
        """`get_launcher_layout` validates the step."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`get_launcher_layout` takes both values from the step."""

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    @property
    def main_address(self) -> str:
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(nodes))
        return super().main_address


def get_launcher_layout() -> dict[str, int]:
    """Return the `devices` and `nodes` that torchrun or srun started. A one-task SLURM job may start its own."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "nodes": int(os.environ["WORLD_SIZE"]) // devices}
    if not _SrunEnvironment.detect():
        return {}
    task_count = int(os.environ["SLURM_STEP_NUM_TASKS"])
    node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
    tasks_per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as "2(x3),1"
    if task_count % node_count or len(set(re.findall(r"(?:^|,)(\d+)", tasks_per_node))) > 1:
        raise InputError(
            f"srun started {task_count} tasks unevenly on {node_count} nodes; expected the same number on each node. "
            "Use srun --ntasks-per-node N"
        )
    return {"devices": task_count // node_count, "nodes": node_count}


def _choose_environment(devices: int, nodes: int) -> ClusterEnvironment:
    """Fabric's own choice would wait for SLURM to start the processes in every job, even a job of one task."""
    if devices * nodes > 1 and get_launcher_layout() == {"devices": devices, "nodes": nodes}:
        return TorchElasticEnvironment() if TorchElasticEnvironment.detect() else _SrunEnvironment()
    if nodes > 1 and "NODE_RANK" not in os.environ:
        raise InputError(
            f"--nodes {nodes}: no launcher started processes on the other nodes. "
            f"Use torchrun --nnodes {nodes} or srun --nodes {nodes} --ntasks-per-node {devices}, or pass --nodes 1"
        )
    return LightningEnvironment()


def launch_fabric(device: torch.device, devices: int, nodes: int, unused_parameters: bool) -> Fabric:
    """`unused_parameters` tells DDP to expect parameters without a gradient."""
    if device.type == "cuda" and devices > torch.cuda.device_count():
        raise InputError(
            f"--devices {devices}: this machine has {torch.cuda.device_count()} GPUs that the process can see"
            + ("; request them with --gpus-per-node, not --gpus-per-task" if _SrunEnvironment.detect() else "")
        )
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # Buffers are constants, or are computed identically in every process; one of them may be hundreds of megabytes.
    strategy = DDPStrategy(find_unused_parameters=unused_parameters, broadcast_buffers=False)
    fabric = Fabric(
        accelerator=device.type,
        devices=devices,
        num_nodes=nodes,
        strategy="auto" if devices * nodes == 1 else strategy,
        # Fabric's mixed precision would round the input boxes, so the step uses autocast itself.
        precision="32-true",
        plugins=[_choose_environment(devices, nodes)],
    )
    fabric.launch()
    # Loggers read this, which under srun is otherwise the index of the task.
    rank_zero_only.rank = fabric.global_rank  # type: ignore[attr-defined]
    console.quiet = console.quiet or not fabric.is_global_zero
    return fabric


def sum_across_processes(fabric: Fabric, value: Any) -> float:
    return float(fabric.all_reduce(value, reduce_op="sum") if fabric.world_size > 1 else value)  # type: ignore[arg-type]


def require_agreement(fabric: Fabric, value: object, error_message: str) -> None:
    """Raise an `InputError` in every process unless all have the same `value`."""
    if sum_across_processes(fabric, float(fabric.broadcast(value) != value)):
        raise InputError(error_message)
