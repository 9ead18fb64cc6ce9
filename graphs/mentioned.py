"""A graph that depends on the question: each region that it names is joined to all the others.

relvqa train --graph graphs/mentioned.py
"""

import re

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform


class Mentioned(BaseTransform):
    labels = ("identical", "is asked about")
    reads_question = True

    def forward(self, data: Data) -> Data:
        if "names" not in data:
            raise ValueError("this builder needs a store with the regions' names")
        words = set(re.findall(r"\w+", data.text.lower()))
        is_named = torch.tensor([not words.isdisjoint(name.lower().split()) for name in data.names])
        loops = torch.eye(data.num_nodes, dtype=torch.bool)
        data.edge_index = (is_named.unsqueeze(1) | loops).nonzero().T
        return data
