"""The fast paths against the plain forms."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn.inits import reset

from relvqa import nn
from relvqa.nn.fast import plain
from relvqa.nn.fusion import FUSIONS
from relvqa.nn.fusion.bilinear import power_normalize
from relvqa.nn.kernels import matmul
from relvqa.nn.kernels.weight_casting import cast_weights
from relvqa.utils.packing import Segments, Sequences

WORDS = Segments.from_counts([3, 1, 2])
SEQUENCES = Sequences.from_segments(WORDS)


class BoundLayer(torch.nn.Module):
    """A layer with everything but its rows x [6, 3] fixed."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call

    def forward(self, x):
        return self.call(self.layer, x)


def apply_twice(layer, x):
    return layer(layer(x).tanh())


def run_attention_lstm(layer, x):
    return layer(x, SEQUENCES, layer.build_memory(x.cos(), WORDS))[0]


CASES = {
    "weight norm": lambda: BoundLayer(nn.Linear(3, 3, weight_norm=True), apply_twice),
    "gru": lambda: BoundLayer(nn.Recurrent(3, 2), lambda layer, x: layer(x, SEQUENCES)),
    "lstm": lambda: BoundLayer(nn.Recurrent(3, 2, "lstm"), lambda layer, x: layer(x, SEQUENCES)),
    "torch's gru": lambda: BoundLayer(nn.Recurrent(3, 2), lambda layer, x: layer.run_fused(x, SEQUENCES)),
    "attention lstm": lambda: BoundLayer(nn.AttentionLSTM(3, 3, 2, 2), run_attention_lstm),
    "signed root": lambda: BoundLayer(nn.Linear(3, 3), lambda layer, x: power_normalize(layer(x))),
}


@pytest.mark.parametrize("case", CASES)
def test_first_and_second_derivatives_match_finite_differences(case):
    module = CASES[case]().double()
    names, parameters = zip(*module.named_parameters(), strict=True)
    leaves = torch.randn(6, 3).double().requires_grad_(), *parameters

    def call_module(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

    assert gradcheck(call_module, leaves, fast_mode=True)
    assert gradgradcheck(call_module, leaves, fast_mode=True)
    # gradgradcheck does not check the first derivative under create_graph=True.
    first, second = (
        torch.autograd.grad(call_module(*leaves).sin().sum(), leaves, create_graph=g) for g in (False, True)
    )
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("case", [case for case in CASES if case != "torch's gru"])
def test_torch_func_and_export_run_the_plain_form(case):
    module = CASES[case]().double()
    x = torch.randn(6, 3).double()
    torch.testing.assert_close(torch.func.jacrev(module)(x), torch.autograd.functional.jacobian(module, x))
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))


@pytest.mark.parametrize("weight_norm", [False, True])
@pytest.mark.parametrize("rows", [(1,), (64,), (203,), (3, 7)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_padded_bf16_products_match_float64(rows, weight_norm, create_graph):
    layer = nn.Linear(24, 40, weight_norm=weight_norm)
    reference_layer = copy.deepcopy(layer).double()
    x = torch.randn(*rows, 24, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    with plain():
        expected = reference_layer(x.double())
    actual_gradients = torch.autograd.grad(
        out.float().square().sum(), [x, *layer.parameters()], create_graph=create_graph
    )
    expected_gradients = torch.autograd.grad(expected.square().sum(), [x, *reference_layer.parameters()])
    assert out.dtype == torch.bfloat16
    for actual, reference in zip((out, *actual_gradients), (expected, *expected_gradients), strict=True):
        assert (actual - reference).norm() < 0.02 * reference.norm()


class ProductShapes(TorchDispatchMode):
    """The products that oneDNN runs, for each of which it builds and keeps a kernel."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        in_bf16 = name in ("mm", "addmm", "bmm", "baddbmm", "mv") and tensors[-1].dtype == torch.bfloat16
        if in_bf16 or "linear" in name:
            self.shapes.add((name, *(tensor.shape for tensor in tensors)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("bf16", [True, False])
def test_the_number_of_product_shapes_stops_growing(bf16, monkeypatch):
    if not (bf16 or torch.backends.mkldnn.is_available()):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "_PREFER_ONEDNN", True)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_MULTIPLICATIONS", 0)
    encoder = nn.QuestionEncoder(20, 8, 8)
    fusion = nn.BUTDFusion(8, 8, 8)
    random = np.random.default_rng(0)

    def count_shapes(batches):
        counts = []
        with ProductShapes() as shapes:
            for _ in range(batches):
                regions = Segments.from_counts(random.integers(10, 55, 64))
                words = Segments.from_counts(random.integers(3, 7, 64))
                with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                    states = encoder(words.position, Sequences.from_segments(words))
                    x = torch.randn(len(regions.batch), 8)
                    joint, _ = fusion(nn.FusionInput(x, None, regions, states, words, words.last(states)))
                joint.sum().backward()
                counts.append(len(shapes.shapes))
        return counts

    counts = count_shapes(60)
    assert 0 < counts[-1] < 120
    assert counts[-1] - counts[29] <= 15  # the rarest sizes still add shapes
    if bf16:
        with plain():
            assert count_shapes(20)[-1] > 150


def test_rounding_up_adds_few_rows():
    rows = np.arange(256, 4096)
    rounded = np.array([matmul.round_row_count(int(count)) for count in rows])
    assert (rounded >= rows).all()
    assert (rounded / rows).mean() < 1.02
    assert len(set(rounded)) < 100


def test_casting_weights_together_does_not_break_a_compiled_graph():
    layer = nn.FC(3, 4)
    x = torch.randn(5, 3)

    def forward(x):
        with cast_weights(layer):
            return layer(x)

    torch.testing.assert_close(torch.compile(forward, fullgraph=True, backend="eager")(x), layer(x))


def test_dropout_follows_torchs_seed():
    layer, x = nn.Dropout(0.5), torch.ones(1000)
    state = torch.get_rng_state()
    first = layer(x)
    assert not torch.equal(layer(x), first)
    torch.set_rng_state(state)
    assert torch.equal(layer(x), first)


@pytest.mark.parametrize("form", [nullcontext, plain])
def test_a_wrong_width_or_dtype_is_rejected(form):
    layer = nn.Linear(4, 4, weight_norm=True)
    for x in (torch.ones(3, 1), torch.ones(3, 4, dtype=torch.long)):
        with form(), pytest.raises(RuntimeError):
            layer(x)


LAYERS = {
    "FC": lambda: nn.FC(64, 64),
    "ConditionedLinear": lambda: nn.ConditionedLinear(64, 64, 64, weight_norm=True),
    "QuestionEncoder": lambda: nn.QuestionEncoder(3, 200, 64, second="tfidf"),
    "RecurrentStack": lambda: nn.RecurrentStack(64, 64, bidirectional=True),
    "AttentionLSTM": lambda: nn.AttentionLSTM(64, 64, 64, 64),
    "PrefixEmbedding": lambda: nn.PrefixEmbedding(20, 64),
    "DenseCoAttention": lambda: nn.DenseCoAttention(64, 2, 3),
    **{name: lambda cls=cls: cls(64, 64, 64, **cls.paper | cls.small) for name, cls in FUSIONS.items()},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_resets_to_the_distribution_that_it_was_built_with(name):
    built = LAYERS[name]()
    layer = pickle.loads(pickle.dumps(built))
    for parameter in layer.parameters():
        parameter.data.fill_(1000)
    reset(layer)
    for (key, reset_parameter), first in zip(layer.named_parameters(), built.parameters(), strict=True):
        assert reset_parameter.abs().max() < 1000, key
        if first.numel() >= 64:
            assert reset_parameter.norm().item() == pytest.approx(first.norm().item(), rel=0.25), key
    for module in layer.modules():
        if isinstance(module, nn.Linear) and module.gain is not None:
            torch.testing.assert_close(module.gain, module.weight.norm())


def test_a_lazy_layer_takes_its_width_from_an_input_or_from_saved_weights():
    first, second = (nn.ConditionedLinear(-1, -1, 5, weight_norm=True) for _ in range(2))
    second.load_state_dict(first.state_dict())
    first = pickle.loads(pickle.dumps(first))
    inputs = torch.randn(6, 3), torch.randn(3, 7), WORDS
    out = first(*inputs)
    second.load_state_dict(first.state_dict())
    assert second.node.weight.shape == (5, 3)
    torch.testing.assert_close(second(*inputs), out)
    torch.testing.assert_close(first.node.gain, first.node.weight.norm())
