from pathlib import Path

import numpy as np
import pytest
from support import TINY, dump_json, run_command

import relvqa
from relvqa.data.store import Image, write_store
from relvqa.utils.errors import InputError

BOXES = np.array([[10, 10, 60, 60], [100, 20, 200, 90], [200, 150, 300, 230]], np.float32)
GRAPH = {
    "objects": [{"name": "kite", "box": box} for box in BOXES.tolist()],
    "relations": [{"subject": 0, "predicate": "Above", "object": 2, "score": 0.5}],
}


@pytest.fixture(autouse=True)
def _write_data():
    Path("data").mkdir()
    write_store("data/regions.h5", [Image(f"p{n}", np.eye(3) * (n + 1), BOXES, (320, 240)) for n in range(4)])
    for split, images in (("train", (0, 1, 2)), ("val", (3,))):
        rows = [f"p{n}.jpg,What is number {n}?,kite\n" for n in images]
        Path(f"data/{split}.csv").write_text("".join(["image,question,answer\n", *rows]))
    Path("data/dataset.yaml").write_text("train: train.csv\nval: val.csv")


def write_sgb_files(scale, **overrides):
    """The objects are the regions in reverse order, and one that is not a region."""
    entry = {
        "bbox": (np.vstack([BOXES[::-1], [0, 200, 9, 209]]) * scale).tolist(),
        "bbox_labels": [1, 2, 1, 1],
        "bbox_scores": [0.9, 0.8, 0.5, 0.1],
        "rel_pairs": [[2, 1], [0, 1], [3, 0]],
        "rel_labels": [1, 2, 1],
        "rel_scores": [0.7, 0.4, 0.9],
    }
    info = {
        "idx_to_files": [f"/photos/p{n}.jpg" for n in range(4)],
        "ind_to_classes": ["__background__", "kite", "boat"],
        "ind_to_predicates": ["__background__", "above", "near"],
    }
    dump_json(Path("sgb/custom_data_info.json"), info)
    return dump_json(Path("sgb/custom_prediction.json"), dict.fromkeys(range(4), entry | overrides))


def draw_graph(capsys, image, path, *arguments):
    return run_command(capsys, "draw", image, "--data", "data", "--graph", "semantic", "--relations", path, *arguments)


def list_relations(graph):
    return [tuple(relation.values()) for relation in graph["relations"]]


@pytest.mark.parametrize("scale", [600 / 240, 1])
def test_sgb_objects_are_matched_to_regions_by_their_boxes(capsys, scale):
    path = write_sgb_files(scale)
    assert list_relations(draw_graph(capsys, "p1", path)) == [(0, "above", 1, 0.7), (2, "near", 1, 0.4)]


def test_sgb_detections_serve_as_regions(capsys):
    path = write_sgb_files(2.5)
    graph = draw_graph(capsys, "p1", path, "--regions", path)
    assert [item["name"] for item in graph["objects"]] == ["kite", "boat", "kite", "kite"]
    assert list_relations(graph) == [(3, "above", 0, 0.9), (2, "above", 1, 0.7), (0, "near", 1, 0.4)]


def test_drawn_graphs_can_be_read_back_and_trained_on(capsys):
    graph = run_command(capsys, "draw", "p0", "--data", "data")
    assert graph["picture"] is None and graph["objects"][1] == {"name": None, "box": BOXES[1].tolist()}
    path = dump_json(Path("graphs.json"), {f"p{n}": graph for n in range(4)})
    assert sorted(list_relations(draw_graph(capsys, "p2", path))) == sorted(list_relations(graph)) != []
    result = relvqa.train(data="data", graph="semantic", relations=path, **TINY)
    assert result["graph_source"] == relvqa.evaluate(result["run"])["graph_source"] == "file"

    dump_json(path, {"p3": GRAPH})  # fewer predicates than the run has labels
    assert relvqa.evaluate(result["run"])["questions"] == 1
    with pytest.raises(InputError, match=r"graphs\.json: has no scene graph for 3 images"):
        relvqa.evaluate(result["run"], split="train")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GRAPH, "key each graph by its image id"),
        ({"other": GRAPH}, "has no scene graph for the images in .* its images are other"),
        ({"p0": GRAPH, "p0.jpg": GRAPH}, "two scene graphs for image p0"),
        ({"p0": GRAPH | {"objects": GRAPH["objects"][:2]}}, "image p0: a relation refers to object 2"),
        ({"p0": GRAPH | {"size": [3200, 2400]}}, "no relation joins two regions"),
        ({"p0": {"objects": []}}, "image p0: .*relations"),
    ],
)
def test_invalid_graph_files_are_refused(content, message):
    with pytest.raises(InputError, match=message):
        relvqa.train(data="data", graph="semantic", relations=dump_json(Path("graphs.json"), content), **TINY)


def test_invalid_sgb_files_are_refused(capsys):
    path = write_sgb_files(1, rel_labels=[1, 2, 3])
    with pytest.raises(InputError, match="entry 0: expected indices below 3 in rel_labels; got 3"):
        draw_graph(capsys, "p0", path)
    path.with_name("custom_data_info.json").unlink()
    with pytest.raises(InputError, match=r"needs custom_data_info\.json"):
        draw_graph(capsys, "p0", path)
