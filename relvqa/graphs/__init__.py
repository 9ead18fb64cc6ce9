"""Graph builders: PyG transforms that add `edge_index` and `edge_type` to an image's regions."""

from relvqa.graphs.base import SELF_LOOP, GraphBuilder
from relvqa.graphs.classifier import RelationClassifier
from relvqa.graphs.implicit import ImplicitGraph
from relvqa.graphs.semantic import SemanticGraph
from relvqa.graphs.spatial import SpatialGraph

__all__ = ["SELF_LOOP", "GraphBuilder", "ImplicitGraph", "RelationClassifier", "SemanticGraph", "SpatialGraph"]
