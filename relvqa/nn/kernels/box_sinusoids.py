"""The linear layer of `BoxBias`, with the geometry computed by blocks instead of gathered for each pair."""

import torch
from torch import Tensor

from relvqa.nn.fast import get_compute_dtype
from relvqa.utils.boxes import MIN_OFFSET, box_center, box_size, sinusoid_frequencies
from relvqa.utils.packing import Segments


def project_sinusoids(geometry: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """w . e_ij + b: geometry [P, 4] -> [P, H], with each head contiguous."""
    dtype = weight.dtype if weight.is_cpu else get_compute_dtype(weight)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(bias.to(dtype).unsqueeze(1), weight.to(dtype), _embed_transposed(geometry, dtype)).T


def compute_block_geometry(box: Tensor, nodes: Segments) -> Tensor:
    """`relative_geometry` of all pairs, [P, 4], as log( |(c_j, s_j) - (c_i, 0)| / (s_i, s_i) ), c centers, s sizes."""
    center = box_center(box)
    size = box_size(box)
    terms = torch.cat([center, size, center, torch.zeros_like(size), size, size], dim=1)
    pairs = [graphs * width**2 for graphs, width in nodes.blocks]
    geometry = box.new_empty(sum(pairs), 4)
    for block, out in zip(nodes.to_blocks(terms), geometry.split(pairs), strict=True):
        sender, receiver, scale = block.chunk(3, dim=2)
        difference = sender.unsqueeze(1) - receiver.unsqueeze(2)
        torch.div(difference, scale.unsqueeze(2), out=out.view_as(difference))
    geometry[:, :2].abs_().clamp_(min=MIN_OFFSET)
    return geometry.log_()


def _embed_transposed(geometry: Tensor, dtype: torch.dtype) -> Tensor:
    """`embed_sinusoids(geometry).T`, written directly in `dtype`. Long rows let every kernel vectorize."""
    frequencies = sinusoid_frequencies(geometry).unsqueeze(1)
    angle = (geometry.T.contiguous().unsqueeze(1) * frequencies).flatten(0, 1)
    out = angle.new_empty(2, *angle.shape, dtype=dtype)
    torch.sin(angle, out=out[0])
    torch.cos(angle, out=out[1])
    return out.flatten(0, 1)
