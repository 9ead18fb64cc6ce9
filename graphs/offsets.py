"""Geometric edge features: every pair of regions, with where one lies from the other.

relvqa train --graph graphs/offsets.py
"""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform


class Offsets(BaseTransform):
    def forward(self, data: Data) -> Data:
        regions = torch.arange(data.num_nodes)
        subject, target = torch.cartesian_prod(regions, regions).T
        offset = (data.pos[target] - data.pos[subject]) / data.image_size
        log_size = (data.box[:, 2:] - data.box[:, :2] + 1).log()

        data.edge_index = torch.stack([subject, target])
        data.edge_attr = torch.cat([4 * offset, log_size[target] - log_size[subject]], dim=1)
        data.edge_weight = (-offset.norm(dim=1)).exp()  # near regions count for more
        return data
