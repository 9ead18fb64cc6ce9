import pytest
import torch
from support import random_boxes
from torch.nn.functional import logsigmoid

from relvqa.nn import AnchorGeometry, PhraseMatching, Segments
from relvqa.utils.boxes import normalize_boxes, signed_geometry

COUNTS, LENGTHS = [6, 1, 2], [2, 4, 1]
NODES, WORDS = Segments.from_counts(COUNTS), Segments.from_counts(LENGTHS)


def randomize_weights(layer):
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return layer.double()


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected)))


@pytest.mark.parametrize("batches", [(NODES, WORDS), (NODES.batch, WORDS.batch)], ids=["segments", "vectors"])
def test_phrase_matching_matches_its_equation(batches):
    layer = randomize_weights(PhraseMatching(5, 3))
    logits = torch.randn(9, 4).double().requires_grad_()
    context = torch.randn(7, 5).double()
    expected = []
    for image_logits, sentence in zip(logits.split(COUNTS), context.split(LENGTHS), strict=True):
        m = logsigmoid(image_logits[:, : len(sentence)])
        a = (sentence @ layer.select.weight.T + m.amax(0).outer(layer.presence)).softmax(0)
        expected.append(m @ a)
    actual = layer(logits, context, *batches)
    assert_same_with_gradients(actual, torch.cat(expected), [logits, *layer.parameters()])


@pytest.mark.parametrize("batch", [NODES, NODES.batch], ids=["segments", "vector"])
@pytest.mark.parametrize("candidates", [3, 8])
def test_anchor_geometry_matches_its_equation(batch, candidates):
    layer = randomize_weights(AnchorGeometry(5, 2, candidates, hidden=4))
    fits = torch.randn(9, 2).double().requires_grad_()
    box = random_boxes(9).double()
    sizes = torch.tensor([[640.0, 480], [500, 500], [480, 640]]).double()
    questions = torch.randn(3, 5).double()
    expected = torch.zeros(9, 2).double()
    for rows, size, q in zip(torch.arange(9).split(COUNTS), sizes, questions, strict=True):
        for k, relation in enumerate(layer.relation(q).chunk(2)):
            scores = fits[rows, k] + normalize_boxes(box[rows], size) @ layer.salience.weight[k]
            top_indices = scores.argsort(descending=True)[:candidates]
            for i in rows:
                terms = [relation @ layer.pair(signed_geometry(box[j], box[i], size)).relu() for j in rows[top_indices]]
                expected[i, k] = (scores[top_indices].softmax(0) * torch.stack(terms).exp()).sum().log()
    actual = layer(fits, box, sizes, questions, batch)
    assert_same_with_gradients(actual, expected, [fits, *layer.parameters()])
