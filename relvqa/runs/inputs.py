"""Opening a run's dataset and graph, and listing its input files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from relvqa.config import Config, DataConfig
from relvqa.data.batching.lexicon import TermLexicon
from relvqa.data.dataset import DatasetSplits, open_dataset
from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.edges.sources import GraphRequest, open_graph
from relvqa.data.edges.table import EdgeTable
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier, SpatialGraph
from relvqa.plugins.source import list_source_files
from relvqa.runs.migrations.builder import split_builder_options
from relvqa.runs.plugin_sources import get_plugin_specs
from relvqa.runs.record import NetworkSpec, RunRecord
from relvqa.utils.errors import InputError


def open_run_dataset(record: RunRecord, **overrides: Any) -> DatasetSplits:
    """Open the dataset that a run was trained on. `overrides` (`data`, `dataset`, `regions`) replace its options."""
    options = {field.name: getattr(record.config, field.name) for field in fields(DataConfig)}
    if unknown := overrides.keys() - options.keys():
        raise InputError(f"unknown option {min(unknown)!r}; a run's data is changed with data, dataset and regions")
    if overrides.get("data") is not None and record.config.regions != "scenes":
        options["regions"] = None
    for name, value in overrides.items():
        if value is not None:
            options[name] = str(value) if isinstance(value, Path) else value
    return open_dataset(DataConfig(**options), matching=record.task.reads_captions)


def get_run_semantics(record: RunRecord, classifier: RelationClassifier | None) -> SemanticEdgeSpec:
    """The source of a run's semantic edges. Its recorded labels select the edges of scene graphs."""
    source = record.semantic_source
    if source not in ("scenes", "file"):
        return SemanticEdgeSpec(source, classifier)
    predicates = record.labels[len(SpatialGraph.labels) if record.config.graph == "all" else 1 :]
    return SemanticEdgeSpec(source, None, predicates, Path(str(record.config.relations)) if source == "file" else None)


def open_run_graph(
    config: Config,
    dataset: DatasetSplits,
    regions: Regions,
    semantics: SemanticEdgeSpec,
    word_count: int,
    padded: bool,
    device: torch.device | None = None,
) -> CompositeEdgeSource:
    """Open the graph that `config` names. `padded` is the model's `takes_padded_edges`."""
    options, adapt_builder = split_builder_options(config.graph_options)
    request = GraphRequest(dataset, regions, semantics, device, word_count, padded, adapt_builder)
    return open_graph(str(config.graph), options, config.control, request)


def require_compatible_graph(spec: NetworkSpec, loader: BatchLoader, run_name: str) -> None:
    """Reject a `loader` whose edge labels or features differ from those that `spec` was built for."""
    graph = loader.source.graph
    regions = loader.source.regions
    for source in graph.sources:
        if isinstance(source, EdgeTable):
            source.declare_edge_features(spec.sizes.edge_channels, spec.weighted_edges)
    if graph.labels != spec.labels[: len(graph.labels)] or bool(graph.labels) != bool(spec.labels):
        hint = "; a builder that reads the question should name its `labels`" if graph.per_question else ""
        raise InputError(
            f"{run_name} was trained on other edge labels: expected {spec.labels}, got {graph.labels}{hint}"
        )
    expected = spec.sizes.region_channels, spec.sizes.edge_channels, spec.weighted_edges
    actual = regions.channels, graph.edge_channels, graph.weighted
    if not graph.learned and actual != expected:
        raise InputError(
            f"{run_name} was trained on other node or edge features: "
            f"expected (region_channels, edge_channels, weighted_edges) = {expected}, got {actual}"
        )
    if isinstance(loader.source.lexicon, TermLexicon) and not regions.has_names:
        raise InputError(f"{run_name} reads the regions' names, and those in {regions.origin} have none")


def list_input_paths(config: Config, dataset: DatasetSplits | None = None) -> Iterator[Path]:
    """List the files and directories that a command with `config` reads."""
    for field in fields(config):
        if field.metadata["path"] and (value := getattr(config, field.name)):
            yield from Path("/").glob(value.lstrip("/")) if "*" in value else [Path(value)]
    for spec in get_plugin_specs(config).values():
        with suppress(InputError):  # a missing file cannot be overwritten
            yield from list_source_files(spec).values()
    if dataset is not None:
        yield dataset.file_index.root
        yield from dataset.benchmark.regions
        yield from (file.path for file in dataset.regions.files)
        for name in dataset.split_names:
            with suppress(InputError):
                yield from map(Path, dataset.get_split(name).source.split(" + "))
