"""Every layer of `torch_geometric.nn.conv` trains in `ConvAdapter`, or is rejected when it is constructed."""

import pytest
import torch

from relvqa.nn.attention.labeled import Edges
from relvqa.nn.conv.adapter import PYG_CONVS, ConvAdapter
from relvqa.utils.errors import InputError
from relvqa.utils.packing import Segments

REQUIRED_OPTIONS = {
    "APPNP": {"K": "2", "alpha": "0.1"},
    "ChebConv": {"K": "2"},
    "GCN2Conv": {"alpha": "0.1"},
    "GatedGraphConv": {"num_layers": "2"},
    "MixHopConv": {"powers": [0, 1]},
    "PDNConv": {"hidden_channels": "4"},
    "SSGConv": {"alpha": "0.1"},
}
REJECTED_LAYERS = {
    "is not supported: it": """MessagePassing CuGraphSAGEConv CuGraphGATConv CuGraphRGCNConv DNAConv SplineConv PANConv
        WLConv HGTConv HANConv HeteroConv MeshCNNConv FusedGATConv SignedConv PPFConv HypergraphConv HEATConv""",
    "requires Python objects": "PointGNNConv DirGNNConv",
    "requires --conv-options": "GravNetConv DynamicEdgeConv XConv",  # and then a k-NN extension, which is optional
}
MESSAGES = {name: message for message, names in REJECTED_LAYERS.items() for name in names.split()}


def build_layer(name, options=None, **settings):
    return ConvAdapter(PYG_CONVS[name], 8, 4, num_relations=3, heads=2, options=options, **settings)


def run_layer(layer, x, edge_type=(0, 1, 2, 1, 2, -1), edge_attr=None):
    """Three graphs. Only node 0 has a self-loop, and nodes 3 and 6 have no edges."""
    edge_index = torch.tensor([[0, 0, 1, 2, 4, 5], [0, 1, 2, 1, 5, 4]])
    edges = Edges(edge_index, torch.tensor(edge_type), edge_attr)
    return layer(x, edges, torch.ones(3, 4), Segments.from_counts([3, 1, 3]), pos=torch.linspace(0, 1, 14).view(7, 2))


@pytest.mark.parametrize("name", PYG_CONVS)
def test_layer_trains_or_is_rejected_with_the_reason(name):
    if name in MESSAGES:
        with pytest.raises(InputError, match=f"{name} {MESSAGES[name]}"):
            build_layer(name, labels=False)
        return
    options = REQUIRED_OPTIONS.get(name, {})
    for option in options:
        with pytest.raises(InputError, match=f"--conv-options.{option}"):
            build_layer(name, labels=False)
    x = torch.randn(7, 8, requires_grad=True)
    output = run_layer(build_layer(name, options, labels=False).eval(), x)
    output[:3].square().sum().backward()
    assert output.shape == (7, 8) and output.isfinite().all() and x.grad.isfinite().all()
    assert x.grad[:3].any() and not x.grad[3:].any()


@pytest.mark.parametrize("name", ["NNConv", "GMMConv", "GPSConv", "PNAConv"])
def test_preset_layer_reads_labels_and_attributes(name):
    layer, x, edge_attr = build_layer(name, edge_dim=2), torch.randn(7, 8), torch.rand(6, 2)
    output = run_layer(layer, x, edge_attr=edge_attr)
    assert not torch.allclose(output, run_layer(layer, x, (0, 2, 1, 2, 1, -1), edge_attr))
    assert not torch.allclose(output, run_layer(layer, x, edge_attr=1 - edge_attr))


def test_pna_takes_a_degree_histogram_as_a_list():
    assert build_layer("PNAConv", {"deg": [0, 1, 0, 1]}).conv.aggr_module.avg_deg_lin.item() == 2
