"""The ranking of edges, against a loop over edited PyG items and against a planted model."""

from types import SimpleNamespace

import pytest
import torch
from support import ROOT, build_model, collate_samples, random_images, random_samples

import relvqa
from relvqa.data.store import write_store
from relvqa.evaluation.edge_effects import EdgeAblation, find_supporting_edges
from relvqa.evaluation.edge_removal import forward_with_edges, list_edges
from relvqa.models import Output
from relvqa.models.base import GraphModel

USER_CONV = f"{ROOT}/examples/new_layer.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The image of train has 4 regions, and that of val 40."""
    directory = tmp_path_factory.mktemp("data")
    write_store(directory / "regions.h5", random_images(1, regions=4) + random_images(1, regions=40, first_id=2))
    for split, image in (("train", 1), ("val", 2)):
        rows = "".join(f"{image},is it {answer},{answer}\n" for answer in "abc")
        (directory / f"{split}.csv").write_text("image_id,question,answer\n" + rows)
    return directory


def compute_literal_effects(model, item):
    def compute_logits(keep_mask):
        return model(item.edge_subgraph(keep_mask | (item.edge_index[0] == item.edge_index[1]))).logits[0].double()

    def compute_log_odds(keep_mask):
        return compute_logits(keep_mask).softmax(0)[answer].logit().item()

    all_edges = torch.ones(item.num_edges, dtype=torch.bool)
    answer = compute_logits(all_edges).argmax()
    baseline = compute_log_odds(all_edges) - compute_log_odds(~all_edges)
    pairs = [tuple(sorted(pair)) for pair in item.edge_index.T.tolist()]
    masks = {pair: torch.tensor([other == pair for other in pairs]) for pair in pairs if pair[0] != pair[1]}
    return {pair: (baseline - compute_log_odds(~mask) + compute_log_odds(mask)) / 2 for pair, mask in masks.items()}


@pytest.mark.parametrize(
    ("name", "graph", "options"),
    [
        ("regat", "spatial", {}),
        ("regat", "spatial", {"conv": USER_CONV}),
        ("multigraph", "spatial", {}),
        ("mcan", f"{ROOT}/graphs/offsets.py", {"layers": 1}),
    ],
)
@torch.no_grad()
def test_effects_equal_those_of_a_loop_over_edited_items(data, name, graph, options):
    dataset = relvqa.VQADataset(data, graph=graph)
    model = relvqa.create_model(name, dataset=dataset, size="small", channels=16, **options).eval()
    model.feature_scale = 1.0  # as in `dataset.loader`
    pairs, effects = EdgeAblation(SimpleNamespace(model=model), dataset.loader).rank_pairs()
    expected = compute_literal_effects(model, dataset[0])
    assert dict(zip(map(tuple, pairs.tolist()), effects.tolist(), strict=True)) == pytest.approx(expected, abs=2e-6)
    assert effects[0] - effects[-1] > 5e-5 and effects.tolist() == sorted(effects.tolist(), reverse=True)


class PlantedModel(GraphModel):
    """Answer 0 has the logit 30, which saturates its probability, plus 10 if any of `edges` is present."""

    def __init__(self, sizes, edges):
        super().__init__()
        self.sizes = sizes
        self.edges = edges

    def forward(self, batch):
        triples = torch.column_stack([*batch.regions.position[batch.edge_index], batch.edge_type])
        is_planted = (triples[:, None] == self.edges).all(2).any(1)
        logits = torch.tensor([30.0, 0, 0]).repeat(batch.regions.size, 1)
        logits[batch.regions.batch[batch.edge_index[0, is_planted]], 0] = 40
        return Output(logits, logits, logits)


@pytest.mark.parametrize(("planted_count", "effect"), [(0, None), (1, 10), (2, 5)])
def test_planted_edges_are_found_among_hundreds_even_if_redundant(data, planted_count, effect):
    dataset = relvqa.VQADataset(data, "val", graph="spatial")
    item = dataset[0]
    triples = torch.column_stack([*item.edge_index, item.edge_type])
    assert len(triples) > 400
    planted = triples[triples[:, 0] > triples[:, 1]][[100, 200][:planted_count]]
    labels = [f"label {index}" for index in range(dataset.num_relations)]
    edges = find_supporting_edges(SimpleNamespace(model=PlantedModel(dataset.sizes, planted)), dataset.loader, labels)
    expected = [(subject, target, labels[edge_type], 1, effect) for subject, target, edge_type in planted.tolist()]
    assert sorted(edges) == [pytest.approx(edge, abs=1e-4) for edge in expected]


@pytest.mark.parametrize(
    ("name", "options"),
    [("regat", {}), ("regat", {"conv": "GATv2Conv"}), ("multigraph", {}), ("mcan", {}), ("dfaf", {})],
)
@torch.no_grad()
def test_a_pair_is_removed_from_a_complete_graph(name, options):
    model = build_model(name, graph="implicit", **options)
    batch = collate_samples(random_samples([4, 4], [4, 4]))
    batch.edge_index, batch.edge_type = batch.edge_index[:, :0], batch.edge_type[:0]
    expected = model(batch).logits
    edges = list_edges(model, batch)
    torch.testing.assert_close(forward_with_edges(model, batch, edges, edges.mask).logits, expected)
    logits = forward_with_edges(model, batch, edges, edges.edge_index.sum(0) != 1).logits  # regions 0 and 1
    assert (logits - expected).abs().amax(1).gt(1e-6).tolist() == [True, False]
    assert model(batch).logits.equal(expected)


def test_a_model_without_edges_has_none_to_rank(data):
    dataset = relvqa.VQADataset(data, graph="none")
    model = relvqa.create_model("regat", dataset=dataset, size="small").eval()
    assert find_supporting_edges(SimpleNamespace(model=model), dataset.loader, []) is None
