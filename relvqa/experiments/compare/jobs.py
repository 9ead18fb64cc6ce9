"""The jobs of a comparison, and the file locks that assign each job to one process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from relvqa.config import Config
from relvqa.experiments.compare.grid import ENSEMBLE, Row
from relvqa.experiments.compare.priors import PRIORS
from relvqa.experiments.compare.results import get_ensemble_result, get_prior_result, get_run_result
from relvqa.runs.directory import RunDirectory
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError


@dataclass
class JobOutcome:
    """Both fields are None if another process holds the job's lock."""

    result: dict[str, Any] | None = None
    error: str | None = None

    @property
    def is_locked(self) -> bool:
        return self.result is None and self.error is None


@dataclass(eq=False)
class Job:
    """One row at one seed. An ensemble's `members` run before it."""

    row_name: str
    label: str
    config: Config
    out: Path
    directory: RunDirectory
    members: list["Job"] = field(default_factory=list)

    def acquire_lock(self, blocking: bool) -> AbstractContextManager[bool]:
        return acquire_job_lock(self.out, f"{self.directory.path.parent.name}.{self.directory.path.name}", blocking)

    def try_run(self, member_results: list[dict[str, Any]]) -> JobOutcome:
        try:
            return JobOutcome(self._compute_result(member_results))
        except Exception as error:
            return JobOutcome(error=str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")

    def _compute_result(self, member_results: list[dict[str, Any]]) -> dict[str, Any] | None:
        if self.config.model in PRIORS:  # a prior writes no files, so it needs no lock
            log_message(f"--- {self.label}")
            return get_prior_result(self.config)
        with self.acquire_lock(blocking=False) as is_acquired:
            if not is_acquired:
                return None
            log_message(f"--- {self.label}")
            if self.members:
                return get_ensemble_result(self.config, self.directory, member_results)
            return get_run_result(self.config, self.directory)


class JobRegistry:
    """Holds `jobs` in creation order. A run that is both a row and a member of an ensemble is one job."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.jobs: list[Job] = []

    def get_or_add_job(self, row: Row, seed: int) -> Job:
        config = replace(row.config, seed=seed)
        directory = RunDirectory(row.get_directory(self.out, seed))
        for job in self.jobs:
            if job.directory.path == directory.path and job.config == config:
                return job
        member_rows = row.list_members() if config.model == ENSEMBLE else []
        members = [self.get_or_add_job(member, seed) for member in member_rows]
        self.jobs.append(Job(row.name, f"{row.name}, seed {seed}", config, self.out, directory, members))
        return self.jobs[-1]


@contextmanager
def acquire_job_lock(out: Path, name: str, blocking: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired. The OS releases it if the process dies, so it needs no expiry time."""
    lock = FileLock(out / ".locks" / name)
    try:
        (out / ".locks").mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=blocking, poll_interval=0.5)
    except Timeout:
        pass
    except OSError as error:
        raise InputError(f"{out}: cannot be written or locked: {error.strerror}") from error
    try:
        yield lock.is_locked
    finally:
        lock.release()
