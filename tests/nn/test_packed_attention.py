"""The layers and models on packed pairs against padded blocks: on a GPU if there is one, else in the interpreter."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import collate_samples, random_samples
from torch.utils._python_dispatch import TorchDispatchMode

import relvqa
from relvqa.nn import (
    CompleteGraph,
    ExplicitRelationConv,
    GatedRelationConv,
    GraphHeads,
    ImplicitRelationConv,
    LabelledGraph,
)
from relvqa.nn.attention import create_complete_graph, packed
from relvqa.nn.fast import plain
from relvqa.utils.packing import map_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton", "3.6" if DEVICE == "cuda" else "3.9")  # the interpreter of 3.6 fails with NumPy 2.6
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []
WIDTH = 37  # of the padded block
LABELS = 12


@pytest.fixture(autouse=True)
def _use_the_interpreter_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(packed, "_KERNEL_DEVICE_TYPE", "cpu")


def create_batches(counts=(4, 2), lengths=(2, 3)):
    """The same batch without and with pair capacities. Its edges include parallel ones, and end with padding."""
    batch = collate_samples(random_samples(counts, lengths), WIDTH, [np.arange(len(counts))])
    batch.edge_type[(batch.edge_index == 3).any(0)] = -1  # an isolated node
    batch.edge_index = torch.cat([batch.edge_index, torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0]])], 1)
    batch.edge_type = torch.cat([batch.edge_type, torch.tensor([2, 2, -1, -1])])
    batch = map_tensors(batch, lambda tensor: tensor.to(DEVICE))
    regions = replace(batch.regions, pair_capacity=int(np.square(counts).sum()) + 7)
    words = replace(batch.words, pair_capacity=int(np.square(lengths).sum()))
    return batch, replace(batch, regions=regions, sequences=replace(batch.sequences, segments=words))


class ShapeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        self.namespaces.add(op.namespace)
        self.shapes.add(getattr(out, "shape", ()))
        return out


@contextmanager
def forbid_sync():
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def assert_paths_match(module, run_module):
    """`run_module(batch)` has the same output and gradients on packed pairs, where no tensor has a padded block."""
    module.to(DEVICE)
    for parameter in module.parameters():  # some start at zero, which would hide their terms
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)

    def compute_gradients(batch):
        out = run_module(batch)
        return out, *torch.autograd.grad(out.sin().sum(), list(module.parameters()), materialize_grads=True)

    padded_batch, packed_batch = create_batches()
    expected = compute_gradients(padded_batch)
    with ShapeRecorder() as recorder, forbid_sync():
        actual = compute_gradients(packed_batch)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)  # cuDNN's recurrent layers use TF32
    assert "relvqa" in recorder.namespaces
    assert not [shape for shape in recorder.shapes if np.prod(shape) > 0 and np.prod(shape) % WIDTH**2 == 0]


@pytest.mark.parametrize("options", [{}, {"max_neighbours": 3, "scored": False}], ids=str)
def test_the_implicit_layer_matches_the_padded_path(options):
    layer, question = ImplicitRelationConv(12, 4, 5, heads=2, **options), torch.randn(2, 5, device=DEVICE)
    assert_paths_match(layer, lambda batch: layer(batch.features, batch.box, question, batch.regions))


@pytest.mark.parametrize(
    ("layer_class", "options"),
    [
        (ExplicitRelationConv, {"dense": True}),
        (ExplicitRelationConv, {"dense": True, "edge_dim": 3}),
        (GatedRelationConv, {"edge_dim": 3}),
    ],
)
def test_a_labeled_layer_matches_the_padded_path(layer_class, options):
    layer, question = layer_class(12, 4, 5, LABELS, heads=2, **options), torch.randn(2, 5, device=DEVICE)
    inputs = {"relevance": torch.rand(6, 2, device=DEVICE)} if layer_class is GatedRelationConv else {}
    if "edge_dim" in options:
        inputs |= {"edge_attr": torch.randn(24, 3, device=DEVICE), "edge_weight": torch.rand(24, device=DEVICE)}

    def run_layer(batch):
        return layer(batch.features, batch.edge_index, batch.edge_type, question, batch.regions, **inputs)

    assert_paths_match(layer, run_layer)


@pytest.mark.cuda  # too slow in the interpreter
@pytest.mark.parametrize(("name", "options"), [("mcan", {"layers": 1}), ("dfaf", {"graph": "spatial"})])
def test_a_model_matches_the_padded_path(name, options):
    sizes = {"words": 20, "answers": 7, "region_channels": 12, "channels": 8, "heads": 2}
    model = relvqa.create_model(name, size="small", dropout=0.0, **sizes, **options)
    assert_paths_match(model, lambda batch: model(batch).logits)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layer_class", [ImplicitRelationConv, ExplicitRelationConv, GatedRelationConv])
def test_a_layer_under_autocast_stays_near_float32(layer_class, dtype):
    padded_batch, batch = create_batches()
    is_implicit = layer_class is ImplicitRelationConv
    layer = (layer_class(12, 16, 5, heads=2) if is_implicit else layer_class(12, 16, 5, LABELS, heads=2)).to(DEVICE)
    graph = [batch.box] if is_implicit else [batch.edge_index, batch.edge_type]
    x, question = batch.features.requires_grad_(), torch.randn(2, 5, device=DEVICE)
    with plain():
        expected = layer(x, *graph, question, padded_batch.regions)
    with torch.autocast(DEVICE, dtype):
        actual = layer(x, *graph, question, batch.regions).float()
    gradients = [torch.autograd.grad(out.square().sum(), x)[0] for out in (actual, expected)]
    for value, reference in ((actual, expected), gradients):
        assert (value - reference).norm() < 0.03 * reference.norm()


@pytest.mark.parametrize("labeled", [False, True])
def test_dropout_zeroes_weights_and_rescales_the_rest(labeled):
    nodes = create_batches([16], [1])[1].regions
    edge_index = torch.triu_indices(16, 16).to(DEVICE)
    if labeled:
        graph = LabelledGraph(nodes, edge_index, torch.zeros_like(edge_index[0]), directed=False)
    else:
        graph = create_complete_graph(nodes, nodes)
    value = torch.eye(16, device=DEVICE, requires_grad=True)  # the output is then the matrix of weights
    weight = GraphHeads(1, 0.25).to(DEVICE)(0 * value.detach(), value.detach(), value, graph)
    keep_mask = weight > 0
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.1)
    torch.testing.assert_close(weight, keep_mask / 16 / 0.75)
    torch.testing.assert_close(torch.autograd.grad(weight.trace(), value)[0], weight.T)


def test_packed_pairs_need_both_capacities_and_the_fast_path():
    padded, batch = create_batches()
    assert type(create_complete_graph(batch.regions, batch.words)) is packed.PackedGraph
    assert type(create_complete_graph(batch.regions, padded.words)) is CompleteGraph
    with plain():
        assert type(create_complete_graph(batch.regions, batch.words)) is CompleteGraph
