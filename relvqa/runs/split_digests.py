"""Digests of a split's content, which detect a stale result. They do not depend on paths or file formats."""

from typing import Any

import numpy as np

from relvqa.data.dataset import DatasetSplits, find_image_indices
from relvqa.data.leakage import hash_strings
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.questions.questions import FAMILY
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.regions.digests import get_image_digests
from relvqa.utils.files import hash_values


def _hash_column(column: TextColumn | None) -> str:
    if column is None:
        return ""
    return hash_values(hash_strings(column.table)[column.codes], column.counts.astype(np.int64))


def hash_split(loader: BatchLoader, dataset: DatasetSplits) -> dict[str, str]:
    """Hash everything that `loader` supplies to a model and to the metric."""
    questions = loader.questions
    tags = {name: _hash_column(column) for name, column in sorted(questions.tags.items()) if name != FAMILY}
    features = [get_image_digests(loader.stored_regions, loader.stored_images)["exact"]]
    if dataset.grid is not None and (loader.source.grid is not None or dataset.regions.grid_shape is not None):
        features.append(get_image_digests(dataset.grid, find_image_indices(questions, dataset.grid))["exact"])
    return {
        "questions": hash_values(*map(_hash_column, (questions.texts, questions.images, questions.choices)), tags),
        "answers": hash_values(_hash_column(questions.answers), dataset.metric, dataset.find_pair_rows(questions)),
        "features": hash_values(*features),
        "edges": loader.source.graph.compute_digest(loader.entries),
    }


def list_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """List the keys whose values differ. A missing key counts as None."""
    return [name for name in stored | current if stored.get(name) != current.get(name)]
