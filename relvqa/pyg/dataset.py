"""A split as a PyG `Dataset`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset

from relvqa import plugins
from relvqa.config import Config
from relvqa.data.batching.batch import Labels
from relvqa.data.dataset import open_dataset
from relvqa.data.edges.base import MAX_LABELS
from relvqa.data.edges.builder import BuilderPipeline, check_edges, create_builder
from relvqa.data.edges.learned import LearnedEdgeSource
from relvqa.data.edges.sources import is_labeled
from relvqa.data.edges.transforms import Transform, get_transform_labels, transform_item
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.question_graph import EncodedText, Encoding
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.models import Sizes
from relvqa.plugins.instances import register_instance
from relvqa.pyg.items import unpack_items
from relvqa.pyg.sizes import compute_sizes, measure_sizes
from relvqa.pyg.spec import ENCODING_SETTINGS, DatasetSpec, parse_settings
from relvqa.relations.leakage import require_no_classifier_leak
from relvqa.runs.inputs import open_run_graph
from relvqa.tasks.registry import TASKS
from relvqa.utils.errors import InputError

_SAMPLE_SIZE = 32  # the items on which a transform's output sizes are measured


class VQADataset(Dataset):
    """One `Data` per question of a split. Features are read from disk on access.

    An item has `x`, `box`, `pos`, `image_size`, `edge_index`, `edge_type`, any `edge_attr` and `edge_weight`,
    `names` and `terms` (if known), `image_id`, `question_id`, `text`, `tokens` and, if the split has answers, the soft
    targets `y` [1, answers]: the VQA accuracy of each answer.

    Args:
        data: A data directory, or None for the synthetic demo.
        split: The split's name. The vocabulary always comes from the training split.
        graph: A `--graph` value or a builder. The default is the implicit, complete graph.
        like: A `VQADataset` or a loaded run, whose vocabulary, graph and feature scale to use.
        transform: A PyG transform, applied to each item on access.
        task: "open"; or "choice" or "pointing", for a `y` over the question's `choices`.
        grid: Whether to add the grid features as `cells`.
        settings: `dataset`, `regions`, `resplit`, `test_ids`, `graph_options`, `control`, `relations`,
            `features`, `answers` and `min_answer_count`, as in `relvqa train`.
    """

    def __init__(
        self,
        data: str | Path | None = None,
        split: str = "train",
        *,
        graph: str | Path | Transform | None = None,
        like: Any = None,
        transform: Transform | None = None,
        task: str | None = None,
        grid: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(None, transform)
        self.split = split
        settings = parse_settings(settings)
        settings["data"] = None if data is None else str(Path(data).expanduser().resolve())
        if like is None:
            with register_instance(graph) as graph_spec:
                config = Config(graph=plugins.make_absolute(graph_spec or "implicit"), **settings)
                self._open_split(DatasetSpec.from_training_split(config, task or "open", grid))
        elif graph is not None or task is not None or grid or settings.keys() & ENCODING_SETTINGS:
            raise InputError("`like` fixes the vocabulary, the graph and the task; omit `like` or their options")
        else:
            self._open_split(_inherit_spec(like, settings))

    def _open_split(self, spec: DatasetSpec) -> None:
        task = TASKS[spec.task]
        dataset = open_dataset(spec.config, matching=task.reads_captions)
        regions = dataset.regions if spec.config.features is None else dataset.get_regions(spec.config.features)
        if spec.stored_features is not None:
            regions.require_features("the model that `like` is for", *spec.stored_features)
        if spec.grid and dataset.grid is None:
            raise InputError(f"{dataset.file_index.root}: holds no grid features, which grid=True requires")
        if spec.semantics.classifier is not None and self.split != "train":
            require_no_classifier_leak(spec.semantics.classifier, "the relation classifier", dataset, [self.split])
        has_answers = dataset.get_split(self.split).answers.counts.any()
        questions = task.get_split(dataset, self.split) if has_answers else dataset.get_split(self.split)
        task.validate_questions(questions)
        graph = open_run_graph(spec.config, dataset, regions, spec.semantics, len(spec.vocabulary.words), padded=False)
        source = ImageSource(regions, graph, dataset.grid if spec.grid else None)
        self.loader = BatchLoader(questions, spec.vocabulary, source)

        labels = self.loader.source.graph.labels
        if spec.labels and labels != spec.labels[: len(labels)]:
            raise InputError(f"the {self.split} graphs have other edge labels than `like`: {labels}, not {spec.labels}")
        stored_features = regions.channels, regions.extractor
        self.dataset_spec = replace(spec, labels=spec.labels or labels, stored_features=stored_features)
        self.encoding = Encoding.from_vocabulary(spec.vocabulary, str(spec.config.graph), self.labels)
        if graph.learned:
            self.encoding = replace(self.encoding, pending_control=graph.box_control)
        self._has_integer_ids = all(isinstance(id_, int) and abs(id_) < 2**63 for id_ in questions.ids)
        self._has_targets = has_answers and task.answers_questions

    @property
    def vocabulary(self) -> Vocabulary:
        return self.dataset_spec.vocabulary

    @property
    def answers(self) -> list[str]:
        """The answer for each column of `y` and of a model's logits."""
        return self.dataset_spec.vocabulary.answers

    @property
    def labels(self) -> list[str]:
        """The name of each edge type."""
        return get_transform_labels(self.transform) or self.dataset_spec.labels or []

    @property
    def num_classes(self) -> int:
        return len(self.answers)

    @property
    def num_relations(self) -> int:
        return self.sizes.num_relations

    @property
    def feature_scale(self) -> float:
        """The factor that gives `x` a root mean square of about 1. Models apply it; items are unscaled."""
        spec = self.dataset_spec
        if spec.feature_scale is None:
            spec.feature_scale = self.loader.source.regions.compute_unit_scale(np.unique(self.loader.images))
        return spec.feature_scale

    @cached_property
    def sizes(self) -> Sizes:
        """The input and output sizes of a model. With a `transform`, they are measured on a sample of the items."""
        spec = self.dataset_spec
        source = self.loader.source
        regions = self.loader.stored_regions
        sizes = compute_sizes(spec.task, spec.vocabulary, regions, source.grid, str(spec.config.graph), source.graph)
        sizes = replace(sizes, num_relations=len(self.labels))  # includes the labels of `like` and of `transform`
        if self.transform is None or source.graph.learned:
            return sizes
        rows = np.arange(self.len())[:: max(1, self.len() // _SAMPLE_SIZE)]
        with torch.random.fork_rng(devices=[]):
            return measure_sizes(sizes, [self._apply_transform(item) for item in self._load_items(rows)])

    def create_learned_builder(self) -> BuilderPipeline | None:
        """Return a new copy of the builder for a model to train, or None if the builder has no parameters."""
        if not self.loader.source.graph.learned:
            return None
        regions = self.loader.stored_regions
        config = self.dataset_spec.config
        supplied = {"words": len(self.vocabulary.words), "in_channels": regions.channels}
        builder = create_builder(str(config.graph), config.graph_options, supplied)
        # The first forward pass initializes any lazy parameters.
        LearnedEdgeSource(builder, regions).for_questions(self.loader.questions, self.vocabulary)
        return builder

    def len(self) -> int:
        return len(self.loader)

    def get(self, idx: int) -> Data:
        return self._load_items(np.array([idx]))[0]

    def __getitem__(self, idx: Any) -> Any:
        if isinstance(idx, int | np.integer) or getattr(idx, "ndim", None) == 0:
            return self._apply_transform(self.get(self.indices()[idx]))
        return self.index_select(idx)

    def __getitems__(self, positions: Sequence[int]) -> list[Data]:
        """Load a `DataLoader`'s whole batch at once, which is several times faster than item by item."""
        if type(self).get is not VQADataset.get or type(self).__getitem__ is not VQADataset.__getitem__:
            return [self[position] for position in positions]
        indices = self.indices()
        items = self._load_items(np.array([indices[position] for position in positions]))
        return [self._apply_transform(item) for item in items]

    def _apply_transform(self, item: Data) -> Data:
        if self.transform is None:
            return item
        has_labels = is_labeled(str(self.dataset_spec.config.graph))
        label_count = len(self.labels) if has_labels or get_transform_labels(self.transform) else MAX_LABELS
        location = f"the transform {self.transform}, on image {item.image_id}"
        try:
            item = transform_item(self.transform, item, has_labels)
            if item.edge_index is not None:
                check_edges(item, label_count)
        except ValueError as error:
            raise InputError(f"{location}: {error}") from error
        return item

    def _load_items(self, rows: np.ndarray) -> list[Data]:
        batch, labels = self.loader.load_batch(rows)
        items = unpack_items(self.loader, rows, batch)
        targets = self._compute_targets(labels).split(1) if self._has_targets else [None] * len(rows)
        for item, row, y in zip(items, rows.tolist(), targets, strict=True):
            question_id = self.loader.questions.ids[row]
            item.question_id = question_id if self._has_integer_ids else str(question_id)
            item.encoding = self.encoding
            item.encoded_text = EncodedText.from_item(item)
            item.y = y
        return list(items)

    def _compute_targets(self, labels: Labels) -> Tensor:
        if TASKS[self.dataset_spec.task].has_answer_vocabulary:
            return labels.compute_soft_targets(len(self.answers))
        assert self.loader.choices is not None
        targets = labels.compute_choice_targets()
        return torch.nn.functional.pad(targets, (0, int(self.loader.choices.column.counts.max()) - targets.shape[1]))

    def __copy__(self) -> "VQADataset":
        """Slices and shuffles share the open files."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loader: a worker process reopens the files, so their content is not pickled."""
        return {name: value for name, value in self.__dict__.items() if name != "loader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open_split(self.dataset_spec)


def _inherit_spec(like: Any, settings: dict[str, Any]) -> DatasetSpec:
    """Return the spec of `like`, applied to the data directory in `settings`."""
    spec = getattr(like, "dataset_spec", None)
    if not isinstance(spec, DatasetSpec):
        raise InputError(f"`like` takes a VQADataset or the result of relvqa.load; got {type(like).__name__}")
    if settings["data"] != spec.config.data and spec.config.regions != "scenes":
        settings = {"regions": None} | settings
    feature_scale = like.feature_scale if isinstance(like, VQADataset) else spec.feature_scale
    return replace(spec, config=replace(spec.config, **settings), feature_scale=feature_scale)
