"""A transform or an edit of a `VQADataset` item is used or refused, and a builder's values are hashed exactly."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch

import relvqa
from relvqa.data.store import Image, write_store
from relvqa.graphs import SpatialGraph
from relvqa.utils.errors import InputError


@pytest.fixture
def data():
    """Two images in which the first region contains the second."""
    Path("dataset.yaml").write_text("train: train.csv\nval: val.csv\n")
    header = "image_id,question,choices,answer\n"
    Path("train.csv").write_text(header + "a,What flies?,kite|boat,kite\nb,What floats?,kite|boat,boat\n")
    Path("val.csv").write_text(header + "a,What floats?,kite|boat,boat\n")
    boxes = np.array([[0, 0, 300, 300], [50, 50, 100, 100]])
    images = [
        Image(key, np.eye(2, 4, offset), boxes, (640, 480), names=["sky", "kite"]) for offset, key in enumerate("ab")
    ]
    write_store("regions.h5", images)
    return "."


@pytest.mark.parametrize(
    "transform",
    [T.ToUndirected(), T.Compose([T.Cartesian(), T.ToUndirected()]), lambda item: T.ToUndirected()(item)],
    ids=["alone", "composed", "function"],
)
def test_merged_edge_labels_are_refused_from_a_transform_and_a_builder(data, transform):
    message = r"merged edges of the types \[1, 2\] into one of type 3"
    with pytest.raises(InputError, match=message):
        relvqa.VQADataset(data, graph="spatial", transform=transform)[0]
    with pytest.raises(InputError, match=message):
        relvqa.VQADataset(data, graph=T.Compose([SpatialGraph(), transform]))


def test_a_transform_may_coalesce_unlabeled_edges_or_drop_labeled_ones(data):
    item = relvqa.VQADataset(data, transform=T.ToUndirected())[0]
    assert item.edge_type.tolist() == [0, 1, 1, 0]
    item = relvqa.VQADataset(data, graph="spatial", transform=lambda item: item.edge_subgraph(item.edge_type > 0))[0]
    assert item.edge_type.tolist() == [1, 2]
    assert set(item.edge_attrs()) == {"edge_index", "edge_type"}


def list_triples(item):
    edges = zip(*item.edge_index.tolist(), item.edge_type.tolist(), strict=True)
    return sorted((item.names[subject], edge_type, item.names[target]) for subject, target, edge_type in edges)


LOOPS = [("kite", 0, "kite"), ("sky", 0, "sky")]
RELATIONS = [("sky", 1, "kite"), ("kite", 2, "sky")]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([T.RemoveSelfLoops()], RELATIONS),
        ([T.AddSelfLoops()], RELATIONS + 2 * LOOPS),
        ([T.AddRemainingSelfLoops()], RELATIONS + LOOPS),
        ([T.Cartesian(), T.RemoveSelfLoops(), T.AddSelfLoops()], RELATIONS + LOOPS),
        ([T.GCNNorm(), T.RemoveDuplicatedEdges(), T.NormalizeFeatures(), T.ToDevice("cpu")], RELATIONS + LOOPS),
        ([lambda item: item.subgraph(torch.tensor([1]))], LOOPS[:1]),
        ([lambda item: item.edge_subgraph(torch.tensor([3])), T.RemoveIsolatedNodes()], LOOPS[:1]),
    ],
)
def test_edges_keep_their_types_under_pygs_transforms(data, steps, expected):
    dataset = relvqa.VQADataset(data, graph="spatial", transform=T.Compose(steps))
    assert list_triples(dataset[0]) == sorted(expected)
    assert relvqa.create_model("regat", dataset=dataset, size="small")(dataset[0]).logits.isfinite().all()


def test_other_edges_with_the_old_types_are_refused(data):
    def reverse_edges(item):
        item.edge_index = item.edge_index.flip(0)
        return item

    with pytest.raises(InputError, match="changed the edges, but not their `edge_type`"):
        relvqa.VQADataset(data, graph="spatial", transform=T.Compose([T.RemoveSelfLoops(), reverse_edges]))[0]


def test_a_transform_leaves_tokens_that_are_as_many_as_the_edges(data):
    item = relvqa.VQADataset(data)[0]
    item.tokens = torch.arange(item.num_edges)
    assert T.ToUndirected()(item).tokens.tolist() == [0, 1, 2, 3]


def test_a_transform_must_name_its_new_edge_types(data):
    def add_type(item):
        item.edge_type = item.edge_type.masked_fill(item.edge_type == 1, 12)
        return item

    with pytest.raises(InputError, match="edge type 12, outside 0 to 11; name every type in `labels`"):
        relvqa.VQADataset(data, graph="spatial", transform=add_type)[0]
    add_type.labels = [*SpatialGraph.labels, "surrounds"]
    dataset = relvqa.VQADataset(data, graph="spatial", transform=add_type)
    assert dataset.labels[dataset[0].edge_type.max()] == "surrounds"


def test_numpy_scalars_are_accepted_as_options_and_indices(data):
    assert relvqa.VQADataset(data, min_answer_count=np.int64(1))[np.int64(1)].text == "What floats?"


def test_an_edited_text_needs_new_tokens(data):
    dataset = relvqa.VQADataset(data)
    model = relvqa.create_model("regat", dataset=dataset, size="small").eval()
    item = dataset[0]
    item.text = "What floats?"
    for batch in (item, Batch.from_data_list([dataset[1], item])):
        with pytest.raises(InputError, match=r"`text` is 'What floats\?', but its `tokens` encode 'What flies\?'"):
            model(batch)
    item.tokens = dataset[1].tokens
    assert model(item).logits.equal(model(relvqa.VQADataset(data, "val", like=dataset)[0]).logits)


def test_edited_choices_are_refused(data):
    dataset = relvqa.VQADataset(data, task="choice")
    model = relvqa.create_model("where-to-look", dataset=dataset, size="small")
    item = dataset[0]
    item.choices.reverse()
    with pytest.raises(InputError, match="but its `choice_tokens` encode"):
        model(item)


def test_edited_names_are_read(data):
    dataset = relvqa.VQADataset(data, graph="spatial")
    model = relvqa.create_model("multigraph", dataset=dataset, size="small").eval()
    names = []
    model.register_forward_pre_hook(lambda _, arguments: names.append(arguments[0].terms))
    item = dataset[0]
    model(item)
    item.names.reverse()
    model(item)
    assert names[1].equal(names[0].flip(0))
    assert not names[1].equal(names[0])


@pytest.mark.parametrize("key", ["edge_attr", "x"])
def test_the_graph_digest_changes_with_any_value_of_a_builder(data, key):
    def get_digest(value):
        def build_graph(graph):
            graph.edge_index = torch.tensor([[0], [1]])
            graph[key] = torch.full((1 if key == "edge_attr" else 2, 1), value)
            return graph

        loader = relvqa.VQADataset(data, graph=build_graph).loader
        return loader.source.graph.compute_digest(loader.entries)

    digests = [get_digest(value) for value in (1.0, -3.0, 1.0000001, 1.0)]
    assert len(set(digests)) == 3
    assert digests[0] == digests[3]
