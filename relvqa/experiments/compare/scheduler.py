"""Scheduling a comparison's jobs, which other machines with the same output directory may also be running."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from relvqa.experiments.compare.jobs import Job, JobOutcome
from relvqa.utils.console import log_message

JobLauncher = Callable[[Job, list[dict[str, Any]]], Future[JobOutcome]]  # takes a job and its members' results

_RETRY_SECONDS = 2.0  # between attempts at a job that another process has locked


def run_in_process(job: Job, member_results: list[dict[str, Any]]) -> Future[JobOutcome]:
    future: Future[JobOutcome] = Future()
    future.set_result(job.try_run(member_results))
    return future


class Scheduler:
    """Retries a locked job until its lock is released, and then reuses its result or resumes it."""

    def __init__(self, launch_job: JobLauncher, worker_count: int) -> None:
        self.launch_job = launch_job
        self.worker_count = worker_count
        self.outcomes: dict[Job, JobOutcome] = {}
        self._retry_times: dict[Job, float] = {}

    def run_jobs(self, jobs: list[Job]) -> dict[Job, JobOutcome]:
        unfinished = [job for job in jobs if not job.directory.finished]
        # Existing runs come first, so that one which is out of date is reported before any new run trains.
        self._process_queue(sorted(jobs, key=lambda job: not job.directory.started))
        # A job that failed here, for example by running out of memory, may succeed on another machine.
        recovered = [job for job in unfinished if self.outcomes[job].error and _wait_for_other_process(job)]
        retries = [job for job in jobs if job in recovered or any(member in recovered for member in job.members)]
        for job in retries:
            del self.outcomes[job]
        self._process_queue(retries)
        return self.outcomes

    def _process_queue(self, jobs: list[Job]) -> None:
        pending = list(jobs)
        running: dict[Future[JobOutcome], Job] = {}
        while pending or running:
            job = next(filter(self._is_ready, pending), None) if len(running) < self.worker_count else None
            if job is not None:
                pending.remove(job)
                members = [self.outcomes[member] for member in job.members]
                if errors := [member.error for member in members if member.error]:
                    self._record_outcome(job, JobOutcome(error=errors[0]))
                else:
                    running[self.launch_job(job, [member.result for member in members if member.result])] = job
            elif running:
                for future in wait(running, _RETRY_SECONDS, FIRST_COMPLETED).done:
                    job = running.pop(future)
                    if future.result().is_locked:
                        self._schedule_retry(job)
                        pending.append(job)
                    else:
                        self._record_outcome(job, future.result())
            else:
                time.sleep(_RETRY_SECONDS)

    def _is_ready(self, job: Job) -> bool:
        is_due = self._retry_times.get(job, 0.0) <= time.monotonic()
        return is_due and all(member in self.outcomes for member in job.members)

    def _schedule_retry(self, job: Job) -> None:
        if job not in self._retry_times:
            log_message(f"--- {job.label}: locked by another process; it is resumed here if that process stops")
        self._retry_times[job] = time.monotonic() + _RETRY_SECONDS

    def _record_outcome(self, job: Job, outcome: JobOutcome) -> None:
        self.outcomes[job] = outcome
        if outcome.error:
            log_message(f"{job.label} failed: {outcome.error}")


def _wait_for_other_process(job: Job) -> bool:
    """Wait until no other process runs `job`, and return whether its run has finished."""
    if not job.directory.started:
        return False
    with job.acquire_lock(blocking=True):
        return job.directory.finished
