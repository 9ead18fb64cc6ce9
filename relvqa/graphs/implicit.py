"""The complete graph."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from relvqa.graphs.base import SELF_LOOP, GraphBuilder


class ImplicitGraph(GraphBuilder):
    """An edge for every ordered pair of regions. `ImplicitRelationConv` assumes this graph without an edge list."""

    labels = (SELF_LOOP, "edge")

    def label_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        return torch.ones_like(subject)
