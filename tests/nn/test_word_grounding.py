from itertools import product

import numpy as np
import pytest
import torch
from support import random_boxes
from torch.nn.functional import logsigmoid, one_hot, softplus

from relvqa.nn import Segments, WordGrounding
from relvqa.nn.pairs import PairSimilarity
from relvqa.utils.boxes import signed_geometry

COUNTS, LENGTHS = [3, 1, 2], [2, 4, 3]
GROUPS = [np.array([2, 0]), np.array([1])]
NODES, WORDS = Segments.from_counts(COUNTS, GROUPS), Segments.from_counts(LENGTHS, GROUPS)
EDGES = torch.tensor([(0, 1, 2), (0, 1, 1), (2, 0, 1), (1, 2, -1), (3, 3, 0), (5, 4, 2)])
SIZES = torch.tensor([[640.0, 480], [500, 500], [480, 640]]).double()


def compute_pair_features(pairs, x, box, edge_attr, edge_weight):
    """f [N, N, 2 * channels], over the whole batch."""
    u = x @ (torch.eye(3).repeat(1, 3)[:, : x.shape[1]] + pairs.similarity.weight).T
    f = {}
    for i, j in product(range(len(x)), repeat=2):
        relation = (
            pairs.geometry(signed_geometry(box[j], box[i], SIZES[NODES.batch[i]])).relu()
            + (i == j) * pairs.self_embedding
        )
        for (subject, target, label), a, w in zip(EDGES.tolist(), edge_attr, edge_weight, strict=True):
            leaving, entering = (w * (pairs.labels[label] + pairs.attributes(a)) * (label >= 0)).chunk(2)
            relation = relation + ((subject, target) == (i, j)) * leaving + ((subject, target) == (j, i)) * entering
        f[i, j] = torch.cat([relation, 2 * u[i] * u[j] / u[i].norm() / u[j].norm()])
    return torch.stack(list(f.values())).unflatten(0, (len(x), len(x)))


def compute_word_links(links, context):
    query, key, stop, bias = links.project(context).split([32, 32, 2, 2], dim=1)
    A = context.new_zeros(len(context), len(context))
    for t, s in product(range(len(context)), repeat=2):
        direction, start = (0, 2) if s > t else (1, -3)
        between = softplus(stop[min(t, s) + 1 : max(t, s), direction] - 2.5).sum()
        A[t, s] = (query[t] @ key[s] / 32**0.5 + bias[t, direction] + start - between).sigmoid() * (s != t)
    return A


def compute_grounding(layer, x, f, e, c, matches):
    """log p and v of one question."""
    logits = layer.word(e) @ x.T / x.shape[1] ** 0.5 + 0.3 * layer.word_bias(e)
    n = torch.zeros(len(e), 1)
    if matches is not None:
        log_matches = logsigmoid(matches[:, : len(e)].T)
        best = log_matches.amax(1, keepdim=True)
        b, presence = (0.3 * layer.match_gain(e)).chunk(2, dim=1)
        logits = logits + (1 + b) * (log_matches - best) + presence * (best / 3 + 1)
        n = (best.exp() / 0.88).clamp(max=1)
    m = logsigmoid(logits)
    z = torch.einsum("td,ijd->tij", (1 - n) * layer.relation(e), torch.cat([f, torch.ones_like(f[..., :1])], dim=2))
    r = torch.zeros_like(m)
    for _ in range(layer.hops):
        a = (compute_word_links(layer.links, c) @ (m + r)).softmax(1)
        r = (torch.einsum("tj,tij->ti", a, (z + 3).sigmoid()) + 1e-6).log()
    position = ((torch.arange(len(e)) + 0.5) / len(e)).unsqueeze(1)
    g, shifted_g = ((layer.membership(c) + (2 * t - 1) * layer.slope).sigmoid() for t in (position, position - 0.25))
    v = ((m.T @ g).softmax(0) * torch.einsum("tk,tj,tij->ik", shifted_g, a, z)).sum(0)
    return m.T @ g + r.T @ shifted_g, v


@pytest.mark.parametrize("batches", [(NODES, WORDS), (NODES.batch, WORDS.batch)], ids=["segments", "vectors"])
@pytest.mark.parametrize(("hops", "matched", "width"), [(1, False, None), (3, True, 7)])
def test_it_matches_its_equation(batches, hops, matched, width):
    layer = WordGrounding(4, 5, 2, 3, hops=hops, pair_channels=3, edge_dim=2, matched=matched, feature_channels=width)
    layer = layer.double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    x, embedded, context = torch.randn(6, 4).double(), torch.randn(9, 5).double(), torch.randn(9, 4).double()
    box, edge_attr, edge_weight = random_boxes(6).double(), torch.randn(6, 2).double(), torch.rand(6).double()
    matches = 3 * torch.randn(6, 4).double() if matched else None
    features = torch.randn(6, width).double() if width else None

    f = compute_pair_features(layer.pairs, features if width else x, box, edge_attr, edge_weight)
    questions = zip(torch.arange(6).split(COUNTS), embedded.split(LENGTHS), context.split(LENGTHS), strict=True)
    per_question = [
        compute_grounding(layer, x[i], f[i][:, i], e, c, matches[i] if matched else None) for i, e, c in questions
    ]
    expected = torch.cat([log_p for log_p, _ in per_question]), torch.stack([v for _, v in per_question])
    extras = {"box": box, "image_size": SIZES, "matches": matches, "edge_attr": edge_attr, "edge_weight": edge_weight}
    actual = layer(x, EDGES.T[:2], EDGES[:, 2], embedded, context, *batches, features=features, **extras)[:2]

    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    losses = (log_p.square().sum() + v.square().sum() for log_p, v in (actual, expected))
    gradients = (torch.autograd.grad(loss, list(layer.parameters())) for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


def test_before_any_training_a_word_finds_the_region_of_its_name():
    layer = WordGrounding(8, 8, 2, geometry=False, matched=True)
    matches = torch.full((3, 6), -6.0)
    matches[2, 1] = matches[0, 5] = 2  # "the CAT is under the BOWL"
    no_edges = torch.zeros(2, 0, dtype=torch.long)
    words = 0.1 * torch.randn(6, 8)
    actual = layer(torch.randn(3, 8), no_edges, no_edges[0], words, words, matches=matches)
    assert actual.log_fits.argmax(0).tolist() == [2, 0]


def test_before_any_training_each_shared_attribute_shows_alone():
    color, shape = torch.randint(8, (20,)), torch.randint(3, (20,))
    x = 5.0 * torch.cat([one_hot(color, 8), one_hot(shape, 3)], dim=1)
    units = PairSimilarity(11, 32)(x, Segments.from_counts([20]))[0][0]
    similarity = 2 * units * units.unsqueeze(1)
    torch.testing.assert_close(similarity[..., :8].sum(2), (color == color.unsqueeze(1)).float())
    torch.testing.assert_close(similarity[..., 8:].sum(2), (shape == shape.unsqueeze(1)).float())


def test_a_missing_input_is_named():
    inputs = torch.randn(3, 4), EDGES.T[:2, :2], EDGES[:2, 2], torch.randn(2, 5), torch.randn(2, 4)
    with pytest.raises(ValueError, match="`box` and `image_size`"):
        WordGrounding(4, 5, 2, 3)(*inputs)
    with pytest.raises(ValueError, match="matched=True"):
        WordGrounding(4, 5, 2, 3, geometry=False)(*inputs, matches=torch.zeros(3, 2))
    with pytest.raises(ValueError, match="`feature_channels`"):
        WordGrounding(4, 5, 2, 3, geometry=False)(*inputs, features=torch.zeros(3, 4))
