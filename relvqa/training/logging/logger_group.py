"""Sending a run's hyperparameters, metrics, final scores and exit status to its loggers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import Logger

from relvqa.config import RECIPE_FLAGS
from relvqa.runs.record import RunRecord
from relvqa.training.logging.logger_specs import LoggerSpec
from relvqa.utils.console import log_message

_NOT_HYPERPARAMETERS = "logger", "resume", "trust"


class LoggerGroup:
    """Forwards each call to all loggers. An exception in a logger causes a warning, and does not end the run."""

    def __init__(self) -> None:
        self.loggers: list[Logger] = []
        self._warned: set[tuple[int, str]] = set()

    def log_hyperparams(self, record: RunRecord, run_directory: Path, parameter_count: int) -> None:
        options = {name: value for name, value in asdict(record.config).items() if name not in _NOT_HYPERPARAMETERS}
        recipe = asdict(record.recipe)
        options |= {name: recipe.pop(name) for name in RECIPE_FLAGS}
        options |= {"recipe": recipe, "out": run_directory, "parameters": parameter_count}
        self.call_method("log_hyperparams", json.loads(json.dumps(options, default=str)))

    def log_final(self, scores: Mapping[str, Any], step: int) -> None:
        if scores:
            self.call_method("log_metrics", dict(_flatten_scores(scores, "final")), step)

    def call_method(self, method: str, *arguments: Any) -> None:
        for logger in self.loggers:
            try:
                # Each gets a copy, since some loggers add to the mapping that they are given.
                getattr(logger, method)(*(dict(item) if isinstance(item, dict) else item for item in arguments))
            except Exception as error:
                is_unsupported = method == "log_hyperparams" and isinstance(error, NotImplementedError)
                if not is_unsupported and (id(logger), method) not in self._warned:
                    self._warned.add((id(logger), method))
                    reason = f"{type(error).__name__}: {error}"
                    log_message(f"Warning: {type(logger).__name__}.{method} failed, and the run continues: {reason}")


@contextmanager
def open_loggers(specs: Sequence[LoggerSpec], run_directory: Path) -> Iterator[LoggerGroup]:
    """Create the loggers, and finalize them with the block's exit status."""
    group = LoggerGroup()
    status = "failed"
    try:
        for spec in specs:
            group.loggers.append(spec.open(run_directory))
        yield group
        status = "success"
    except KeyboardInterrupt:
        status = "aborted"
        raise
    finally:
        group.call_method("finalize", status)


def _flatten_scores(scores: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """Omit the scores by question type, of which there may be thousands."""
    for name, value in scores.items():
        if not isinstance(value, Mapping):
            yield f"{prefix}/{name}", value
        elif name == "by_answer_type" or not name.startswith("by_"):
            yield from _flatten_scores(value, f"{prefix}/{name}")
