"""The tasks, each with its objective, metrics and results format."""

from importlib import import_module
from typing import Any

# Imported on first use: `relvqa score` needs only the metrics, and torch takes longer to load than scoring does.
_LAZY_MODULES = {"Objective": "losses", "Task": "base"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'relvqa.tasks' has no attribute {name!r}")
    return getattr(import_module(f"relvqa.tasks.{_LAZY_MODULES[name]}"), name)
