"""Labels of one's own. A pair may get several: a region can be both left of another and above it.

relvqa train --graph graphs/layout.py
"""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform


class Layout(BaseTransform):
    labels = ("identical", "left of", "above", "touches")

    def forward(self, data: Data) -> Data:
        a, b = data.box.unsqueeze(1), data.box.unsqueeze(0)
        same = torch.eye(len(data.box), dtype=torch.bool)
        before = a[..., 2:] < b[..., :2]  # a ends before b starts: along x, and along y
        touches = ~before.any(2) & ~before.any(2).T & ~same
        kind, subject, target = torch.stack([same, before[..., 0], before[..., 1], touches]).nonzero().T
        data.edge_index, data.edge_type = torch.stack([subject, target]), kind
        return data
