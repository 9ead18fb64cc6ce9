"""Checking that a model can use a graph, and describing the graph's caveats."""

import numpy as np

from relvqa.config import Config
from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.edges.builder_cache import BuilderEdgeTable
from relvqa.data.edges.table import EdgeTable
from relvqa.data.loading.loader import BatchLoader
from relvqa.models import VQAModel
from relvqa.utils.errors import InputError

_MIN_CAVEAT_FRACTION = 0.05  # of the training graphs


def validate_graph(graph: CompositeEdgeSource, model: VQAModel, config: Config) -> None:
    if config.graph != "none" and not model.takes_edges:
        raise InputError(f"the model {config.model}, as configured, reads no graph, so it does not go with --graph")
    model.require_edge_features(graph.edge_channels > 0, graph.weighted, f"--graph {config.graph}")
    if graph.learned and config.compile:
        raise InputError(f"{config.graph} learns its graph, whose shapes change, so it does not go with --compile")
    for source in graph.sources:
        if isinstance(source, BuilderEdgeTable) and source.unchanged_mask is None and not source.counts.any():
            raise InputError(f"{config.graph}: made no edge in any image; a builder sets data.edge_index")


def describe_graph(train_loader: BatchLoader, config: Config) -> list[str]:
    """Return a caveat if a control leaves many graphs unchanged, or many graphs are empty. Both weaken a comparison."""
    graph = train_loader.source.graph
    tables = [source for source in graph.sources if isinstance(source, EdgeTable)]
    if not tables or graph.computed or graph.box_control == "no-relations":
        return []
    entries = np.unique(train_loader.entries)
    unchanged_masks = [table.unchanged_mask[entries] for table in tables if table.unchanged_mask is not None]
    if unchanged_masks:
        fraction = np.all(unchanged_masks, axis=0).mean()
        note = f"--control {config.control} leaves {fraction:.0%} of the training graphs unchanged."
    else:
        fraction = np.all([table.entries["between"][entries] == 0 for table in tables], axis=0).mean()
        note = f"{fraction:.0%} of the training graphs have no edge between two regions."
    return [note] if fraction >= _MIN_CAVEAT_FRACTION else []
