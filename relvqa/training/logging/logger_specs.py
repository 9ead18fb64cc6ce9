"""Parsing `--logger`, which names one of Fabric's loggers or a custom one.

A logger is code, and its arguments may be secrets. So it comes only from the command, and a run stores only its name.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import CSVLogger, TensorBoardLogger

from relvqa.plugins import is_plugin
from relvqa.plugins.loading import list_defined_classes, load_object, require_single
from relvqa.utils.errors import InputError, require_choice

_FABRIC_LOGGERS = {cls.__name__: cls for cls in (CSVLogger, TensorBoardLogger)}
# The packages `lightning` and `lightning_fabric` each define a `Logger` class, so loggers are duck-typed.
_LOGGER_METHODS = "log_hyperparams", "log_metrics", "save", "finalize"
_RUN_PLACEHOLDER = "{run}"  # in an argument, it is replaced by the run directory


@dataclass
class LoggerSpec:
    """A logger instance, or a class and its arguments. The class is instantiated once the run directory exists."""

    logger: Any
    arguments: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return (self.logger if inspect.isclass(self.logger) else type(self.logger)).__name__

    def open(self, run_directory: Path) -> Any:
        if not inspect.isclass(self.logger):
            return self.logger
        try:
            return self.logger(**_expand_placeholder(self.arguments, run_directory))
        except Exception as error:
            reason = f"--logger {self.name} could not start: {type(error).__name__}: {error}"
            raise InputError(f"{reason}. Fix that, then continue {run_directory} with --resume") from error


def parse_logger_specs(entries: object) -> list[LoggerSpec]:
    """`entries` is one or a list of: a logger, its class, its name, or a mapping with `class_path` and `init_args`."""
    if entries is None:
        return []
    return [_parse_entry(entry) for entry in (entries if isinstance(entries, list | tuple) else [entries])]


def require_tensorboard() -> None:
    if not find_spec("tensorboard") and not find_spec("tensorboardX"):
        raise InputError("logging to TensorBoard needs its package: pip install tensorboard")


def get_tensorboard_spec() -> LoggerSpec:
    """Return the logger that `--tensorboard` selects."""
    return _parse_entry({"class_path": TensorBoardLogger, "init_args": {"name": "", "version": "tensorboard"}})


def _parse_entry(entry: object) -> LoggerSpec:
    logger, arguments = _parse_mapping(entry) if isinstance(entry, Mapping) else (entry, {})
    if isinstance(logger, str | Path):
        logger = _import_logger(str(logger))
    spec = LoggerSpec(logger, arguments)
    if not _is_logger(logger):
        raise InputError(f"--logger: {spec.name} is not a logger, which has the methods {', '.join(_LOGGER_METHODS)}")
    if inspect.isclass(logger):
        _complete_arguments(spec)
    elif arguments:
        raise InputError(f"--logger: this {spec.name} is an instance, so it takes no init_args")
    return spec


def _parse_mapping(entry: Mapping[str, Any]) -> tuple[object, dict[str, Any]]:
    for key in entry:
        require_choice("key of --logger:", key, ("class_path", "init_args"))
    arguments = entry.get("init_args") or {}
    if "class_path" not in entry or not isinstance(arguments, Mapping):
        raise InputError("--logger needs the logger's name as class_path, and any arguments as a mapping, init_args")
    return entry["class_path"], dict(arguments)


def _import_logger(spec: str) -> object:
    if spec in _FABRIC_LOGGERS:
        return _FABRIC_LOGGERS[spec]
    if not is_plugin(spec):
        choices = ", ".join(_FABRIC_LOGGERS)
        raise InputError(f"unknown logger {spec!r}; choose from {choices}, or give file.py or a class path")
    target = load_object(spec)
    if not inspect.ismodule(target):
        return target
    classes = list_defined_classes(target, object)
    return require_single({name: cls for name, cls in classes.items() if _is_logger(cls)}, spec, "logger")


def _is_logger(candidate: object) -> bool:
    return all(callable(getattr(candidate, method, None)) for method in _LOGGER_METHODS)


def _complete_arguments(spec: LoggerSpec) -> None:
    """Default `root_dir` to the run directory, and reject invalid arguments before the run is created."""
    if spec.logger is TensorBoardLogger:
        require_tensorboard()
    if inspect.isabstract(spec.logger):
        missing = ", ".join(sorted(spec.logger.__abstractmethods__))
        raise InputError(f"--logger {spec.name} does not define {missing}")
    signature = inspect.signature(spec.logger)
    directory = signature.parameters.get("root_dir")
    if directory is not None and directory.default is directory.empty:
        spec.arguments.setdefault("root_dir", _RUN_PLACEHOLDER)
    try:
        signature.bind(**spec.arguments)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise InputError(f"--logger {spec.name}: {error}; as init_args it takes {accepted}") from None


def _expand_placeholder(value: Any, run_directory: Path) -> Any:
    if isinstance(value, dict):
        return {name: _expand_placeholder(item, run_directory) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand_placeholder(item, run_directory) for item in value]
    return value.replace(_RUN_PLACEHOLDER, str(run_directory)) if isinstance(value, str) else value
