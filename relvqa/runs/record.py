"""`run.json`: what is needed, with the vocabulary and the weights, to rebuild a run."""

import platform
from dataclasses import dataclass, field, replace
from typing import Any, Self

import lightning_fabric
import numpy as np
import torch
import torch_geometric

from relvqa.config import Config
from relvqa.data.edges.builder import create_builder
from relvqa.data.edges.semantic import SemanticOrigin
from relvqa.data.store import FeatureKind
from relvqa.models import MODELS, Recipe, Sizes, VQAModel
from relvqa.models.registry import ModelSpec
from relvqa.models.text_encoder import EncoderSpec, TextEncoder, locate_encoder
from relvqa.plugins import find_class
from relvqa.plugins.source import PluginSource
from relvqa.runs.migrations.networks import select_model_class
from relvqa.tasks.base import Task
from relvqa.tasks.debias import OBJECTIVES
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.tasks.registry import TASKS
from relvqa.utils.options import resolve_options
from relvqa.version import __version__

FORMAT_VERSION = 4


def get_library_versions() -> dict[str, str]:
    # From the modules, since more than one distribution supplies `lightning_fabric`.
    libraries = {"torch": torch, "torch-geometric": torch_geometric, "lightning-fabric": lightning_fabric, "numpy": np}
    versions = {name: str(module.__version__) for name, module in libraries.items()}
    return {"relvqa": __version__, "python": platform.python_version(), **versions}


@dataclass
class Lineage:
    """What a run records about its parent, the run in `--init`."""

    weights: str  # the digest of the parent's weights
    words: int  # the number of leading vocabulary words that are the parent's
    feature_scale: float | None  # the parent's; None if the parent had other features
    caveats: list[str]
    carried: list[str] = field(default_factory=list)  # messages that list the copied and the reinitialized weights


@dataclass(kw_only=True)
class NetworkSpec:
    """The fields of a run's record that determine its network."""

    config: Config  # resolved, so that a later change of a default does not alter it
    recipe: Recipe
    sizes: Sizes
    data_options: dict[str, Any] = field(default_factory=dict)  # the model options that `sizes` determined
    question_types: int
    labels: list[str]  # of the edges
    weighted_edges: bool = False
    learned_graph: bool = False
    stored_channels: int  # the feature width, before any builder changes it
    feature_scale: float
    text_encoder: EncoderSpec | None = None

    @property
    def task(self) -> Task:
        return TASKS[self.sizes.task]

    def with_text_encoder_at(self, name: str) -> Self:
        """Return a copy for a text encoder that has moved to `name`."""
        assert self.text_encoder is not None
        name = locate_encoder(name)
        config = replace(self.config, text_encoder=name)
        return replace(self, config=config, text_encoder=replace(self.text_encoder, name=name))

    def build_network(self) -> ModelWithLoss:
        """Build the untrained network. This imports the plug-ins that `config` names."""
        config = self.config
        model_spec = get_model_spec(config)
        model = replace(model_spec, options=model_spec.options | self.data_options).build_model(self.sizes)
        if self.text_encoder is not None:
            model.use_text_encoder(TextEncoder(self.text_encoder))
        model.feature_scale = self.feature_scale
        if self.learned_graph:
            supplied = {"words": self.sizes.words, "in_channels": self.stored_channels}
            model.graph_builder = create_builder(str(config.graph), config.graph_options, supplied)
        objective = self.task.objective if config.debias == "none" else get_objective_class(config.debias)
        options = resolve_options(objective, config.debias_options, f"--debias {config.debias}")
        return ModelWithLoss(model, objective(self.recipe, model, self.sizes.answers, self.question_types, **options))


@dataclass(kw_only=True)
class RunRecord(NetworkSpec):
    semantic_source: SemanticOrigin | None
    features: FeatureKind = "regions"  # whether the nodes are regions or grid cells
    extractor: str | None
    annotated: bool = False  # the regions are ground-truth objects
    lineage: Lineage | None = None
    benchmark: str
    dataset: str  # the display name
    notes: list[str] = field(default_factory=list)  # caveats that no other field implies
    made_from: dict[str, str] = field(default_factory=dict)  # a digest of each input; see `docs/identity.md`
    sources: dict[str, PluginSource] = field(default_factory=dict)  # of its plug-ins, by role
    logged_to: list[str] = field(default_factory=list)  # the class names of its loggers
    versions: dict[str, str] = field(default_factory=get_library_versions)
    format_version: int = FORMAT_VERSION
    first_format_version: int = FORMAT_VERSION  # when the run started; resuming rewrites `format_version`

    @property
    def caveats(self) -> list[str]:
        """The caveats to show with every score or answer of the run."""
        caveats = []
        if self.annotated:
            caveats.append("The regions are annotated objects (ground truth), not a detector's.")
        if self.semantic_source == "scenes":
            caveats.append("Semantic edges came from the data's scene graphs: this result uses ground-truth graphs.")
        if self.config.keep == "best":
            caveats.append("The epoch was chosen on val, so the score there is slightly optimistic.")
        return caveats + self.notes + ([] if self.lineage is None else self.lineage.caveats)


def get_objective_class(debias: str) -> type[Objective]:
    return find_class(debias, Objective, "--debias", OBJECTIVES)


def get_model_spec(config: Config) -> ModelSpec:
    model = select_model_class(find_class(config.model, VQAModel, "model", MODELS), config.options)
    return ModelSpec.from_options(
        config.model, config.resolved_size, config.graph, config.fusion, config.options, config.fusion_options, model
    )
