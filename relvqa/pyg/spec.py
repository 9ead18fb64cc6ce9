"""The settings that determine how `VQADataset` encodes a split."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from relvqa.config import Config, DataConfig
from relvqa.data.dataset import open_dataset
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.relations.choose import choose_semantic_edges
from relvqa.tasks.registry import TASKS
from relvqa.utils.errors import require_choice
from relvqa.utils.options import convert_value

_DATA_SETTINGS = {field.name for field in fields(DataConfig) if field.metadata["help"]} - {"data"}
ENCODING_SETTINGS = {"graph_options", "control", "relations", "features", "answers", "min_answer_count"}


@dataclass
class DatasetSpec:
    """Everything that two splits must share to be the input of one model."""

    config: Config
    task: str
    vocabulary: Vocabulary
    semantics: SemanticEdgeSpec
    grid: bool
    labels: list[str] | None = None
    feature_scale: float | None = None
    stored_features: tuple[int, str | None] | None = None  # channel count and extractor

    @classmethod
    def from_training_split(cls, config: Config, task_name: str, grid: bool) -> Self:
        require_choice("task", task_name, TASKS)
        task = TASKS[task_name]
        dataset = open_dataset(config, matching=task.reads_captions)
        questions = task.adapt_training_split(task.get_split(dataset, "train"))
        task.validate_questions(questions)
        settings = {"answers": config.answers, "min_answer_count": config.min_answer_count}
        held_out = [name for name in dataset.split_names if name != "train"]
        semantics = choose_semantic_edges(str(config.graph), config.relations, dataset, held_out, torch.device("cpu"))
        return cls(config, task_name, task.build_vocabulary(questions, dataset, settings), semantics, grid)


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Validate the names in `settings`, and convert each value to the type of its `Config` field."""
    for name in settings:
        require_choice("option of VQADataset:", name, sorted(_DATA_SETTINGS | ENCODING_SETTINGS))
    types = {field.name: field.type for field in fields(Config)}
    return {name: convert_value(_to_builtin(value), types[name], name) for name, value in settings.items()}


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value
