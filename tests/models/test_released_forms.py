"""ReGAT's and DFAF's options for their published implementations, against equations written out in float64."""

from dataclasses import replace

import pytest
import torch
from support import are_different, build_model, collate_samples, random_samples

from relvqa.nn import FusionInput
from relvqa.nn.fast import plain
from relvqa.utils.boxes import embed_sinusoids, relative_geometry
from relvqa.utils.errors import InputError

HEADS = 2
# Node 3 has no edge, not even a self-loop, and node 2 has only an outgoing one.
EDGES = [(0, 0, 0), (1, 1, 0), (0, 1, 4), (0, 1, 2), (1, 0, 3), (2, 1, 5)]


def create_batch():
    batch = collate_samples(random_samples([4], [5]))
    edges = torch.tensor(EDGES).T
    return replace(batch, features=batch.features.double(), edge_index=edges[:2], edge_type=edges[2])


def build_regat(**options):
    return build_model("regat", channels=8, heads=HEADS, boxes=False, **options).double()


def apply_conditioned(layer, x, question):
    weight = torch.cat([layer.node.weight, layer.question.weight], dim=1)
    return torch.cat([x, question.expand(len(x), -1)], dim=1) @ weight.T + layer.question.bias


def compute_weighted_sum(layer, x, question, box, side):
    """One branch, before any ReLU. `side` is None for the implicit graph."""
    query, key, value = (
        apply_conditioned(part, x, question).view(len(x), HEADS, -1) for part in (layer.query, layer.key, layer.value)
    )
    out = torch.zeros_like(value)
    for i in range(len(x)):
        if side is None:
            others = list(range(len(x)))
            embedding = embed_sinusoids(relative_geometry(box[i].expand_as(box), box))
            bias = layer.box_bias.linear(embedding).clamp(min=1e-6).log()
            messages = value
        else:
            others = [edge[1 - side] for edge in EDGES if edge[side] == i]
            labels = [edge[2] for edge in EDGES if edge[side] == i]
            bias = layer.label_score[labels]
            messages = value[others] + layer.label_value[labels]
        alpha = ((query[i] * key[others]).sum(2) / query.shape[2] ** 0.5 + bias).softmax(0)
        out[i] = (alpha.unsqueeze(2) * messages).sum(0)
    return out.flatten(1)


@pytest.mark.parametrize(
    ("graph", "self_term", "second_branch"),
    [
        ("implicit", True, False),
        ("implicit", False, True),
        ("implicit", True, True),
        ("spatial", False, True),
        ("spatial", True, True),
    ],
)
def test_regat_sums_its_self_term_and_branches_before_the_relu(graph, self_term, second_branch):
    model = build_regat(graph=graph, self_term=self_term, second_branch=second_branch)
    batch = create_batch()
    question = torch.randn(1, 8).double()
    x = model.region(batch.features)
    sides = (None, None) if graph == "implicit" else (0, 1)
    total = compute_weighted_sum(model.layers[0], x, question, batch.box.double(), sides[0])
    if second_branch:
        total += compute_weighted_sum(model.second_branches[0], x, question, batch.box.double(), sides[1])
    if self_term:
        total += apply_conditioned(model.self_terms[0], x, question)
    torch.testing.assert_close(model.encode_relations(batch, question), x + total.relu())
    with plain():
        torch.testing.assert_close(model.encode_relations(batch, question), x + total.relu())


def test_regat_output_dropout_skips_the_residual():
    model = build_regat(output_dropout=0.5)
    batch = create_batch()
    question = torch.randn(1, 8).double()
    x = model.region(batch.features)
    undropped = model.encode_relations(batch, question) - x
    dropped = model.train().encode_relations(batch, question) - x
    keep_mask = dropped.abs() > 1e-9
    torch.testing.assert_close(dropped, 2 * undropped * keep_mask)
    assert 0 < keep_mask.sum() < (undropped > 1e-9).sum()


def test_regat_fuses_the_last_real_state_and_relates_by_the_pooled_one():
    model = build_regat(last_state=True)
    batch = collate_samples(random_samples([4, 4], [2, 5]), width=8)
    batch = replace(batch, features=batch.features.double())
    states = model.encoder(batch.tokens, batch.sequences)
    x = model.encode_relations(batch, model.pool(states, batch.words)[0])
    last = states[[int((batch.words.batch == question).nonzero().max()) for question in range(2)]]
    joint, _ = model.fusion(FusionInput(x, batch.box, batch.regions, states, batch.words, last))
    torch.testing.assert_close(model(batch).logits, model.classifier(joint))


@pytest.mark.parametrize(
    "options",
    [
        {"self_term": True, "conv": "GCNConv"},
        {"second_branch": True, "graph": "none"},
        {"second_branch": True, "graph": "spatial", "directed": False},
        {"last_state": True, "fusion": "ban"},
    ],
    ids=str,
)
def test_regat_refuses_an_option_that_it_cannot_apply(options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_regat(**options)


def apply_affine(layer, x):
    return x @ (layer.gain * layer.weight / layer.weight.norm()).T + layer.bias


def compute_attention(flow, x, y, gate=1.0):
    query = gate * apply_affine(flow.query, x)
    key = gate * apply_affine(flow.key, y)
    return (query @ key.T / x.shape[1] ** 0.5).softmax(1) @ apply_affine(flow.value, y)


def compute_inter_flow(flow, x, y):
    return apply_affine(flow.out[1], torch.cat([x, compute_attention(flow, x, y)], dim=1))


def compute_intra_flow(flow, x, y):
    return apply_affine(
        flow.out[1], x + compute_attention(flow, x, x, 1 + apply_affine(flow.gate, y.mean(0)).sigmoid())
    )


def test_dfaf_adds_each_flow_to_its_input():
    model = build_model("dfaf", channels=8, heads=1, blocks=2, boxes=False, weight_norm=True).double()
    batch = create_batch()
    r = apply_affine(model.region.features, batch.features)
    e = apply_affine(model.word, model.encoder(batch.tokens, batch.sequences))
    for block in range(2):
        r, e = (
            r + compute_inter_flow(model.region_inter[block], r, e),
            e + compute_inter_flow(model.word_inter[block], e, r),
        )
        r, e = (
            r + compute_intra_flow(model.region_intra[block], r, e),
            e + compute_intra_flow(model.word_intra[block], e, r),
        )
    hidden = apply_affine(model.classifier[0], r.mean(0) * e.mean(0)).relu()
    torch.testing.assert_close(model(batch).logits[0], apply_affine(model.classifier[3], hidden))


@pytest.mark.parametrize("option", ["input_dropout", "classifier_dropout"])
def test_dfaf_drops_in_training_only(option):
    batch = collate_samples(random_samples([4], [5]))
    expected = build_model("dfaf").train()(batch).logits
    model = build_model("dfaf", **{option: 0.5})
    assert not are_different(model(batch).logits, expected)
    assert are_different(model.train()(batch).logits, expected)
