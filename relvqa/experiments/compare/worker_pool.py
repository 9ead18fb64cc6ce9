"""`compare --jobs`: a pool of worker processes, each with one GPU and a fraction of the CPU threads.

`concurrent.futures` cannot replace it: its workers share one environment and re-import the user's `__main__`, and one
killed worker fails every job. A `loky` executor for each worker avoids that, but its workers share the parent's stdout
and process group, and outlive a killed parent. Ours prefix their output, and save their run on Ctrl-C or parent death.
"""

import json
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any, cast

import cloudpickle
import torch

from relvqa.experiments.compare.jobs import Job, JobOutcome
from relvqa.experiments.compare.scheduler import JobLauncher
from relvqa.utils.console import log_message


def partition_resources(worker_count: int) -> list[dict[str, str]]:
    """For each worker, the environment variables that limit its threads and select its GPU, round-robin."""
    thread_count = str(max(1, torch.get_num_threads() // worker_count))
    limits = {"OMP_NUM_THREADS": thread_count, "MKL_NUM_THREADS": thread_count}
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        return [limits] * worker_count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(gpu_count)))
    return [limits | {"CUDA_VISIBLE_DEVICES": gpus[index % gpu_count].strip()} for index in range(worker_count)]


class _Worker:
    """A process that is reused between jobs, since importing torch takes seconds. It is restarted if it has died."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.delimiter = uuid.uuid4().hex  # precedes a job's outcome in the worker's stdout
        self.process = self._start_process()
        self.is_stopping = False

    def _start_process(self) -> subprocess.Popen[bytes]:
        variables = {"PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path), "PYTHONIOENCODING": "utf-8"}
        variables["TTY_COMPATIBLE"] = "0"  # no progress bars in the pipe, even if Jupyter has set FORCE_COLOR
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "relvqa.experiments.compare.worker", self.delimiter],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | self.environment | variables,
            start_new_session=True,  # no SIGINT from the terminal: a second interrupt would abort the checkpoint
        )

    def run_job(self, job: Job, member_results: list[dict[str, Any]]) -> JobOutcome:
        """Send `job` to the process, and log its output with the job's label until the outcome arrives."""
        try:
            # Pickled twice, so that the worker's reader thread imports no modules.
            message = pickle.dumps(cloudpickle.dumps((job, member_results)))
        except Exception as error:
            return JobOutcome(error=f"its options cannot be sent to another process, as --jobs needs: {error}")
        if self.process.poll() is not None and not self.is_stopping:
            self.process = self._start_process()
        with suppress(BrokenPipeError, ValueError):  # it has died or is stopping, which is reported below
            cast(IO[bytes], self.process.stdin).write(message)
            cast(IO[bytes], self.process.stdin).flush()
        for line in cast(IO[bytes], self.process.stdout):
            text, _, outcome = line.decode(errors="replace").rstrip().partition(self.delimiter)
            if text:
                log_message(f"[{job.label}] {text}")
            if outcome:
                return JobOutcome(**json.loads(outcome))
        code = self.process.wait()
        if code < 0:
            return JobOutcome(error=f"its process was killed by signal {-code}; if memory ran out, try fewer --jobs")
        return JobOutcome(error=f"its process ended with exit code {code}")

    def request_stop(self) -> None:
        """Close the worker's stdin, which makes it save the run in training and exit."""
        self.is_stopping = True
        with suppress(BrokenPipeError):
            cast(IO[bytes], self.process.stdin).close()


@contextmanager
def start_worker_pool(worker_count: int) -> Iterator[JobLauncher]:
    """Yield a job launcher. On exit, wait until the workers have saved their runs; a further Ctrl-C kills them."""
    workers = [_Worker(environment) for environment in partition_resources(worker_count)]
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)
    executor = ThreadPoolExecutor(worker_count)

    def run_job(job: Job, member_results: list[dict[str, Any]]) -> JobOutcome:
        worker = idle_workers.get()
        try:
            return worker.run_job(job, member_results)
        finally:
            idle_workers.put(worker)

    try:
        yield lambda job, member_results: executor.submit(run_job, job, member_results)
    finally:
        try:
            for worker in workers:
                worker.request_stop()
            if idle_workers.qsize() < worker_count:
                log_message("Saving the runs that are in training; Ctrl-C again stops at once")
            executor.shutdown(cancel_futures=True)
            for worker in workers:
                worker.process.wait()
        finally:
            for worker in workers:
                worker.process.kill()
