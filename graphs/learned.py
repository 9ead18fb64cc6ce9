"""A learned graph: each region keeps its k best-scoring neighbors, weighted by their scores.

relvqa train --graph graphs/learned.py --graph-options.k 4
"""

import torch
from torch import nn
from torch_geometric.data import Data


class Learned(nn.Module):
    labels = ("identical", "neighbour")

    def __init__(self, in_channels: int, k: int = 4, channels: int = 32) -> None:
        """`in_channels` is supplied: it is the width of the features."""
        super().__init__()
        self.k = k
        self.embed = nn.Linear(in_channels + 2, 2 * channels)

    def forward(self, data: Data) -> Data:
        nodes = torch.cat([data.x, data.pos / data.image_size], dim=1)
        query, key = self.embed(nodes).chunk(2, dim=1)
        scores = query @ key.T / key.shape[1] ** 0.5
        loops = torch.eye(len(nodes), dtype=torch.bool, device=nodes.device)
        best, target = scores.masked_fill(loops, torch.inf).topk(min(self.k + 1, len(nodes)))
        subject = torch.arange(len(nodes), device=nodes.device).repeat_interleave(target.shape[1])

        data.edge_index = torch.stack([subject, target.flatten()])
        data.edge_weight = best.flatten().sigmoid()  # the gradient reaches the scores through the weights
        return data
