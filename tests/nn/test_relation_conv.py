"""Each layer against its equation, written out node by node in float64."""

import math
from contextlib import nullcontext

import pytest
import torch
from support import random_boxes

from relvqa.nn import ExplicitRelationConv, GatedRelationConv, GraphHeads, ImplicitRelationConv, LabelledGraph, Segments
from relvqa.nn.conv import inputs
from relvqa.nn.fast import plain

IN, OUT, QUESTION, HEADS, RELATIONS, EDGE_DIM = 5, 3, 4, 2, 4, 6
COUNTS = [4, 1, 7, 2]
# Node 3 is isolated, 4 is a graph by itself, 0 -> 1 has parallel edges, and 5 -> 6 is listed twice.
EDGES = [
    (0, 0, 0),
    (0, 1, 1),
    (0, 1, 2),
    (1, 0, 3),
    (2, 1, 1),
    (4, 4, 0),
    (5, 6, 2),
    (5, 6, 2),
    (11, 7, 3),
    (12, 13, 1),
]


@pytest.fixture(autouse=True, params=["no blocks", "several blocks", "plain"])
def _form(request, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_UNBLOCKED_NODES", 10**9 if request.param == "no blocks" else 0)
    monkeypatch.setattr("relvqa.utils.blocks._BLOCK_OVERHEAD", 20)  # two blocks for COUNTS, each with padding
    with plain() if request.param == "plain" else nullcontext():
        yield


def build_edge_features(enabled):
    """Keywords for a layer, and each edge's attributes and weight as the equation takes them."""
    attr = torch.randn(len(EDGES), EDGE_DIM, dtype=torch.float64, requires_grad=True)
    weight = (torch.rand(len(EDGES), dtype=torch.float64) * 2 + 0.1).requires_grad_()
    if enabled:
        return {"edge_attr": attr, "edge_weight": weight}, attr, weight
    return {}, None, torch.ones_like(weight)


def build_inputs():
    x = torch.randn(sum(COUNTS), IN, dtype=torch.float64, requires_grad=True)
    question = torch.randn(len(COUNTS), QUESTION, dtype=torch.float64, requires_grad=True)
    edges = torch.tensor(EDGES).T
    return x, question, torch.repeat_interleave(torch.tensor(COUNTS)), edges[:2], edges[2]


def get_weight(linear):
    return linear.weight if linear.gain is None else linear.gain * linear.weight / linear.weight.norm()


def apply_projection(layer, x, question):
    """W [x; q] + b, as [copies, heads, width]"""
    weight = torch.cat([get_weight(layer.node), get_weight(layer.question)], dim=1)
    return (weight @ torch.cat([x, question]) + layer.question.bias).view(-1, HEADS, OUT)


def compute_box_weight(linear, a, b):
    (wa, ha), (wb, hb) = a[2:] - a[:2] + 1, b[2:] - b[:2] + 1
    dx, dy = ((a[:2] + a[2:]) / 2 - (b[:2] + b[2:]) / 2).abs()
    geometry = [math.log(max(dx / wa, 1e-3)), math.log(max(dy / ha, 1e-3)), math.log(wb / wa), math.log(hb / ha)]
    angles = torch.tensor([100 * g / 1000 ** (k / 8) for g in geometry for k in range(8)], dtype=torch.float64)
    return (linear.weight @ torch.cat([angles.sin(), angles.cos()]) + linear.bias).clamp(min=1e-6)


def assert_same_outputs_and_gradients(actual, expected, leaves):
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-7)
    direction = torch.randn_like(actual)
    gradients = (torch.autograd.grad((out * direction).sum(), leaves) for out in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("weight_norm", [False, True])
def test_implicit_matches_its_equation(weight_norm):
    conv = ImplicitRelationConv(IN, OUT, QUESTION, HEADS, weight_norm=weight_norm).double()
    torch.nn.init.normal_(conv.box_bias.linear.weight, std=0.3)  # so that some pairs hit the floor
    x, question, batch, _, _ = build_inputs()
    box, rows = random_boxes(len(x)).double(), []
    for i, graph in enumerate(batch):
        neighbors, q = (batch == graph).nonzero()[:, 0], question[graph]
        scores = [
            (apply_projection(conv.query, x[i], q) * apply_projection(conv.key, x[j], q))[0].sum(1) / OUT**0.5
            for j in neighbors
        ]
        mass = (
            torch.stack([compute_box_weight(conv.box_bias.linear, box[i], box[j]) for j in neighbors])
            * torch.stack(scores).exp()
        )
        values = torch.cat([apply_projection(conv.value, x[j], q) for j in neighbors])
        rows.append(((mass / mass.sum(0)).unsqueeze(2) * values).sum(0).relu().flatten())
    assert_same_outputs_and_gradients(
        conv(x, box, question, batch), torch.stack(rows), [x, question, *conv.parameters()]
    )


def list_incident_edges(i):
    """The edges that node `i` attends along: (edge, other end, 1 if it is incoming, label)."""
    outgoing = [(e, o, 0, label) for e, (s, o, label) in enumerate(EDGES) if s == i]
    return outgoing + [(e, s, 1, label) for e, (s, o, label) in enumerate(EDGES) if o == i != s]


def aggregate_messages(scores, messages, weights):
    weights = torch.stack(weights).unsqueeze(1)
    mass = weights * torch.stack(scores).exp()
    return ((weights * mass / mass.sum(0)).unsqueeze(2) * torch.stack(messages)).sum(0).flatten()


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("has_features", [True, False])
def test_explicit_matches_its_equation(dense, directed, has_features):
    options = {"dense": dense, "directed": directed, "edge_dim": EDGE_DIM if has_features else None}
    conv = ExplicitRelationConv(IN, OUT, QUESTION, RELATIONS, HEADS, **options).double()
    x, question, batch, edge_index, edge_type = build_inputs()
    features, attr, weight = build_edge_features(has_features)
    rows = []
    for i, graph in enumerate(batch):
        q = question[graph]
        scores, messages, weights = [], [], []
        for e, j, side, label in list_incident_edges(i):
            direction_index = (2 if j == i else side) * directed
            score = (
                apply_projection(conv.query, x[i], q)[0] * apply_projection(conv.key, x[j], q)[direction_index]
            ).sum(1) / OUT**0.5
            message = apply_projection(conv.value, x[j], q)[direction_index]
            if has_features:
                score = score + attr[e] @ conv.attr_score[side]
                message = message + torch.einsum("d,dhc->hc", attr[e], conv.attr_value[side])
            scores.append(score + conv.label_score[label])
            messages.append(message + conv.label_value[label])
            weights.append(weight[e])
        rows.append(aggregate_messages(scores, messages, weights).relu() if scores else x.new_zeros(HEADS * OUT))
    actual = conv(x, edge_index, edge_type, question, batch, **features)
    assert_same_outputs_and_gradients(actual, torch.stack(rows), [x, question, *features.values(), *conv.parameters()])


@pytest.mark.parametrize("has_features", [True, False])
def test_graph_heads_match_their_equation(has_features):
    heads = GraphHeads(HEADS, 0.0, RELATIONS, HEADS * OUT, EDGE_DIM if has_features else None).double()
    _, _, _, edge_index, edge_type = build_inputs()
    projected = torch.randn(3, sum(COUNTS), HEADS, OUT, dtype=torch.float64, requires_grad=True)
    query, key, value = projected
    features, attr, weight = build_edge_features(has_features)
    rows = []
    for i in range(sum(COUNTS)):
        scores, messages, weights = [], [], []
        for e, j, side, label in list_incident_edges(i):
            scores.append((query[i] * key[j]).sum(1) / OUT**0.5 + heads.label_score[side, label])
            messages.append(value[j] + heads.label_value[side, label])
            if has_features:
                scores[-1] = scores[-1] + attr[e] @ heads.attr_score[side]
                messages[-1] = messages[-1] + torch.einsum("d,dhc->hc", attr[e], heads.attr_value[side])
            weights.append(weight[e])
        rows.append(aggregate_messages(scores, messages, weights) if scores else value.new_zeros(HEADS * OUT))
    actual = heads(
        *projected.flatten(2), LabelledGraph(Segments.from_counts(COUNTS), edge_index, edge_type, False, **features)
    )
    assert_same_outputs_and_gradients(actual, torch.stack(rows), [projected, *features.values(), *heads.parameters()])


@pytest.mark.parametrize("has_features", [True, False])
def test_gated_matches_its_equation(has_features):
    conv = GatedRelationConv(IN, OUT, QUESTION, RELATIONS, HEADS, edge_dim=EDGE_DIM if has_features else None).double()
    x, question, batch, edge_index, edge_type = build_inputs()
    features, attr, weight = build_edge_features(has_features)
    relevance = torch.rand(len(x), HEADS, dtype=torch.float64)
    torch.nn.init.normal_(conv.project.weight, std=0.2)
    torch.nn.init.normal_(conv.label_value)
    query, key, value = conv.project(x).view(-1, 3, HEADS, OUT).unbind(1)
    query, key = (projected + (x @ conv.shared.T).view_as(projected) for projected in (query, key))
    rows = []
    for i, graph in enumerate(batch):
        table = conv.label_score(question[graph]).view(-1, 2, HEADS)
        gates, messages = [], []
        for j in (batch == graph).nonzero()[:, 0].tolist():
            score, message = (query[i] * key[j]).sum(1) / OUT**0.5, value[j]
            for e, (s, o, label) in enumerate(EDGES):
                for side in [side for side, ends in enumerate([(s, o), (o, s)]) if ends == (i, j)]:
                    c, b = table[label, side], conv.label_value[side, label]
                    if has_features:
                        c = c + attr[e] @ table[RELATIONS:, side]
                        b = b + torch.einsum("d,dhc->hc", attr[e], conv.attr_value[side])
                    score = score + weight[e] * c
                    message = message if side == 1 and s == o else message + weight[e] * b
            gates.append(relevance[j] * score.sigmoid())
            messages.append(message)
        gates = torch.stack(gates).unsqueeze(2)
        rows.append(((gates * torch.stack(messages)).sum(0) / (1 + gates.sum(0)).sqrt()).flatten())
    actual = conv(x, edge_index, edge_type, question, batch, relevance, **features)
    assert_same_outputs_and_gradients(actual, torch.stack(rows), [x, question, *features.values(), *conv.parameters()])


@pytest.mark.parametrize("dense", [True, False])
def test_no_edges_means_no_message(dense):
    conv = ExplicitRelationConv(IN, OUT, QUESTION, RELATIONS, HEADS, dense=dense).double()
    x, question, batch, edge_index, edge_type = build_inputs()
    for out in (
        conv(x, edge_index[:, :0], edge_type[:0], question, batch),
        conv(x, edge_index, edge_type * 0 - 1, question, batch),
    ):
        assert out.shape == (len(x), HEADS * OUT) and not out.any()
        assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


def test_attention_comes_with_its_edges():
    x, question, batch, edge_index, edge_type = build_inputs()
    conv = ExplicitRelationConv(IN, OUT, QUESTION, RELATIONS, HEADS).double()
    _, actual = conv.with_attention(x, edge_index, edge_type, question, batch)
    listed = torch.cat([actual.edge_index, actual.edge_type[None]]).T
    assert listed[~actual.incoming].tolist() == [list(edge) for edge in EDGES]
    assert listed[actual.incoming].tolist() == [[o, s, label] for s, o, label in EDGES if s != o]
    totals = torch.zeros(len(x), HEADS).double().index_add(0, actual.edge_index[0], actual.weight)
    torch.testing.assert_close(totals[:, 0], torch.isin(torch.arange(len(x)), edge_index).double())

    implicit = ImplicitRelationConv(IN, OUT, QUESTION, HEADS).double()
    _, actual = implicit.with_attention(x, random_boxes(len(x)), question, batch)
    assert sorted(actual.edge_index.T.tolist()) == (batch[:, None] == batch).nonzero().tolist()


def test_max_neighbours_excludes_later_senders():
    x, question, box = torch.randn(6, IN), torch.randn(1, QUESTION), random_boxes(6)
    pairs, changed = torch.ones(6, 6).nonzero().T, x.index_fill(0, torch.tensor([4]), 9.0)
    explicit = ExplicitRelationConv(IN, OUT, QUESTION, RELATIONS, max_neighbours=3)
    implicit = ImplicitRelationConv(IN, OUT, QUESTION, max_neighbours=3)
    for call in (lambda v: explicit(v, pairs, pairs[0] % 3, question), lambda v: implicit(v, box, question)):
        assert (call(x) != call(changed)).any(1).tolist() == [False] * 4 + [True, False]


@pytest.mark.parametrize(
    ("edge", "graphs", "message"),
    [
        ((0, 1, 4), 4, "num_relations"),
        ((0, 5, 1), 4, "different graphs"),
        ((0, 14, 1), 4, "must lie in"),
        ((0, 1, 1), 2, "one row per graph"),
    ],
)
def test_invalid_arguments_are_reported(edge, graphs, message):
    x, question, batch, _, _ = build_inputs()
    edge, conv = torch.tensor([edge]).T, ExplicitRelationConv(IN, OUT, QUESTION, RELATIONS).double()
    with pytest.raises(ValueError, match=message):
        conv(x, edge[:2], edge[2], question[:graphs], batch)
