"""The registry of built-in graphs, and the resolution of `--graph` to edge sources."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from relvqa import plugins
from relvqa.config import Control
from relvqa.data.dataset import DatasetSplits
from relvqa.data.edges.base import CompositeEdgeSource, EdgeSource
from relvqa.data.edges.builder import BuilderPipeline, create_builder
from relvqa.data.edges.builder_cache import BuilderEdgeSource
from relvqa.data.edges.controls import BOX_CONTROLS, PerturbedEdgeSource, require_removable_geometry
from relvqa.data.edges.geometric import ImplicitEdgeSource, SpatialEdgeSource
from relvqa.data.edges.learned import LearnedEdgeSource
from relvqa.data.edges.semantic import SemanticEdgeSpec, open_stored_edges
from relvqa.data.regions.regions import Regions
from relvqa.plugins.import_records import compute_code_digest
from relvqa.plugins.reads import record_opened_files
from relvqa.utils.errors import InputError
from relvqa.utils.options import resolve_options


@dataclass
class GraphRequest:
    """The inputs from which an edge source is opened.

    Args:
        regions: The nodes: the regions of `dataset`, or its grid cells.
        words: The vocabulary size, for a builder that embeds the question.
        padded: Whether the model accepts type -1 for no edge, and so needs no edge list for the implicit graph.
        adapt_builder: Modifies a user's builder in place, before its first call.
    """

    dataset: DatasetSplits
    regions: Regions
    semantics: SemanticEdgeSpec = field(default_factory=SemanticEdgeSpec)
    device: torch.device | None = None
    word_count: int = 1
    padded: bool = False
    adapt_builder: Callable[[BuilderPipeline], None] | None = None


def _open_spatial(request: GraphRequest, *, stored: bool = False) -> list[EdgeSource]:
    return [open_stored_edges("spatial", request.regions) if stored else SpatialEdgeSource(request.regions)]


def _open_semantic(request: GraphRequest) -> list[EdgeSource]:
    return [request.semantics.open_edge_table(request.dataset, request.regions, request.device)]


def _open_all(request: GraphRequest) -> list[EdgeSource]:
    """Open the spatial and the semantic graph, each only if the data supports it."""
    spatial = _open_spatial(request) if request.regions.has_boxes else []
    return spatial + (_open_semantic(request) if request.semantics.source else [])


@dataclass(frozen=True)
class GraphKind:
    """A built-in graph. The keyword-only arguments of `open` are its `--graph-options`."""

    open: Callable[..., list[EdgeSource]]
    labeled: bool = True
    semantic: bool = False  # whether it reads `GraphRequest.semantics`
    uses_bundled: bool = False  # whether the bundled classifier serves data that has no other semantic edges


GRAPHS = {
    "none": GraphKind(lambda request: [], labeled=False),
    "implicit": GraphKind(lambda request: [] if request.padded else [ImplicitEdgeSource()], labeled=False),
    "spatial": GraphKind(_open_spatial),
    "semantic": GraphKind(_open_semantic, semantic=True, uses_bundled=True),
    "all": GraphKind(_open_all, semantic=True, uses_bundled=False),
}


def is_semantic(name: str | None) -> bool:
    return name in GRAPHS and GRAPHS[name].semantic


def is_labeled(name: str) -> bool:
    return name not in GRAPHS or GRAPHS[name].labeled


def is_control_applicable(control: Control, graph_name: str) -> bool:
    """Whether `control` is compatible with the graph `graph_name`. Only the edge controls need labeled edges."""
    return control in ("none", *BOX_CONTROLS) or is_labeled(graph_name)


def check_graph(name: str, options: dict[str, Any], control: Control) -> None:
    """Validate `name`, `options` and `control` as far as is possible without the data."""
    if name in GRAPHS:
        resolve_options(GRAPHS[name].open, options, f"--graph {name}")
    elif not plugins.is_plugin(name):
        raise InputError(f"unknown graph {name!r}; choose from {', '.join(GRAPHS)}, or give file.py")
    if not is_control_applicable(control, name):
        raise InputError(f"--control {control} needs labeled edges, and --graph {name} has none")


def open_graph(name: str, options: dict[str, Any], control: Control, request: GraphRequest) -> CompositeEdgeSource:
    """Open the graph `name` under `control`. Call `for_questions` on the result before reading its edges."""
    check_graph(name, options, control)
    if control in BOX_CONTROLS:
        require_removable_geometry(request.regions, control)
    if name in GRAPHS:
        sources = GRAPHS[name].open(request, **resolve_options(GRAPHS[name].open, options, f"--graph {name}"))
    else:
        sources = [_open_builder(name, options, request, control in BOX_CONTROLS)]
    if control in BOX_CONTROLS:
        # `none` and `implicit` describe no relation, so `no-relations` has only their boxes to remove.
        has_relations = bool(sources) and is_labeled(name)
        return CompositeEdgeSource(sources, request.padded, control if has_relations else "no-boxes")
    if control != "none":
        if not sources or sources[0].learned:
            raise InputError(f"--control {control} perturbs stored edges, and here --graph {name} has none")
        sources = [PerturbedEdgeSource(source, control) for source in sources]
    return CompositeEdgeSource(sources, request.padded)


def _open_builder(spec: str, options: dict[str, Any], request: GraphRequest, hides_boxes: bool) -> EdgeSource:
    opened_files: set[str] = set()
    with record_opened_files(opened_files), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # makes a frozen network's random weights reproducible
        builder = create_builder(spec, options, {"words": request.word_count, "in_channels": request.regions.channels})
    if request.adapt_builder is not None:
        request.adapt_builder(builder)
    builder.hides_boxes = hides_boxes
    if builder.is_trainable:
        return LearnedEdgeSource(builder, request.regions)
    return BuilderEdgeSource(builder, request.regions, compute_code_digest(spec), opened_files)
