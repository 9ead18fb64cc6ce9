"""Join regions that look alike. It needs no boxes.

relvqa train --graph graphs/similar.py --graph-options.threshold 0.4
"""

from torch.nn.functional import normalize
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform


class Similar(BaseTransform):
    def __init__(self, threshold: float = 0.7) -> None:
        self.threshold = threshold

    def forward(self, data: Data) -> Data:
        unit = normalize(data.x)
        data.edge_index = (unit @ unit.T >= self.threshold).fill_diagonal_(True).nonzero().T
        return data
