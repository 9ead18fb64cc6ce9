import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, dump_json, run_command
from torch_geometric.data import Batch, Data

import relvqa
from relvqa.data.store import open_store, write_store
from relvqa.graphs import RelationClassifier, SemanticGraph
from relvqa.graphs.word_vectors import UNKNOWN_INDEX, WordVectors
from relvqa.relations.metrics import compute_predcls_metrics
from relvqa.utils.errors import InputError

BOXES = [[250.0, 60, 370, 330], [285, 50, 335, 90], [150, 190, 500, 450]]  # a rider, a hat and a horse


@pytest.fixture(scope="module")
def builder():
    return SemanticGraph()


def create_image(names, boxes=BOXES):
    return Data(box=torch.tensor(boxes), image_size=torch.tensor([[640, 480]]), names=names, num_nodes=len(boxes))


def list_triples(builder, graph):
    columns = zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True)
    return {(subject, builder.labels[edge_type], target) for subject, target, edge_type in columns if edge_type}


def write_gqa_scenes(path, image_ids, predicate="juggling"):
    """In each scene a man has `predicate` to a ball, and is to its left."""
    scenes = {}
    for image_id in image_ids:
        relations = [{"name": name, "object": "2"} for name in (predicate, "to the left of")]
        man = {"name": "man", "x": image_id, "y": 50, "w": 90, "h": 200, "relations": relations}
        ball = {"name": "ball", "x": image_id + 80, "y": 40, "w": 20, "h": 20}
        scenes[image_id] = {"width": 640, "height": 480, "objects": {"1": man, "2": ball}}
    return dump_json(path, scenes)


@pytest.mark.parametrize("names", [["man", "hat", "horse"], ["Cowgirl", "straw_hats", "stallions"]])
def test_the_bundled_classifier_labels_known_names_plurals_and_synonyms(builder, names):
    triples = list_triples(builder, builder(create_image(names)))
    assert (0, "wearing", 1) in triples
    assert {(0, predicate, 2) for predicate in ("riding", "riding on", "on", "sitting on")} & triples
    assert not [label for label in builder.labels if "left" in label or "right" in label]


def test_the_bundled_files_are_below_5_mb():
    assert sum(path.stat().st_size for path in Path(relvqa.__file__).parent.glob("graphs/bundled/*")) < 5e6


def test_a_graph_depends_on_neither_the_batch_nor_the_order_of_regions(builder):
    images = [create_image(["man", "hat", "horse"]), create_image(["dog"], BOXES[:1]), create_image(["cat"] * 3)]
    expected = [list_triples(builder, builder(image)) for image in images]
    assert [list_triples(builder, graph) for graph in builder(Batch.from_data_list(images)).to_data_list()] == expected
    reversed_graph = builder(create_image(["horse", "hat", "man"], BOXES[::-1]))
    assert {(2 - s, name, 2 - o) for s, name, o in list_triples(builder, reversed_graph)} == expected[0]


def test_edge_limits_and_missing_names(builder):
    crowd = builder(create_image(["whole photo", *["man", "hat", "horse"] * 12], [[0, 0, 640, 480], *BOXES * 12]))
    triples = list_triples(builder, crowd)
    assert len(triples) == 50 and all(subject and target for subject, _, target in triples)
    with pytest.raises(InputError, match="one string for each of the 3 boxes; got 0"):
        builder(create_image(None))


def test_names_fall_back_to_their_singular_and_head_word():
    vectors = WordVectors(["ball", "berry", "chair", "class", "dog", "hot dog", "pile", "teapot", "television"], 1)
    expected = {
        "Hot_Dogs": "hot dog",
        "sportsBall2": "ball",
        "red berries": "berry",
        "tea pot": "teapot",
        "flat TV": "television",
        "armchair": "chair",
        "pile of dogs": "pile",
        "dog (hot)": "dog",
    }
    assert {name: vectors.words[vectors.find_index(name) - 1] for name in expected} == expected
    assert {vectors.find_index(name) for name in ("class 3", "", "犬")} == {UNKNOWN_INDEX}


def test_a_run_falls_back_to_the_bundled_classifier_and_keeps_its_weights(demo, monkeypatch):
    data = shutil.copytree(demo, "data", ignore=shutil.ignore_patterns("relationships.json"))
    options = TINY | {"data": data, "max_steps": 1}
    assert relvqa.train(graph="all", **options)["graph_source"] is None
    result = relvqa.train(graph="semantic", out="run", **options)
    assert result["graph_source"] == "bundled"
    load = RelationClassifier.load

    def load_without_bundled(source):
        assert source != "bundled"
        return load(source)

    monkeypatch.setattr(RelationClassifier, "load", load_without_bundled)
    assert relvqa.evaluate("run")["accuracy"] == result["scores"]["val"]["accuracy"]
    assert relvqa.train(graph="semantic", out="run", resume=True, **options)["graph_source"] == "bundled"
    assert relvqa.train(init="run", **options)["graph_source"] == "classifier"


@pytest.mark.parametrize(("name", "message"), [(None, "have no names"), ("class 7", r"none of .* \(class 7\)")])
def test_unnamed_regions_are_refused_with_the_alternatives(demo, name, message):
    data = shutil.copytree(demo, "data", ignore=shutil.ignore_patterns("regions.h5"))
    images = open_store(demo / "regions.h5").iterate_images()
    write_store("data/regions.h5", (image._replace(names=name and [name] * len(image.boxes)) for image in images))
    with pytest.raises(InputError, match=f"(?s){message}.*relvqa extract.*--relations FILE.json"):
        relvqa.train(data=data, graph="semantic", relations="bundled", **TINY)


def test_training_on_gqa_scenes_from_the_bundled_classifier(tmp_path, capsys):
    write_gqa_scenes(tmp_path / "gqa/train_sceneGraphs.json", range(1, 13))
    write_gqa_scenes(tmp_path / "gqa/val_sceneGraphs.json", range(20, 24))
    images = [{"image_id": n, "width": 640, "height": 480, "coco_id": 900 + n if n < 5 else None} for n in range(1, 13)]
    dump_json(tmp_path / "gqa/image_data.json", images)
    Path("predicates.txt").write_text("wearing\njuggling")
    arguments = "--init", "bundled", "--exclude-coco", "--predicates", "predicates.txt", "--epochs", 8
    run_command(capsys, "relations", "train", "gqa", "--out", "tuned", *arguments)
    tuned, bundled = RelationClassifier.load("tuned"), RelationClassifier.load()
    assert len(tuned.spec.seen) == len(bundled.spec.seen) + 8
    wearing_rows = (
        tuned.network.output.weight[0],
        bundled.network.output.weight[bundled.spec.predicates.index("wearing")],
    )
    assert torch.cosine_similarity(*wearing_rows, dim=0) > 0.9

    metrics = run_command(capsys, "relations", "evaluate", "tuned", "gqa")
    assert (metrics["images"], metrics["triples"], metrics["unlisted"]) == (4, 4, 0)
    assert metrics["classifier"]["R@50"] == metrics["frequency_baseline"]["mR@100"] == 100
    write_gqa_scenes(tmp_path / "other/sceneGraphs.json", [30], "kicking")
    metrics = run_command(capsys, "relations", "evaluate", "tuned", "gqa", "--baseline-data", "other")
    assert metrics["frequency_baseline"]["accuracy"] == 0


def test_a_name_classifier_needs_no_regions_and_is_refused_on_its_training_images(demo, capsys):
    shutil.copytree(demo, "annotations", ignore=shutil.ignore_patterns("*.yaml", "*.jsonl", "*.h5"))
    train = "relations", "train", "annotations", "--inputs", "names", "--epochs", 1, "--channels", 8
    run_command(capsys, *train, "--out", "all")
    with pytest.raises(InputError, match="all: was trained on the annotations of 12 evaluation images"):
        relvqa.train(data=demo, graph="semantic", relations="all", **TINY)
    run_command(capsys, *train, "--out", "held_out", "--data", demo)
    assert len(json.loads(Path("held_out/classifier.json").read_text())["seen"]) == 60
    with pytest.raises(InputError, match="--union does not go with a name-based classifier"):
        run_command(capsys, *train, "--out", "refused", "--union", "true")


def test_predcls_metrics_average_over_images_and_then_predicates():
    images, predicates, ranks = np.array([[0, 1, 3], [0, 1, 70], [0, 2, 2**31], [1, 1, 49], [2, 2, 100]]).T
    assert compute_predcls_metrics(images, predicates, ranks) == pytest.approx(
        {
            "accuracy": 80,
            "mean_accuracy": (100 + 50) / 2,
            "R@50": (100 / 3 + 100 + 0) / 3,
            "R@100": (200 / 3 + 100 + 0) / 3,
            "mR@50": ((50 + 100) / 2 + 0) / 2,
            "mR@100": (100 + 0) / 2,
        },
        abs=0.01,
    )
