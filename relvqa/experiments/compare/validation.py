"""Validating every row of a comparison before any row trains."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relvqa.config import Config, format_flag
from relvqa.evaluation.inference import predict_answers
from relvqa.experiments.compare.grid import ENSEMBLE, Row
from relvqa.experiments.compare.jobs import Job
from relvqa.experiments.compare.priors import PRIORS
from relvqa.experiments.compare.results import get_prior_result
from relvqa.experiments.compare.scheduler import JobLauncher
from relvqa.runs.record import get_model_spec
from relvqa.tasks.registry import list_tasks
from relvqa.training.logging.logger_specs import parse_logger_specs
from relvqa.training.preflight import require_builder_gradient
from relvqa.training.setup.parent import ParentRun, inherit_parent_config
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.console import log_message
from relvqa.utils.devices import choose_device, enable_fast_settings
from relvqa.utils.errors import InputError


def validate_row(row: Row) -> None:
    """Validate the options of `row`, without reading any data."""
    for name in ("devices", "nodes"):
        if getattr(row.config, name) != 1:
            raise InputError(f"a comparison gives each run one device, so it takes --jobs and not {format_flag(name)}")
    for spec in parse_logger_specs(row.config.logger):
        if not isinstance(spec.logger, type):
            raise InputError(f"one {spec.name} cannot log all the runs of a comparison; give its class instead")
    if row.config.model == ENSEMBLE:
        for member in row.list_members():
            validate_row(member)
    elif row.config.model not in PRIORS:
        model = get_model_spec(resolve_config(replace(row.config, logger=[]))).cls
        if not all(task.answers_questions for task in list_tasks(model)):
            raise InputError(f"{row.name} answers no questions, so it cannot be compared; use `relvqa train`")


class ValidationJob(Job):
    """Sets up a run, predicts one batch, and checks a learned builder's gradient. It writes only to the cache."""

    def _compute_result(self, member_results: list[dict[str, Any]]) -> dict[str, Any]:
        log_message(f"--- Validating {self.label}")
        if self.config.model in PRIORS:
            return get_prior_result(self.config)
        config = replace(self.config, logger=[])
        with enable_fast_settings(), torch.random.fork_rng(devices=[]):
            parent = None
            if config.init:
                parent = ParentRun(Path(config.init).expanduser(), config.trust)
                config = inherit_parent_config(config, set(Config.__dataclass_fields__), parent.config)
            device = choose_device(config.device)
            setup = prepare_training(resolve_config(config), device, parent=parent)
            predict_answers(setup.network.to(device), setup.train_loader, setup.record.config.precision, slice(1))
            require_builder_gradient(setup)
        return {}


def validate_jobs(jobs: list[Job], launch_job: JobLauncher) -> None:
    """Validate one seed of each row that has a run to start. Raises one error that names every invalid row."""
    validations: list[ValidationJob] = []
    for job in jobs:
        config = replace(job.config, seed=0)
        if not job.members and not job.directory.started and all(config != other.config for other in validations):
            validations.append(ValidationJob(job.row_name, job.row_name, config, job.out, job.directory))
    futures = [launch_job(validation, []) for validation in validations]
    row_names = defaultdict(list)
    for validation, future in zip(validations, futures, strict=True):
        if error := future.result().error:
            row_names[error].append(validation.row_name)
    if row_names:
        lines = [f"  {', '.join(dict.fromkeys(names))}: {error}" for error, names in row_names.items()]
        raise InputError("\n".join(["nothing was trained, because these rows are invalid:", *lines]))
