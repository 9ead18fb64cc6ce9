"""Relational visual question answering."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from relvqa.version import __version__ as __version__

if TYPE_CHECKING:
    from relvqa.config import Config
    from relvqa.evaluation.evaluate import evaluate
    from relvqa.evaluation.export import build_export_inputs, export_run
    from relvqa.evaluation.predict import predict
    from relvqa.evaluation.trained_model import load
    from relvqa.experiments.compare.command import compare
    from relvqa.experiments.probes.command import probe
    from relvqa.experiments.report.command import report
    from relvqa.models import create_model, list_models
    from relvqa.pyg.dataset import VQADataset
    from relvqa.training.train import train
    from relvqa.utils.errors import InputError
    from relvqa.vision.extract import extract

# PyG calls torch.jit.script when it is imported, which no user can change.
warnings.filterwarnings("ignore", "`torch.jit.script`", module="torch.jit")

__all__ = [
    "Config",
    "InputError",
    "VQADataset",
    "build_export_inputs",
    "compare",
    "create_model",
    "evaluate",
    "export_run",
    "extract",
    "list_models",
    "load",
    "predict",
    "probe",
    "report",
    "train",
]

# Imported on first use, so that `relvqa --help` and `relvqa.nn` do not pay for the trainer.
_HOMES = {
    "Config": "config",
    "InputError": "utils.errors",
    "VQADataset": "pyg.dataset",
    "build_export_inputs": "evaluation.export",
    "compare": "experiments.compare.command",
    "create_model": "models",
    "evaluate": "evaluation.evaluate",
    "export_run": "evaluation.export",
    "extract": "vision.extract",
    "list_models": "models",
    "load": "evaluation.trained_model",
    "predict": "evaluation.predict",
    "probe": "experiments.probes.command",
    "report": "experiments.report.command",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'relvqa' has no attribute {name!r}")
    return getattr(import_module(f"relvqa.{_HOMES[name]}"), name)
