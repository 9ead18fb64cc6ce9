"""Join each region to its k nearest.

relvqa train --graph graphs/nearest.py --graph-options.k 3
"""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform


class Nearest(BaseTransform):
    def __init__(self, k: int = 5) -> None:
        self.k = k

    def forward(self, data: Data) -> Data:
        # `pos` holds the boxes' centers. Each region is its own nearest, which gives the self-loop.
        distance = torch.cdist(data.pos, data.pos).fill_diagonal_(-1)
        nearest = distance.topk(min(self.k + 1, len(distance)), largest=False).indices
        subject = torch.arange(len(nearest)).repeat_interleave(nearest.shape[1])
        data.edge_index = torch.stack([subject, nearest.flatten()])
        return data
