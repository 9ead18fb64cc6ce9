"""`relvqa.create_model`: an untrained model, for given sizes or for a `VQADataset`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch_geometric.data import Data

from relvqa.data.edges.builder import BuilderPipeline
from relvqa.data.initialization import InitializationData
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.question_graph import Encoding
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.graphs import ImplicitGraph, SpatialGraph
from relvqa.models.base import VQAModel
from relvqa.models.matchers import reject_unused_matcher_options
from relvqa.models.registry import MODELS, ModelSpec
from relvqa.models.sizes import Sizes, Task
from relvqa.models.text_encoder import EncoderSpec, TextEncoder
from relvqa.plugins import find_class
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, require_choice
from relvqa.utils.options import get_default_options

_SEMANTIC_TYPE_COUNT = 15  # ReGAT's predicates, and the self-loop
_DEFAULT_TYPE_COUNTS = {
    "none": 0,
    "spatial": len(SpatialGraph.labels),
    "semantic": _SEMANTIC_TYPE_COUNT,
    "all": len(SpatialGraph.labels) + _SEMANTIC_TYPE_COUNT - 1,
}
_VQA_V2_SIZES: dict[str, Any] = {"words": 20_000, "answers": 3129, "region_channels": 2048, "grid_channels": 0}


class ModelData(Protocol):
    """The members that `create_model` reads of a `VQADataset`."""

    vocabulary: Vocabulary
    encoding: Encoding
    sizes: Sizes
    feature_scale: float
    loader: BatchLoader

    def __getitem__(self, index: int) -> Data: ...

    def create_learned_builder(self) -> BuilderPipeline | None: ...


def create_model(
    name: str,
    *,
    dataset: ModelData | None = None,
    size: str = "paper",
    fusion: str | None = None,
    fusion_options: dict[str, Any] | None = None,
    graph: str | None = None,
    num_relations: int | None = None,
    task: Task | None = None,
    text_encoder: str | Path | None = None,
    tune_text_encoder: bool = False,
    **options: Any,
) -> VQAModel:
    """An untrained model.

    Args:
        dataset: a `VQADataset`, which then fixes the sizes, the graph and the task.
        size: "paper" or "small".
        graph, num_relations, task: without a `dataset`. A semantic graph has ReGAT's 14 predicates by default.
        text_encoder: a Hugging Face text model or a directory, as `--text-encoder` takes it. It needs a `dataset`.
        tune_text_encoder: make its weights parameters of the model, under `model.pretrained_text`.
        options: the model's options. Without a `dataset` also `words`, `answers`, `region_channels`,
            `grid_channels` and `edge_channels`, which default to VQA v2's.
    """
    data_sizes = {key: options.pop(key) for key in (*_VQA_V2_SIZES, "edge_channels") if key in options}
    cls = find_class(name, VQAModel, "model", MODELS)
    if dataset is None:
        graph = graph or cls.default_graph
        types = _get_default_type_count(cls, graph) if num_relations is None else num_relations
        sizes = Sizes(**_VQA_V2_SIZES | data_sizes, graph=graph, num_relations=types, task=task or cls.tasks[0])
    else:
        if data_sizes or num_relations is not None or task is not None:
            raise InputError("a dataset fixes the model's sizes and task; pass either `dataset` or those, not both")
        sizes = _get_dataset_sizes(cls, name, dataset, graph)
    require_choice(f"task for the model {name}:", sizes.task, cls.tasks)
    spec = ModelSpec.from_options(name, size, sizes.graph, fusion, options, fusion_options or {})
    reject_unused_matcher_options(
        spec.options | cls.resolve_data_options(sizes, spec.options), get_default_options(cls)
    )
    model = spec.build_model(sizes)
    if text_encoder is not None:
        if dataset is None:
            raise InputError("text_encoder needs a dataset, whose vocabulary defines the words")
        spec.require_no_word_options(name, size)
        model.use_text_encoder(TextEncoder(EncoderSpec.from_name(text_encoder, tune_text_encoder, dataset.vocabulary)))
    elif tune_text_encoder:
        raise InputError("tune_text_encoder needs a text_encoder to fine-tune")
    if dataset is not None:
        _initialize_from_dataset(dataset, model, size)
    return model


def _get_default_type_count(cls: type[VQAModel], graph: str) -> int:
    if graph == "implicit" and cls.takes_padded_edges:
        return 0
    return _DEFAULT_TYPE_COUNTS.get(graph, len(ImplicitGraph.labels))


def _get_dataset_sizes(cls: type[VQAModel], name: str, dataset: ModelData, graph: str | None) -> Sizes:
    sizes = dataset.sizes
    if sizes.task not in cls.tasks:
        sizes = replace(sizes, task=cls.tasks[0])
    if graph not in (None, "none", sizes.graph):
        raise InputError(f"the dataset has the graph {sizes.graph}, not {graph}; give the graph to VQADataset")
    if graph is None and not cls.takes_edges and sizes.graph not in ("none", "implicit"):
        log_message(f"The model {name} reads no graph, so it ignores the dataset's edges")
    if graph == "none" or not cls.takes_edges:
        return replace(sizes, graph="none", num_relations=0, edge_channels=0)
    if sizes.graph == "implicit":
        return replace(sizes, num_relations=_get_default_type_count(cls, "implicit"))
    return sizes


def _initialize_from_dataset(dataset: ModelData, model: VQAModel, size: str) -> None:
    model.encoding = dataset.encoding
    model.feature_scale = dataset.feature_scale if dataset.loader.source.regions.needs_unit_scale(size) else 1.0
    if model.sizes is not None and model.sizes.graph != "none":
        model.require_edge_features(model.sizes.edge_channels > 0, dataset[0].edge_weight is not None, "the dataset")
        model.graph_builder = dataset.create_learned_builder()
    loader = dataset.loader.with_feature_scale(model.feature_scale)
    model.precompute_text_states(loader)
    model.initialise(InitializationData(dataset.vocabulary, loader, {}))
    model.eval().start_epoch(loader)
    model.train()
