"""Scene graphs as regions, terms and edges."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import dump_json, random_images
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.config import Config, DataConfig
from relvqa.data.dataset import open_dataset
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.edges.sources import GraphRequest, open_graph
from relvqa.data.regions.digests import get_image_digests
from relvqa.data.regions.regions import Regions
from relvqa.data.store import open_store, write_store
from relvqa.evaluation.attention_maps import format_region_names
from relvqa.runs.directory import RunDirectory
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.errors import InputError

TERMS = [["dog", "brown", "small", "indoors", "clear"], ["dining table", "indoors", "clear"]]


def make_scene(*objects, **fields):
    """Each object is (name, attributes, [(predicate, object index), ...])."""
    entries = {
        str(index): {"name": name, "attributes": attributes, "x": 20 * index, "y": 0, "w": 10, "h": 10}
        | {"relations": [{"name": predicate, "object": str(target)} for predicate, target in relations]}
        for index, (name, attributes, relations) in enumerate(objects)
    }
    return {"width": 100, "height": 100, "objects": entries} | fields


def write_gqa(relations=(("under", 1), ("under", 1), ("near", 1), ("beside", 7)), **val_scenes):
    dog = "dog", ["brown", "small"], relations
    scene = make_scene(dog, ("dining table", [], []), location="indoors", weather="clear")
    dump_json(Path("d/train_sceneGraphs.json"), {"1": scene, "2": make_scene()})
    val_scene = make_scene(("cat", ["brown"], [("near", 1), ("chasing", 1)]), ("dog", [], [("under", 0)]))
    dump_json(Path("d/val_sceneGraphs.json"), {"3": val_scene} | val_scenes)
    for split, image in (("train", "1"), ("val", "3")):
        question = {"imageId": image, "question": "What?", "answer": "dog"}
        dump_json(Path(f"d/{split}_balanced_questions.json"), {split: question})


def open_gqa():
    return open_dataset(DataConfig(data="d"))


def list_edges(source, image):
    triples = source.gather_edges(np.array([image]), np.array([0])).triples.tolist()
    return [(subject, source.labels[edge_type], target) for subject, target, edge_type in triples if edge_type]


def decode_terms(regions, images):
    return np.array(regions.term_table)[regions.read_terms(np.array(images))].tolist()


def test_objects_have_terms_names_and_multi_hot_features():
    write_gqa()
    dataset = open_gqa()
    regions = dataset.regions
    assert [regions.get_terms(image) for image in range(3)] == [TERMS, None, [["cat", "brown"], ["dog"]]]
    assert decode_terms(regions, [2, 1]) == [["cat", "brown"], ["dog", ""], ["", ""]]
    assert regions.max_term_count == 5 and regions.features_encode_terms and regions.term_table[0] == ""
    assert regions.get_names(0) == ["name:dog brown small", "name:dining table"]
    assert format_region_names(TERMS) == ["brown dog", "dining table"]
    # The columns are those of the training scenes: brown, name:dining table, name:dog, small.
    expected = [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]]
    assert regions.read_features(np.array([2, 1, 0])).tolist() == expected
    first, empty, _ = dataset.benchmark.scenes
    assert (first.terms, first.triples[1:], empty.terms) == (TERMS, [(0, "under", 1), (0, "near", 1)], [])

    write_store("dense.h5", regions.files[0].iterate_images())
    dense = Regions([open_store(Path("dense.h5"))])
    assert np.array_equal(get_image_digests(dense, np.arange(3)), get_image_digests(regions, np.arange(3)))


def test_the_only_term_of_other_regions_is_the_name():
    for name, image in zip("ab", random_images(2, regions=2), strict=True):
        write_store(f"{name}.h5", [image._replace(names=[name, "cup"])])
    regions = Regions([open_store(Path(f"{name}.h5")) for name in "ab"])
    assert decode_terms(regions, [1, 0]) == [["b"], ["cup"], ["a"], ["cup"]]
    assert not regions.features_encode_terms and regions.get_text_attributes(0)["terms"] is None


@pytest.mark.parametrize(
    ("scenes", "message"),
    [
        ({"1": make_scene(("cup", [], []))}, "image 1: occurs twice"),
        ({"4": make_scene(width=0)}, "image 4: needs a positive width"),
        ({"4": {"width": 1, "height": 1}}, "image 4: .*`objects`"),
    ],
)
def test_an_invalid_scene_is_refused_by_file_and_id(scenes, message):
    write_gqa(**scenes)
    with pytest.raises(InputError, match=f"val_sceneGraphs.json, {message}"):
        open_gqa()


@pytest.mark.parametrize(("predicate_count", "label_count"), [(150, 151), (1100, 1024)])
def test_every_training_predicate_is_a_label_up_to_the_limit(predicate_count, label_count):
    write_gqa([(f"p{index}", 1) for index in range(predicate_count)])
    dataset = open_gqa()
    table = SemanticEdgeSpec("scenes").open_edge_table(dataset, dataset.regions, None)
    assert len(table.labels) == label_count == len(list_edges(table, 0)) + 1
    assert list_edges(table, 2) == []


@pytest.mark.parametrize("graph", ["semantic", "all"])
def test_the_recorded_labels_of_a_run_select_its_edges(graph, monkeypatch):
    write_gqa()
    options = {"data": "d", "model": "multigraph", "graph": graph, "size": "small", "epochs": 1}
    with monkeypatch.context() as patch:
        patch.setattr("relvqa.data.edges.scenes._select_predicates", lambda scenes: ["under"])
        run = relvqa.train(**options)["run"]
    dataset = open_gqa()
    evaluated = relvqa.load(run).runs[0].create_loader(dataset, dataset.get_split("val"))
    resumed = prepare_training(resolve_config(Config(**options)), torch.device("cpu"), RunDirectory(Path(run)))
    for loader in (evaluated, resumed.eval_loaders["val"]):
        assert list_edges(loader.source.graph.sources[-1], 2) == [(1, "under", 0)]


def keep_last_node(data):
    return data.subgraph(torch.tensor([len(data.x) - 1]))


def reverse_nodes(data):
    data.x, data.box = data.x.flip(0), data.box.flip(0)
    data.names = data.names[::-1] if "names" in data else None
    return data


def add_term(data):
    for row in data.get("terms", ()):
        row.append("new")
    return data


@pytest.mark.parametrize(
    ("transform", "expected"),
    [(keep_last_node, TERMS[1:]), (reverse_nodes, TERMS[::-1]), (add_term, [[*row, "new"] for row in TERMS])],
)
def test_terms_follow_the_nodes_through_builders_and_transforms(transform, expected):
    write_gqa()
    for options in ({"graph": transform}, {"graph": "semantic", "transform": transform}):
        dataset = relvqa.VQADataset("d", **options)
        assert next(iter(DataLoader([dataset[0], dataset[0]], batch_size=2))).terms == [expected, expected]


@pytest.mark.parametrize("statement", ["data.terms = [['dog']]", "data.terms = ['dog'] * len(data.x)"])
def test_invalid_terms_are_refused(statement):
    write_gqa()
    Path("builder.py").write_text(f"def build(data):\n    {statement}\n    return data\n")
    dataset = open_gqa()
    with pytest.raises(InputError, match="`terms` must have a non-empty list of strings for each node"):
        open_graph("builder.py:build", {}, "none", GraphRequest(dataset, dataset.regions))
