"""Edges that depend only on a batch's boxes. They are computed on the batch's device."""

from torch import Tensor

from relvqa.data.batching.batch import Batch
from relvqa.data.edges.base import EdgeSource
from relvqa.data.edges.table import EdgeTable
from relvqa.data.regions.regions import Regions
from relvqa.graphs import ImplicitGraph, SpatialGraph
from relvqa.graphs.spatial import compute_spatial_labels


class SpatialEdgeSource(EdgeSource):
    labels = SpatialGraph.labels
    computed = True

    def __init__(self, regions: Regions) -> None:
        regions.require_boxes("--graph spatial")
        self.regions = regions

    def label_pairs(self, batch: Batch, pairs: Tensor) -> Tensor:
        assert batch.box is not None
        return compute_spatial_labels(batch.box, batch.regions.spread(batch.image_size), pairs[0], pairs[1])

    def to_table(self) -> EdgeTable:
        return EdgeTable.from_builder(SpatialGraph(), "spatial", self.regions)


class ImplicitEdgeSource(EdgeSource):
    """The implicit graph, for the models that need it as an edge list."""

    labels = ImplicitGraph.labels
    computed = True

    def label_pairs(self, batch: Batch, pairs: Tensor) -> Tensor:
        return (pairs[0] != pairs[1]).long()
