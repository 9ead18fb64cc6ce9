"""A new layer, compared with ReGAT's own on the same graph and seeds.

python examples/new_layer.py [OPTIONS OF relvqa compare]        # without --data, on the synthetic demo
"""

import subprocess
import sys

from torch import Tensor, nn
from torch_geometric.nn import MessagePassing


class LabelGatedConv(MessagePassing):
    """out_i = mean over edges i -> j of  sigmoid(g_label) * W x_j

    `--conv` supplies the widths, `num_relations` and `edge_type`, because the signatures name them.
    """

    def __init__(self, in_channels: int, out_channels: int, num_relations: int) -> None:
        super().__init__(aggr="mean", flow="target_to_source")  # a subject reads its objects
        self.linear = nn.Linear(in_channels, out_channels)
        self.gates = nn.Embedding(num_relations, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.linear(x), gate=self.gates(edge_type).sigmoid())

    def message(self, x_j: Tensor, gate: Tensor) -> Tensor:
        return gate * x_j


if __name__ == "__main__":
    command = [sys.executable, "-m", "relvqa", "compare", "--size", "small", "--out", "runs/new-layer"]
    command += ["--graphs", "semantic", "--convs", "none", __file__]
    sys.exit(subprocess.call([*command, *sys.argv[1:]]))
