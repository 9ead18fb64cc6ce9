import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relvqa.nn import (
    CompleteGraph,
    Counter,
    GraphHeads,
    LabelledGraph,
    Linear,
    PrefixEmbedding,
    RareWordDropout,
    Recurrent,
    Segments,
    pool,
)
from relvqa.nn.dropout import dropout
from relvqa.utils.packing import Sequences


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("lengths", [[3, 1, 5, 2, 5], [1, 1]])
def test_recurrent_matches_torch_on_each_sequence(cell, static, lengths):
    layer, x = Recurrent(4, 6, cell).double(), torch.randn(sum(lengths), 4).double().requires_grad_()
    sequences = Sequences.from_segments(Segments.from_counts(lengths, width=7 if static else 1), static)
    leaves, direction = [x, *layer.parameters()], torch.randn(len(x), 6).double()

    def append_gradients(out):
        return out, torch.autograd.grad((out * direction).sum(), leaves)

    reference = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}[cell](4, 6)
    for name, parameter in layer.rnn.items():
        setattr(reference, name, parameter)
    expected = append_gradients(torch.cat([reference(part)[0] for part in x.split(lengths)]))
    torch.testing.assert_close(append_gradients(layer(x, sequences)), expected)
    torch.testing.assert_close(append_gradients(layer.run_fused(x, sequences)), expected)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=9))
def test_cross_attention_matches_torch_graph_by_graph(sizes):
    rows, columns = (list(side) for side in zip(*sizes, strict=True))
    groups = np.array_split(np.arange(len(sizes))[::-1], min(2, len(sizes)))
    graph = CompleteGraph(Segments.from_counts(rows, groups), Segments.from_counts(columns, groups))
    leaves = [torch.randn(sum(count), 6).double().requires_grad_() for count in (rows, columns, columns)]
    parts = zip(*(leaf.split(count) for leaf, count in zip(leaves, (rows, columns, columns), strict=True)), strict=True)
    heads = ([part.view(-1, 2, 3).transpose(0, 1) for part in triple] for triple in parts)
    expected = torch.cat(
        [torch.nn.functional.scaled_dot_product_attention(*h).transpose(0, 1).flatten(1) for h in heads]
    )
    actual = GraphHeads(2)(*leaves, graph)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in (actual, expected)))


def test_heads_on_a_labeled_graph_distinguish_directions():
    heads, x = GraphHeads(1, num_relations=2), torch.randn(3, 4)
    graph = LabelledGraph(
        Segments.from_counts([3]), torch.tensor([[0, 2], [1, 0]]), torch.tensor([1, 1]), directed=False
    )
    alpha = (x[0] @ x[1:].T / 2 + heads.label_score[:, 1, 0]).softmax(0)  # 0 -> 1 is outgoing, 2 -> 0 incoming
    torch.testing.assert_close(heads(x, x, x, graph)[0], alpha @ x[1:])


@pytest.mark.parametrize("rows", [(3,), (2, 4)])
@pytest.mark.parametrize("gain", [1.7, -0.2, 0])
@pytest.mark.parametrize("bias", [True, False])
def test_weight_norm_matches_its_equation(rows, gain, bias):
    layer, x = Linear(5, 7, bias, weight_norm=True).double(), torch.randn(*rows, 5).double().requires_grad_()
    layer.gain.data *= gain
    expected = x @ (layer.gain * layer.weight / layer.weight.square().sum().sqrt()).T + (layer.bias if bias else 0)
    torch.testing.assert_close(actual := layer(x), expected)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in (actual, expected)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("weight_norm", [True, False])
def test_large_products_are_the_same_through_onednn(weight_norm, monkeypatch):
    layer, x, results = (Linear(512, 600, weight_norm=weight_norm), torch.randn(520, 512, requires_grad=True), [])
    for preferred in (False, True):
        monkeypatch.setattr("relvqa.nn.kernels.matmul._PREFER_ONEDNN", preferred)
        out = layer(x).relu_()
        results.append([out, *torch.autograd.grad(out.square().sum() / 100, [x, *layer.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.8])
def test_dropout_drops_with_probability_p_and_keeps_the_mean(p):
    out = dropout(torch.ones(50_001, 4), p)
    torch.testing.assert_close(out.unique(), torch.tensor([0, 1 / (1 - p)]))
    assert ((out == 0).float().mean(0) - p).abs().max() < 0.01


def test_pooling_is_a_softmax_within_each_graph():
    x, scores = torch.randn(5, 3), torch.randn(5, 2)
    expected = [
        (s.softmax(0).T @ rows).flatten() for s, rows in zip(scores.split([2, 3]), x.split([2, 3]), strict=True)
    ]
    torch.testing.assert_close(pool(x, scores, Segments.from_counts([2, 3]))[0], torch.stack(expected))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=14))
def test_the_counter_counts_distinct_attended_boxes_for_any_weights(regions):
    regions = sorted(regions, key=lambda region: not region[1])[:10]
    counter = Counter()
    for weight in counter.parameters():
        weight.data.uniform_(-2, 2)
    box = torch.tensor([[100.0 * box_index, 0, 100 * box_index + 50, 50] for box_index, _ in regions])
    logits = torch.tensor([[60.0 if attended else -60.0] for _, attended in regions])
    out = counter(logits, box, Segments.from_counts([len(regions)]))[0, 0]
    expected = torch.eye(11)[len({box_index for box_index, attended in regions if attended})]
    torch.testing.assert_close(out / out.sum(), expected, atol=2e-3, rtol=0)


def test_a_few_rows_through_a_large_layer_match_float64():
    layer, x = Linear(1024, 1024), torch.randn(3, 1024, requires_grad=True)
    actual, expected = layer(x), (x.double() @ layer.weight.double().T + layer.bias).float()
    grad, inputs = torch.randn(3, 1024), [x, *layer.parameters()]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (actual, expected)))


def test_rare_words_are_dropped_by_their_count_in_training_only():
    layer, tokens = RareWordDropout(3, rarity=2), torch.tensor([1, 2]).repeat(5000)
    layer.count_tokens(torch.tensor([1] * 2 + [2] * 18))
    assert (layer(tokens) == 0).view(-1, 2).float().mean(0).tolist() == pytest.approx([0.5, 0.1], abs=0.03)
    assert torch.equal(layer.eval()(tokens), tokens)


def test_words_share_a_vector_for_each_prefix_that_they_share():
    words = ["giraffe", "giraffes", "girl", "zebra"]
    layer = PrefixEmbedding(len(words), 64)
    torch.nn.init.eye_(layer.table)
    layer.set_vocabulary(words)
    vectors = layer(torch.arange(4))
    assert (vectors @ vectors[0]).tolist() == [3, 3, 1, 0]
