"""The relation layers follow PyG's conventions."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from support import random_boxes
from torch_geometric.data import Batch, Data
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GATv2Conv
from torch_geometric.nn.inits import reset
from torch_geometric.utils import scatter

from relvqa.graphs import ImplicitGraph
from relvqa.nn import ExplicitRelationConv, GatedRelationConv, ImplicitRelationConv
from relvqa.nn.conv import inputs
from relvqa.nn.fast import plain

KINDS = ["implicit", "explicit", "gated"]
NODE_REGRESSION = {"mode": "regression", "task_level": "node", "return_type": "raw"}


def build_batch(counts):
    graphs = [Data(x=torch.randn(count, 5), box=random_boxes(count), question=torch.randn(1, 4)) for count in counts]
    batch = Batch.from_data_list([ImplicitGraph()(graph) for graph in graphs])
    batch.edge_type = torch.arange(batch.num_edges) % 3
    return batch


def get_arguments(graphs):
    return {key: graphs.get(key) for key in ("x", "edge_index", "edge_type", "box", "question", "batch")}


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    BATCH = build_batch([3, 1, 4])
PAIRS, TYPES = BATCH.edge_index, BATCH.edge_type


class Net(torch.nn.Module):
    """One of the layers, called as `Explainer` calls a model."""

    def __init__(self, kind, in_channels=5, question_channels=4):
        super().__init__()
        self.kind = kind
        if kind == "GATv2Conv":
            self.conv = GATv2Conv(in_channels, 3, 2, add_self_loops=False)
        elif kind == "implicit":
            self.conv = ImplicitRelationConv(in_channels, 3, question_channels, 2)
        else:
            layer = GatedRelationConv if kind == "gated" else ExplicitRelationConv
            self.conv = layer(in_channels, 3, question_channels, 3, 2)

    def forward(
        self, x, edge_index=PAIRS, edge_type=TYPES, box=BATCH.box, question=BATCH.question, batch=BATCH.batch, **options
    ):
        if self.kind == "GATv2Conv":
            return self.conv(x, edge_index, **options)
        graph = (box,) if self.kind == "implicit" else (edge_index, edge_type)
        return self.conv(x, *graph, question, batch, **options)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def check_batching(kind):
    net, batch = Net(kind), build_batch([9, 1, inputs._MAX_UNBLOCKED_NODES])
    expected = torch.cat([net(**get_arguments(graph)) for graph in batch.to_data_list()])
    torch.testing.assert_close(net(**get_arguments(batch)), expected)


def check_lazy_initialization(kind):
    net = Net(kind, -1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    reset(net)
    before = net(BATCH.x)
    before.sum().backward()
    optimizer.step()
    assert not torch.allclose(net(BATCH.x), before)
    for other in (Net(kind, -1), Net(kind)):
        other.load_state_dict(net.state_dict())
        assert torch.equal(other(BATCH.x), net(BATCH.x))


def check_copying(kind):
    net = Net(kind)
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(other(BATCH.x), net(BATCH.x))


def check_compiling(kind):
    net = Net(kind)
    torch.compiler.reset()
    compiled = torch.compile(net, backend="eager", dynamic=True)
    for counts, stance in (([6, 7, 1, 2, 2, 1, 4], "default"), ([3, 8], "fail_on_recompile")):
        arguments = get_arguments(build_batch(counts))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(**arguments), net(**arguments))


def check_exporting(kind):
    net = Net(kind)
    program = torch.export.export(net, (torch.zeros_like(BATCH.x), PAIRS, TYPES * 0))
    torch.testing.assert_close(program.module()(BATCH.x, PAIRS, TYPES), net(BATCH.x))


def check_attention_weights(kind):
    net = Net(kind)
    out, (edge_index, alpha) = net(BATCH.x, return_attention_weights=True)
    torch.testing.assert_close(out, net(BATCH.x))
    assert edge_index[:, : len(TYPES)].equal(PAIRS)
    assert alpha.shape == (edge_index.shape[1], 2) and alpha.requires_grad
    if kind != "gated":
        torch.testing.assert_close(scatter(alpha, edge_index[1]), torch.ones(8, 2))

    explainer = Explainer(net, AttentionExplainer(), "model", NODE_REGRESSION, edge_mask_type="object")
    expected = alpha[: len(TYPES)].amax(1) * (PAIRS[0] >= 4)  # only node 5's graph matters
    torch.testing.assert_close(explainer(BATCH.x, PAIRS, index=5).edge_mask, expected)


def check_gnn_explainer(kind):
    explainer = Explainer(Net(kind), GNNExplainer(epochs=3), "model", NODE_REGRESSION, "object", "object")
    mask = explainer(BATCH.x, PAIRS, index=5).edge_mask
    assert mask[PAIRS[0] >= 4].any() and not mask[PAIRS[0] < 4].any()


def check_optional_question(kind):
    net, unconditioned = Net(kind), Net(kind, question_channels=0)
    assert torch.equal(net(BATCH.x, question=None), net(BATCH.x, question=torch.zeros(3, 4)))
    assert torch.equal(unconditioned(BATCH.x, question=None), unconditioned(BATCH.x))


def check_pair_of_inputs(kind):
    with nullcontext() if kind == "GATv2Conv" else pytest.raises(ValueError, match=r"pair \(x_src, x_dst\)"):
        Net(kind)((BATCH.x, BATCH.x))


@pytest.mark.parametrize("kind", ["GATv2Conv", *KINDS])
@pytest.mark.parametrize(
    "check",
    [
        check_batching,
        check_lazy_initialization,
        check_copying,
        check_compiling,
        check_exporting,
        check_attention_weights,
        check_gnn_explainer,
        check_optional_question,
        check_pair_of_inputs,
    ],
)
def test_a_layer_behaves_as_gatv2conv(check, kind):
    check(kind)


def test_gates_explain_the_input_edges_in_their_order():
    net, edge_index = Net("gated"), torch.tensor([[6, 0], [4, 2]])
    _, (pairs, gate) = net(BATCH.x, edge_index, TYPES[:2], return_attention_weights=True)
    expected = torch.stack([gate[pairs.T.tolist().index(edge)].max() for edge in edge_index.T.tolist()])
    config = NODE_REGRESSION | {"task_level": "graph"}
    explainer = Explainer(net, AttentionExplainer(), "model", config, edge_mask_type="object")
    torch.testing.assert_close(explainer(BATCH.x, edge_index, edge_type=TYPES[:2]).edge_mask, expected)


def test_reset_samples_the_constructors_distribution(kind):
    layer_class = {"implicit": ImplicitRelationConv, "explicit": ExplicitRelationConv, "gated": GatedRelationConv}[kind]
    initialized = layer_class(64, 16, 32, 64) if kind == "implicit" else layer_class(64, 16, 32, 40, 8, edge_dim=30)
    modified = copy.deepcopy(initialized)
    for tensor in modified.state_dict().values():
        tensor.fill_(7)
    reset(modified)
    for name, expected in initialized.state_dict().items():
        actual = modified.state_dict()[name]
        assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.2), name
        assert actual.mean().item() == pytest.approx(expected.mean().item(), abs=0.08), name


def test_second_derivatives_on_blocks_match_finite_differences(kind, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_UNBLOCKED_NODES", 0)
    net, x = Net(kind).double(), torch.randn(8, 5, dtype=torch.float64, requires_grad=True)
    question = BATCH.question.double()
    names, weights = zip(*net.named_parameters(), strict=True)

    def call_net(x, *weights):
        return torch.func.functional_call(net, dict(zip(names, weights, strict=True)), x, {"question": question})

    assert torch.autograd.gradgradcheck(call_net, (x, *weights), fast_mode=True)


def test_function_transforms_agree_with_autograd(kind):
    net, x = Net(kind), torch.randn(2, 8, 5)
    expected = torch.stack([torch.autograd.functional.jacobian(net, sample) for sample in x])
    torch.testing.assert_close(torch.vmap(torch.func.jacrev(net))(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(net)(x[0]), expected[0])


@pytest.mark.parametrize("kind", ["explicit", "gated"])
@pytest.mark.parametrize("form", [nullcontext, plain])
def test_a_weight_or_mask_of_zero_removes_an_edge(kind, form):
    net, x = Net(kind), torch.randn(8, 5)
    keep_mask = (torch.arange(len(TYPES)) % 4 > 0) & (PAIRS != 3).all(0)  # node 3 is left without any edge
    weight = keep_mask.float().requires_grad_()
    with form():
        full_output, pruned_output = net(x), net(x, PAIRS[:, keep_mask], TYPES[keep_mask])
        torch.testing.assert_close(net(x, edge_weight=torch.ones(len(TYPES))), full_output)
        torch.testing.assert_close(net(x, edge_weight=weight), pruned_output)
        gradients = torch.autograd.grad(net(x, edge_weight=weight).sum(), [weight, *net.parameters()])
        assert all(gradient.isfinite().all() for gradient in gradients) and gradients[0].any()
        set_masks(net, weight, PAIRS, apply_sigmoid=False)
        torch.testing.assert_close(net(x), pruned_output)
        clear_masks(net)
        torch.testing.assert_close(net(x), full_output)


def test_a_mask_over_all_pairs_removes_the_implicit_layers_senders():
    net, x = Net("implicit"), torch.randn(8, 5)
    set_masks(net, (PAIRS[0] != 5).float(), PAIRS, apply_sigmoid=False)
    changed = (net(x) != net(x.index_fill(0, torch.tensor([5]), 9.0))).any(1)
    assert changed.nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("kind", ["explicit", "gated"])
@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"edge_attr": torch.ones(len(TYPES), 2)}, "without `edge_dim`"),
        ({"edge_weight": -torch.ones(len(TYPES))}, "at least 0"),
        ({"edge_weight": torch.ones(len(TYPES), 1)}, "`edge_weight` must be"),
    ],
)
def test_edge_features_are_never_dropped(kind, features, message):
    with pytest.raises(ValueError, match=message):
        Net(kind)(torch.randn(8, 5), **features)
