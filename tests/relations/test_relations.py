import json
import shutil

import pytest
import torch
from support import TINY, dump_json, have_same_weights, run_command
from torch_geometric.data import Batch

import relvqa
from relvqa.config import DataConfig
from relvqa.data.dataset import open_dataset
from relvqa.data.demo import write_demo
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.visual_genome import read_relationships
from relvqa.graphs import SemanticGraph
from relvqa.graphs.predicates import load_predicates
from relvqa.relations.choose import get_or_fit_classifier
from relvqa.utils.errors import InputError


def test_a_classifier_recovers_unseen_scenes_with_neither_empty_nor_complete_graphs(tmp_path, capsys):
    write_demo(tmp_path / "train", {"train": 200})
    write_demo(tmp_path / "test", {"train": 30}, seed=1)
    run_command(capsys, "relations", "train", "train", "--out", "classifier", "--channels", 64, "--epochs", 20)
    metrics = run_command(capsys, "relations", "evaluate", "classifier", "test")
    assert metrics["recall"] > 95 and metrics["recall_in_graph"] > 85
    assert metrics["edges_per_image"] == pytest.approx(metrics["triples"] / 30, rel=0.15)

    regions, builder = open_dataset(DataConfig(data="test")).regions, SemanticGraph("classifier")
    images = [regions.graph(image) for image in range(5)]
    batched, individual = (
        builder(Batch.from_data_list(images)),
        Batch.from_data_list([builder(image) for image in images]),
    )
    assert batched.edge_index.equal(individual.edge_index) and batched.edge_type.equal(individual.edge_type)
    assert set(builder.labels) == {"identical", "riding", "wearing", "holding"}
    builder.classifier.spec.threshold, builder.classifier.spec.max_edges = 0.0, 2
    assert builder(images[0]).edge_index[0].bincount().tolist() == [3] * len(images[0].x)

    annotations = json.loads((tmp_path / "test/relationships.json").read_text())
    for annotation in annotations[:15]:
        for relationship in annotation["relationships"]:
            relationship["subject"]["y"] += 999
    dump_json(tmp_path / "test/relationships.json", annotations)
    unmatched = run_command(capsys, "relations", "evaluate", "classifier", "test")
    assert unmatched["triples"] == metrics["triples"] and unmatched["recall"] < 60


def test_annotations_of_evaluation_images_do_not_reach_the_classifier(demo, tmp_path):
    changed = shutil.copytree(demo, tmp_path / "changed")
    dump_json(changed / "relationships.json", json.loads((demo / "relationships.json").read_text())[:60])
    states = []
    for directory in (demo, changed):
        dataset = open_dataset(DataConfig(data=str(directory)))
        states.append(
            get_or_fit_classifier(
                FileIndex(directory), dataset.regions, dataset.get_image_ids(["val"]), torch.device("cpu")
            ).state_dict()
        )
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_classifier_trained_on_the_evaluation_images_is_refused(demo, tmp_path, capsys):
    shutil.copytree(demo, "annotations", ignore=shutil.ignore_patterns("*.yaml", "*.jsonl"))
    for out, arguments in (
        ("all", ["annotations"]),
        ("with_data", ["annotations", "--data", demo]),
        ("same_directory", [demo]),
    ):
        run_command(capsys, "relations", "train", *arguments, "--out", out, "--epochs", 1)
    with pytest.raises(InputError, match="all: was trained on the annotations of 12 evaluation images"):
        relvqa.train(data=demo, graph="semantic", relations="all", **TINY)
    assert have_same_weights("with_data", "same_directory")
    assert relvqa.train(data=demo, graph="semantic", relations="with_data", **TINY)["graph_source"] == "classifier"


def test_predicate_lists(tmp_path):
    preset = load_predicates("regat")
    assert len(set(preset.values())) == 14 and preset["laying on"] == "lying on"
    (path := tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfOn, on  top of\r\n\r\n# note\r\nwears;wearing")
    assert load_predicates(str(path)) == {"on": "on", "on top of": "on", "wears": "wears", "wearing": "wears"}
    path.write_text("on, atop\nabove, atop")
    with pytest.raises(InputError, match="line 2: 'atop' already stands for 'on'"):
        load_predicates(str(path))


def test_genome_ids_and_coco_ids_are_never_mixed(tmp_path):
    images = [
        {"image_id": genome_id, "coco_id": coco, "width": 9, "height": 9}
        for genome_id, coco in ((1, 2), (2, 50), (3, None))
    ]
    sizes = dump_json(tmp_path / "image_data.json", images)
    annotations = dump_json(
        tmp_path / "r.json", [{"image_id": i, "relationships": []} for i in (1, 2, 3)] + [{"relationships": []}]
    )
    assert [scene.id for scene in read_relationships(annotations, sizes, {"2", "50"})][:2] == ["2", "50"]
    assert [scene.id for scene in read_relationships(annotations, sizes, {"1", "2", "3"})] == ["1", "2", "3"]
