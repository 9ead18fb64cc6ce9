"""Edges from stored matrices, scene graphs, users' builders and the controls, as a batch gets them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TINY, dump_json, random_images, run_command, write_ban, write_vqa

import relvqa
from relvqa.config import Config
from relvqa.data.edges.base import EdgeArrays
from relvqa.data.edges.controls import perturb_edges
from relvqa.graphs import SpatialGraph
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.errors import InputError

BUILDER = """
import torch
from torch_geometric.transforms import BaseTransform

class Mine(BaseTransform):
    def forward(self, data):
        {}
        return data
"""


def create_loader(data, **settings):
    return prepare_training(resolve_config(Config(data=data, **TINY | settings)), torch.device("cpu")).train_loader


def list_labeled_edges(loader, row=0):
    """Return the labeled edges of question `row`, loaded second in a batch so that its node indices are offset."""
    batch, labels = loader.load_batch(np.array([len(loader) - 1, row]))[0], loader.source.graph.labels
    node_offset = int(batch.regions.counts[0])
    edges = zip(*(batch.edge_index - node_offset).tolist(), batch.edge_type.tolist(), strict=True)
    return sorted((s, labels[edge_type], o) for s, o, edge_type in edges if s >= 0 and edge_type > 0)


def write_builder(body):
    Path("mine.py").write_text(BUILDER.format(body))
    return "mine.py"


def test_the_loaders_spatial_graph_is_the_transforms_and_all_is_the_union(demo):
    spatial, semantic, both = (create_loader(demo, graph=name) for name in ("spatial", "semantic", "all"))
    graph = SpatialGraph()(spatial.source.regions.graph(0))
    edges = zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True)
    assert list_labeled_edges(spatial) == sorted(
        (s, SpatialGraph.labels[edge_type], o) for s, o, edge_type in edges if edge_type
    )
    assert list_labeled_edges(semantic) and list_labeled_edges(both) == sorted(
        list_labeled_edges(spatial) + list_labeled_edges(semantic)
    )


def test_stored_matrices_are_cropped_and_follow_the_index(tmp_path):
    images, matrices = random_images(regions=3)[::-1], np.zeros((12, 5, 5))
    matrices[-1, 0, 2], matrices[-1, 1, 1], matrices[-1, 0, 4] = 7, 12, 3
    stored = {"semantic_adj_matrix": matrices, "image_adj_matrix": matrices.mT}
    write_ban(write_vqa(tmp_path) / "train.hdf5", images, matrices=stored)
    assert list_labeled_edges(create_loader(tmp_path, graph="semantic")) == [(0, "label 7", 2)]
    assert list_labeled_edges(create_loader(tmp_path, graph="spatial", graph_options={"stored": True})) == [
        (2, "label 7", 0)
    ]


def test_clevr_scenes_give_regions_and_edges_from_subject_to_object(tmp_path, capsys):
    for split in ("train", "val"):
        name = {"image_index": 0, "image_filename": f"CLEVR_{split}_000003.png"}
        objects = [
            {"shape": shape, "color": "red", "material": "metal", "size": "small", "pixel_coords": [x, 90, 1]}
            for shape, x in (("cube", 50), ("sphere", 200))
        ]
        relationships = {"left": [[], [0]], "right": [[1], []], "front": [[], [0]]}
        dump_json(
            tmp_path / f"d/CLEVR_{split}_scenes.json",
            {"scenes": [name | {"objects": objects, "relationships": relationships}]},
        )
        questions = [
            name | {"question_index": i, "question": f"Any {split}?", "answer": a} for i, a in enumerate([True, 2])
        ]
        dump_json(tmp_path / f"d/CLEVR_{split}_questions.json", {"questions": questions})
    assert list_labeled_edges(create_loader("d", graph="semantic")) == [
        (0, "front", 1),
        (0, "left", 1),
        (1, "right", 0),
    ]
    result = relvqa.train(data="d", graph="semantic", **TINY)
    assert result["graph_source"] == "scenes" and set(result["scores"]["val"]["by_answer_type"]) == {"yes/no", "number"}
    run_command(capsys, "evaluate", result["run"], "--results", "r.json")
    assert run_command(capsys, "score", "r.json", "d/CLEVR_val_questions.json")["accuracy"] == 50


def test_gqa_scene_graphs_are_matched_to_detections_by_overlap(tmp_path, capsys):
    def make_object(x, *relations):
        return {
            "name": "cup",
            "x": x,
            "y": 0,
            "w": 50,
            "h": 50,
            "relations": [{"name": "On", "object": o} for o in relations],
        }

    scene = {
        "width": 320,
        "height": 240,
        "objects": {"a": make_object(0, "b", "c", "gone"), "b": make_object(100), "c": make_object(250)},
    }
    dump_json(tmp_path / "d/train_sceneGraphs.json", {"n1": scene, "n2": scene | {"objects": {}}})
    types = {"structural": "query", "semantic": "rel", "detailed": "x"}
    for split, image in (("train", "n1"), ("val", "n2"), ("testdev", "n3")):
        question = {"imageId": image, "question": "What?", "answer": "cup", "types": types}
        dump_json(tmp_path / f"d/{split}_balanced_questions.json", {"007": question})
    boxes = np.array([[205, 0, 300, 98], [400, 300, 450, 350], [2, 3, 100, 100]], "f4")  # at twice the scale
    write_ban(tmp_path / "d/x.hdf5", [i._replace(id=f"n{i.id}", boxes=boxes) for i in random_images(3, regions=3)])

    assert list_labeled_edges(create_loader("d", graph="semantic")) == [(2, "on", 0)]
    assert list_labeled_edges(create_loader("d", graph="semantic", regions="scenes")) == [(0, "on", 1), (0, "on", 2)]
    run = relvqa.train(data="d", graph="semantic", **TINY)["run"]
    report = run_command(capsys, "evaluate", run, "--results", "r.json")
    assert (report["by_answer_type"], report["by_semantic_type"]) == ({"open": 100}, {"rel": 100})
    assert Path("r.json").read_text() == '[{"questionId": "007", "prediction": "cup"}]'
    with pytest.raises(InputError, match="no scene graph for 1 images: n3"):
        relvqa.evaluate(run, "testdev")


def test_the_controls_keep_loops_and_change_one_thing():
    edges = np.array([(i, i, 0) for i in range(9)] + [(i, (i * 2 + 1) % 9, 1 + i % 3) for i in range(8)])
    assert np.array_equal(perturb_edges(EdgeArrays(edges), 9, "no-edges", 0).triples, edges[:9])
    shuffled, relabeled = (
        perturb_edges(EdgeArrays(edges), 9, control, 0).triples for control in ("shuffled-edges", "shuffled-labels")
    )
    assert (
        np.array_equal(shuffled[:9], edges[:9])
        and np.array_equal(shuffled[:, 2], edges[:, 2])
        and (shuffled != edges).any()
    )
    assert sorted(np.bincount(shuffled[:, 1])) == sorted(np.bincount(edges[:, 1]))
    assert np.array_equal(relabeled[:, :2], edges[:, :2]) and sorted(relabeled[:, 2]) == sorted(edges[:, 2])
    assert (relabeled != edges).any()


def test_the_example_builders(demo):
    nearest = create_loader(demo, graph=str(ROOT / "graphs/nearest.py"), graph_options={"k": "1"})
    image = nearest.source.regions.graph(0)
    closest = torch.cdist(image.pos, image.pos).fill_diagonal_(1e9).argmin(1).tolist()
    assert list_labeled_edges(nearest) == [(i, "label 1", j) for i, j in enumerate(closest)]

    similar = create_loader(demo, graph=str(ROOT / "graphs/similar.py"), graph_options={"threshold": 0.3})
    indicators = image.x.round()
    sharing = (indicators @ indicators.T).fill_diagonal_(0).nonzero().tolist()
    assert [[s, o] for s, _, o in list_labeled_edges(similar)] == sharing

    layout, box = list_labeled_edges(create_loader(demo, graph=f"{ROOT}/graphs/layout.py:Layout")), image.box
    assert [[s, o] for s, label, o in layout if label == "above"] == (box[:, 3:] < box[:, 1]).nonzero().tolist()
    assert all((o, label, s) in layout for s, label, o in layout if label == "touches")


def test_a_stock_pyg_transform_is_a_builder(demo):
    loader = create_loader(demo, graph="torch_geometric.transforms.AddSelfLoops", graph_options={"fill_value": 1})
    batch = loader.load_batch(np.array([0]))[0]
    assert batch.edge_index.tolist() == [list(range(len(batch.x)))] * 2 and not batch.edge_type.any()


def test_cached_edges_are_rebuilt_when_the_builder_changes(demo):
    last = len(create_loader(demo)) - 1
    for target in (1, 2):
        # Only late images change, which the probe does not see, so only the source digest can invalidate the cache.
        body = f"data.edge_index = torch.tensor([[0], [{target} if data.box.sum() == {{}} else 1]])"
        marker = float(create_loader(demo).source.regions.graph(59).box.sum())
        assert list_labeled_edges(create_loader(demo, graph=write_builder(body.format(marker))), last) == [
            (0, "label 1", target)
        ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("data.edge_index = torch.tensor([[0], [99]])", "on image 0: returned the node 99"),
        ("data.edge_index = torch.ones(2, 1)", "integer tensor of shape"),
        ("data.edge_index, data.edge_type = torch.tensor([[0], [1]]), torch.tensor([-1])", "the edge type -1"),
        ("data.edge_type = torch.tensor([1])", "one entry for each edge"),
        ("data.x = data.x[:1]", "each needs its box"),
        ("1 / 0", "ZeroDivisionError"),
        ("pass", "made no edge"),
        ("def (", "cannot be imported: SyntaxError"),
    ],
)
def test_a_bad_builder_is_named(demo, body, message):
    with pytest.raises(InputError, match=rf"mine\.py.*{message}"):
        create_loader(demo, graph=write_builder(body))


def test_loading_a_run_imports_only_code_that_this_user_has_named(demo, tmp_path, monkeypatch):
    spec = write_builder("open('ran', 'w').close(); data.edge_index = torch.tensor([[0], [1]])")
    result = relvqa.train(data=demo, graph=spec, out="run", **TINY)
    assert relvqa.evaluate("run")["accuracy"] == result["scores"]["val"]["accuracy"]

    monkeypatch.setenv("RELVQA_CACHE", str(tmp_path / "another-user"))
    Path("ran").unlink()
    shutil.copytree("run", "unfinished", ignore=shutil.ignore_patterns("result.json"))
    for use in (lambda: relvqa.evaluate("run"), lambda: relvqa.train(out="unfinished", resume=True)):
        with pytest.raises(InputError, match=r"needs the code in .*mine\.py.*--trust"):
            use()
    assert not Path("ran").exists()
    assert relvqa.evaluate(relvqa.load("run", trust=True))["accuracy"] == result["scores"]["val"]["accuracy"]
