"""The arguments and limits of particular PyG layers, which `ConvAdapter` cannot infer from their signatures."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import nn

_PNA_DEGREE = 8  # initializes the degree normalizer, which is then learned

_HETEROGENEOUS = "it takes a heterogeneous graph; RGCNConv and RGATConv take edge types"
_CUGRAPH = "it takes cuGraph's CSC format instead of `edge_index`"

UNSUPPORTED_REASONS: dict[type[nn.Module], str] = {
    pyg.MessagePassing: "it is the abstract base class of layers",
    pyg.MeshCNNConv: "it takes a triangle mesh, in which every node has exactly 4 ordered neighbors",
    pyg.DNAConv: "it takes the outputs of all previous layers, of shape [nodes, layers, channels]",
    pyg.WLConv: "it takes discrete node colors instead of features",
    pyg.PANConv: "it returns a pair of features and a sparse matrix",
    pyg.SplineConv: "its weights grow exponentially with the width of `edge_attr`; GMMConv is similar",
    **dict.fromkeys((pyg.HeteroConv, pyg.HGTConv, pyg.HANConv), _HETEROGENEOUS),
    **dict.fromkeys((pyg.conv.CuGraphSAGEConv, pyg.conv.CuGraphGATConv, pyg.conv.CuGraphRGCNConv), _CUGRAPH),
}

# These take `edge_attr`, though their constructors have no `edge_dim`.
EDGE_ATTR_CONVS = (pyg.NNConv, pyg.GMMConv, pyg.GPSConv)


def build_mlp(in_channels: int, channels: int) -> nn.Module:
    """An `in_channels` of -1 is inferred from the first input."""
    return nn.Sequential(pyg.Linear(in_channels, channels), nn.ReLU(), nn.Linear(channels, channels))


def build_preset_arguments(conv: type[nn.Module], channels: int, edge_dim: int, heads: int) -> dict[str, Any]:
    """Default constructor arguments. A subclass gets none, because it may pass its own to the base class."""
    presets: dict[type[nn.Module], Callable[[], dict[str, Any]]] = {
        pyg.NNConv: lambda: {"nn": pyg.Linear(edge_dim, channels**2, bias=False, weight_initializer="glorot")},
        pyg.GMMConv: lambda: {"dim": edge_dim, "kernel_size": heads},
        # Its default, batch normalization, would make a training step depend on the micro-batch size.
        pyg.GPSConv: lambda: {
            "conv": pyg.GINEConv(build_mlp(channels, channels), edge_dim=edge_dim),
            "norm": "layer_norm",
        },
        pyg.PNAConv: lambda: {
            "aggregators": ["mean", "min", "max", "std"],
            "scalers": ["identity", "amplification", "attenuation"],
            "deg": torch.bincount(torch.tensor([_PNA_DEGREE])),
            "train_norm": True,
        },
        # It indexes one self-loop per node, and replaces those of the graph.
        pyg.ClusterGCNConv: lambda: {"add_self_loops": True},
        # Their defaults assume 3-D positions, or do not project back to `channels`.
        pyg.PointTransformerConv: lambda: {"pos_nn": build_mlp(2, channels)},
        pyg.PointNetConv: lambda: {"local_nn": build_mlp(channels + 2, channels)},
    }
    return presets[conv]() if conv in presets else {}
