"""Hashing, matching, reading and copying terms, against their equations on strings."""

import math
import random

import pytest
import torch

from relvqa.nn import CopyHead, Edges, GraphTerms, MatchReader, Segments, TermEmbedding, hash_terms, match_words
from relvqa.nn.text.terms import contains_word

NAMES = ["dog", "cat", "dining table", "table", "tennis ball", "kite"]
ATTRIBUTES = ["red", "dark red", "wooden", "tennis"]
LABELS = ["self", "on", "sitting on", "to the left of"]
WORDS = ["the", "dog", "table", "red", "on", "left", "tennis", "self", "what"]
ANSWERS = ["yes", "dog", "table", "dining table", "red", "on", "sitting on", "self"]


class Example:
    """Three random graphs with questions, as strings and as a packed batch."""

    def __init__(self, seed):
        generator = random.Random(seed)
        torch.manual_seed(seed)
        self.nodes, self.words = Segments.from_aligned_batches(
            torch.tensor([0, 0, 0, 1, 2, 2]), torch.zeros(6), torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 2]), torch.zeros(9)
        )
        self.terms = [[generator.choice(NAMES), *generator.choices([*ATTRIBUTES, ""], k=2)] for _ in range(6)]
        self.question = generator.choices(WORDS, k=9)
        pairs = self.nodes.list_pairs()
        weights = torch.rand(pairs.shape[1]).double()
        self.edges = Edges(pairs, torch.randint(-1, len(LABELS), weights.shape), edge_weight=weights)
        node_terms = torch.stack([hash_terms(terms) for terms in self.terms])
        self.hashes = GraphTerms(node_terms, *map(hash_terms, (self.question, LABELS, ANSWERS)))

    def list_words(self, graph):
        return [(row, word) for row, word in enumerate(self.question) if self.words.batch[row] == graph]

    def list_edges(self):
        rows = zip(*self.edges.edge_index.tolist(), self.edges.edge_type, self.edges.edge_weight, strict=True)
        return [(i, j, LABELS[label], weight.item()) for i, j, label, weight in rows if label >= 0 and i != j]


@pytest.fixture(params=range(4))
def example(request):
    return Example(request.param)


@pytest.mark.parametrize(
    ("word", "term", "expected"),
    [
        *[(word, term, True) for word, term in [("rides", "riding"), ("sits", "sitting on"), ("Dogs", "dog")]],
        *[(word, term, True) for word, term in [("boxes", "box"), ("berries", "berry"), ("women", "woman")]],
        *[(word, term, False) for word, term in [("man", "woman"), ("cat", "catcher"), ("is", "i"), ("", "")]],
    ],
)
def test_a_word_matches_its_inflections_only(word, term, expected):
    assert contains_word(hash_terms([term]), hash_terms([word])).item() == expected


def test_the_hashes_that_stored_weights_depend_on_are_fixed():
    assert hash_terms(["Riding on"]).tolist() == [[2711797644626805698, 8663430394219652182, 3916411367158357519, 0, 0]]


def test_an_embedding_is_the_scaled_sum_of_its_rows():
    embedding = TermEmbedding(4, rows=50)
    hashes = hash_terms(["dining table", ""])
    rows = [1 + value % 49 for value in hashes[0].tolist() if value]
    expected = torch.stack([embedding.table[rows].sum(0) / math.sqrt(3), torch.zeros(4)])
    torch.testing.assert_close(embedding(hashes), expected)


def test_matches_follow_the_spelling(example):
    hashes = example.hashes
    actual = match_words(hashes.nodes, hashes.words, hashes.labels, example.edges, example.nodes, example.words)
    expected = torch.zeros(6, 4, 5)
    for node, (name, *attributes) in enumerate(example.terms):
        for column, (_, word) in enumerate(example.list_words(example.nodes.batch[node])):
            edges = [edge for edge in example.list_edges() if word in edge[2].split()]
            sums = [min(1, sum(edge[3] for edge in edges if edge[end] == node)) for end in (0, 1)]
            in_attribute = any(word in attribute.split() for attribute in attributes)
            expected[node, column] = torch.tensor([word in name.split(), word == name, in_attribute, *sums])
    torch.testing.assert_close(actual, expected)


def test_the_reader_follows_its_equation(example):
    reader = MatchReader(6, 3, kinds=2).double()
    matches = torch.rand(6, 4, 2).double()  # also beyond the end of a question
    states = torch.randn(9, 6).double()
    values = reader.values(states).view(9, 2, 6)
    outputs = reader(matches, states, example.nodes, example.words)
    presence = reader.embed_presence(matches, example.nodes, example.words)
    for node, graph in enumerate(example.nodes.batch):
        rows = [row for row, _ in example.list_words(graph)]
        weights = matches[node, : len(rows)]
        expected = sum(weights[:, k] @ values[rows, k] / max(1, weights[:, k].sum()) for k in range(2))
        torch.testing.assert_close(outputs[node], expected)
        best_matches = matches[example.nodes.batch == graph, : len(rows)].amax(0)
        torch.testing.assert_close(presence[rows], best_matches @ reader.presence)


def test_the_copy_head_follows_its_equation(example):
    head = CopyHead(6, 5, 4).double()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    shapes = (3, len(ANSWERS)), (3, 5), (6, 6), (9, 6), (len(ANSWERS), 4)
    logits, joint, x, states, embeddings = (torch.randn(shape).double() for shape in shapes)
    attention = example.nodes.softmax(torch.randn(6, 1).double())
    inputs = x, states, embeddings, example.hashes, example.edges, example.nodes, example.words
    actual = head(logits, joint, attention, *inputs)

    gains = head.mention(states)
    for graph in range(3):
        words = example.list_words(graph)
        biases = head.kind_bias(joint[graph])
        subject_query, object_query = head.endpoints(joint[graph]).chunk(2)
        for column, answer in enumerate(ANSWERS):
            total = (logits[graph, column] + sum(gains[row, 1] for row, word in words if word == answer)).exp()
            mention = sum(gains[row, 0] for row, word in words if word in answer.split())
            for node in (example.nodes.batch == graph).nonzero()[:, 0]:
                for slot, term in enumerate(example.terms[node]):
                    total = total + (term == answer) * attention[node, 0] * (biases[min(slot, 1)] + mention).exp()
            for i, j, label, weight in example.list_edges():
                if label == answer and example.nodes.batch[i] == graph:
                    total = total + weight * (biases[2] + (subject_query @ x[i] + object_query @ x[j]) / 6**0.5).exp()
            expected = total.log() + head.query(joint[graph]) @ embeddings[column] / 2
            torch.testing.assert_close(actual[graph, column], expected)
