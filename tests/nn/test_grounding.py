import torch

from relvqa.nn import PhraseGrounding, RelationGrounding, Segments

COUNTS, LENGTHS = [3, 1, 2], [2, 4, 1]
NODES, WORDS = Segments.from_counts(COUNTS), Segments.from_counts(LENGTHS)


def test_relation_grounding_matches_its_equation():
    layer, log_fits, embedded = (
        RelationGrounding(4, 5, 3).double(),
        torch.randn(6, 2).double(),
        torch.randn(7, 5).double(),
    )
    regions, questions = torch.randn(6, 4).double(), torch.randn(3, 4).double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    edges = torch.tensor([(0, 1, 2), (0, 1, 1), (2, 0, 1), (1, 2, -1), (3, 3, 0), (5, 4, 2)])
    expected = []
    for rows, sentence, q in zip(torch.arange(6).split(COUNTS), embedded.split(LENGTHS), questions, strict=True):
        label_scores, c = (
            layer.label_scores(sentence.sum(0)).view(3, 2, 2),
            torch.einsum("id,kd,jd->ijk", regions, layer.similarity(q).view(2, 4), regions) / 2,
        )
        for i, j, label in edges[edges[:, 2] >= 0].tolist():
            c[i, j] += label_scores[label, 0]
            c[j, i] += label_scores[label, 1]
        expected.append(((c[rows][:, rows] + 2).sigmoid().log() * log_fits[rows].softmax(0).flip(1)).sum(1))
    actual, expected = (
        layer(log_fits, regions, embedded, questions, (edges.T[:2], edges[:, 2]), NODES, WORDS),
        torch.cat(expected),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), list(layer.parameters())) for out in (actual, expected))
    )


def test_the_alignment_loss_matches_its_equation():
    layer, regions, embedded = PhraseGrounding(4, 5, 2).double(), torch.randn(6, 4).double(), torch.randn(7, 5).double()
    scores = torch.stack(
        [
            torch.stack(
                [(image @ layer.word(sentence.sum(0)) * 0.7 / 2).exp().mean().log() for image in regions.split(COUNTS)]
            )
            for sentence in embedded.split(LENGTHS)
        ]
    )
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(3), reduction="none")
    torch.testing.assert_close(layer.compute_alignment_loss(regions, embedded, NODES, WORDS, 0.7), expected)


def test_padding_examples_do_not_change_the_alignment_loss():
    layer, regions, embedded = PhraseGrounding(4, 5, 2), torch.randn(6, 4), torch.randn(7, 5)
    unpadded = layer.compute_alignment_loss(
        regions[:4], embedded[:6], Segments.from_counts(COUNTS[:2]), Segments.from_counts(LENGTHS[:2]), 0.7
    )
    padded = layer.compute_alignment_loss(regions, embedded, NODES, WORDS, 0.7, mask=torch.tensor([1.0, 1.0, 0.0]))
    torch.testing.assert_close(padded, torch.cat([unpadded, torch.zeros(1)]))
