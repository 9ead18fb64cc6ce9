"""Semantic edges: predicted by a classifier, or read from ReGAT's matrices or from scene graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from relvqa.data.dataset import DatasetSplits
from relvqa.data.edges.base import MAX_LABELS, EdgeArrays
from relvqa.data.edges.graph_file import open_file_edges
from relvqa.data.edges.predicted import open_predicted_edges
from relvqa.data.edges.scenes import open_scene_edges
from relvqa.data.edges.table import EdgeTable, add_self_loops, make_numbered_labels
from relvqa.data.formats.ban_hdf5 import read_adjacency
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_file_stats

SemanticOrigin = Literal["classifier", "bundled", "file", "stored", "scenes"]

_STORED_LABEL_COUNTS = {"spatial": 11, "semantic": 15}


@dataclass
class SemanticEdgeSpec:
    """The source of a run's semantic edges, if it has any."""

    source: SemanticOrigin | None = None
    classifier: RelationClassifier | None = None
    predicates: Sequence[str] | None = None  # a run's recorded labels, which select the edges of scene graphs
    graph_file: Path | None = None  # predicted scene graphs

    @classmethod
    def from_dataset(cls, dataset: DatasetSplits) -> "SemanticEdgeSpec":
        """Select the semantic graphs that are stored with `dataset`, if there are any."""
        if all("semantic" in file.adjacency for file in dataset.regions.files):
            return cls("stored")
        return cls("scenes" if dataset.benchmark.scenes and dataset.regions.has_boxes else None)

    def open_edge_table(self, dataset: DatasetSplits, regions: Regions, device: torch.device | None) -> EdgeTable:
        if self.classifier is not None:
            return open_predicted_edges(self.classifier, regions, device)
        if self.graph_file is not None:
            return open_file_edges(self.graph_file, regions, self.predicates)
        if self.source == "stored":
            return open_stored_edges("semantic", regions)
        if dataset.benchmark.scenes is None:
            raise InputError(f"{dataset.file_index.root}: holds no scene graphs, which this run takes its edges from")
        return open_scene_edges(dataset.benchmark.scenes, regions, self.predicates)


def open_stored_edges(graph: str, regions: Regions) -> EdgeTable:
    """Open ReGAT's adjacency matrices. Their labels are unnamed, and the spatial ones differ from `SpatialGraph`'s."""
    for file in regions.files:
        if graph not in file.adjacency:
            raise InputError(f"{file.origin}: holds no {graph} adjacency matrices")

    def generate_graphs() -> Iterator[EdgeArrays]:
        for file in regions.files:
            for image_id, count, triples in zip(file.ids, file.counts, read_adjacency(file, graph), strict=True):
                if triples[:, 2].max(initial=0) >= MAX_LABELS:
                    raise InputError(f"{file.origin}, image {image_id}: has a label above the limit, {MAX_LABELS - 1}")
                yield add_self_loops(triples, max(1, count))

    label_count = _STORED_LABEL_COUNTS[graph]
    key = graph, hash_file_stats(file.adjacency[graph] for file in regions.files)
    return EdgeTable.get_or_build(regions, key, generate_graphs(), partial(make_numbered_labels, min_type=label_count))
