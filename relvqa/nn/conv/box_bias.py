"""ReGAT's geometric attention bias."""

import torch
from torch import Tensor, nn

from relvqa.nn.attention.complete import CompleteGraph
from relvqa.nn.attention.listed import EdgeGraph
from relvqa.nn.attention.packed import PackedGraph
from relvqa.nn.fast import is_fast_path
from relvqa.nn.kernels.box_sinusoids import compute_block_geometry, project_sinusoids
from relvqa.utils.boxes import embed_sinusoids, relative_geometry

_CHANNELS = 64
_FLOOR = 1e-6


class BoxBias(nn.Module):
    """log max(w . e_ij + b, 1e-6) for each head.

        e_ij = sin and cos of 100 g_ij[c] / 1000^(k/8),    c = 1..4, k = 0..7
        g_ij = ( log(|cx_i - cx_j| / w_i), log(|cy_i - cy_j| / h_i), log(w_j / w_i), log(h_j / h_i) )

    The angles are always in float32 or more.

    Args:
        heads: The number of heads.

    Shapes: box [N, 4] -> [P, heads] for the pairs of `graph`.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(_CHANNELS, heads)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The sinusoids are close to noise initially. A bias above the floor gives every pair a nonzero weight.
        nn.init.ones_(self.linear.bias)
        nn.init.normal_(self.linear.weight, std=0.02)

    def forward(self, box: Tensor, graph: CompleteGraph | EdgeGraph) -> Tensor:
        box = box.to(torch.promote_types(self.linear.weight.dtype, torch.float32))
        if isinstance(graph, CompleteGraph) and is_fast_path() and not box.requires_grad:
            is_packed = isinstance(graph, PackedGraph)
            geometry = _gather_geometry(box, graph) if is_packed else compute_block_geometry(box, graph.receivers)
            projected = project_sinusoids(geometry, self.linear.weight, self.linear.bias)
        else:
            embedding = embed_sinusoids(_gather_geometry(box, graph))
            with torch.autocast(box.device.type, enabled=False):
                projected = self.linear(embedding.to(self.linear.weight.dtype))
        with torch.autocast(box.device.type, enabled=False):
            return nn.functional.threshold(projected, _FLOOR, _FLOOR).log()


def _gather_geometry(box: Tensor, graph: CompleteGraph | EdgeGraph) -> Tensor:
    receiver, sender = graph.get_endpoints()
    return relative_geometry(box.index_select(0, receiver), box.index_select(0, sender))
