"""A user's intervention: a PyG transform of each question's `Data`."""

import inspect
import random
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from relvqa import plugins
from relvqa.data.batching.batch import Batch, Labels
from relvqa.data.edges.base import MAX_LABELS
from relvqa.data.edges.builder import check_edges
from relvqa.data.edges.random_state import save_random_state
from relvqa.data.edges.sources import is_labeled
from relvqa.data.edges.transforms import Transform, transform_item
from relvqa.data.loading.layout import BatchLayout
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.question_graph import EncodedText
from relvqa.experiments.probes.inputs import RunInputs
from relvqa.experiments.probes.interventions import Intervention
from relvqa.plugins.loading import load_object
from relvqa.pyg.items import unpack_items
from relvqa.utils.errors import InputError

TransformSpec = Transform | str | Path
TransformSpecs = TransformSpec | Sequence[TransformSpec] | Mapping[str, TransformSpec]


@dataclass
class TransformIntervention(Intervention):
    name: str
    transform: Transform
    description: str = "a user's transform"

    def create_loaders(self, members: list[RunInputs]) -> list[BatchLoader]:
        return [_TransformingLoader(member, self) for member in members]


def load_transforms(specs: TransformSpecs) -> list[Intervention]:
    """Each transform is named by its key in a mapping, or else by its class, function or file."""
    if isinstance(specs, Mapping):
        return [TransformIntervention(name, _load_transform(spec)) for name, spec in specs.items()]
    items = specs if isinstance(specs, Sequence) and not isinstance(specs, str) else [specs]
    return [TransformIntervention(_get_name(spec), _load_transform(spec)) for spec in items]


def _get_name(spec: TransformSpec) -> str:
    if isinstance(spec, str | Path):
        return plugins.get_short_name(str(spec))
    return getattr(spec, "__name__", type(spec).__name__).strip("<>")


def _load_transform(spec: TransformSpec) -> Transform:
    target = load_object(str(spec)) if isinstance(spec, str | Path) else spec
    if isinstance(target, types.ModuleType):
        target = plugins.find_class(str(spec), BaseTransform, "transform", {})
    if inspect.isclass(target):
        try:
            return cast(Transform, target())
        except TypeError as error:
            raise InputError(f"{spec}: {error}; give an instance, or file.py:NAME of one") from error
    if not callable(target):
        raise InputError(f"{spec}: a transform must be a callable that takes and returns a Data")
    return target


class _TransformingLoader(BatchLoader):
    """A run's loader whose batches are split into items like those of `VQADataset`, transformed and packed again."""

    def __init__(self, member: RunInputs, intervention: TransformIntervention) -> None:
        vars(self).update(vars(member.loader))
        self._run = member.run
        self._intervention = intervention
        graph = member.open_graph(member.regions, member.opened_semantics, padded=False)
        images = ImageSource(member.regions, graph, self.source.grid)
        self._item_loader = BatchLoader(self.questions, member.run.vocabulary, images)

    def iterate_batches(
        self, plan: Iterable[np.ndarray], share_images: bool = False, layout: BatchLayout | None = None
    ) -> Iterator[tuple[Batch, Labels]]:
        return (self.load_batch(rows, share_images, layout) for rows in plan)

    def load_batch(
        self, rows: np.ndarray, share_images: bool = False, layout: BatchLayout | None = None
    ) -> tuple[Batch, Labels]:
        assert layout is None, "a transform may change the shapes that a layout fixes"
        batch, labels = self._item_loader.load_batch(rows)
        with save_random_state():
            for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                set_seed(int(rows[0]))  # makes a random transform reproducible
            items = list(map(self._transform_item, unpack_items(self._item_loader, rows, batch)))
        try:
            packed = self._run.model.pack_pyg_batch(GraphBatch.from_data_list(items).to(self.source.device))
        except InputError as error:
            raise InputError(f"the transform {self._intervention.name}: {error}") from error
        return replace(packed, pending_control=batch.pending_control), labels

    def _transform_item(self, item: Data) -> Data:
        location = f"the transform {self._intervention.name}, on image {item.image_id}"
        item.encoded_text = EncodedText.from_item(item)
        try:
            item = transform_item(self._intervention.transform, item, is_labeled(str(self._run.record.config.graph)))
            check_edges(item, MAX_LABELS)
        except Exception as error:  # raised by the user's code, or caused by its output
            raise InputError(f"{location}: {type(error).__name__}: {error}") from error
        return item
