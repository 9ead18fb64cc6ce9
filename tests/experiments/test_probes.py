"""Probes, against planted tasks and against plain evaluations of inputs that were modified in other ways."""

import json
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy import stats
from support import ROOT, TINY, dump_json, run_command

import relvqa
from relvqa.cli.main import run as run_cli
from relvqa.config import Control
from relvqa.data.store import Image, to_mirrored_id, write_store
from relvqa.evaluation.base import InferenceSession, Predictor
from relvqa.evaluation.evaluate import load_validated_split
from relvqa.experiments.ensemble import create_ensemble
from relvqa.experiments.probes.inputs import RunInputs
from relvqa.experiments.probes.interventions import ControlIntervention, LabelRemoval, MirrorIntervention
from relvqa.experiments.probes.storage import read_current_probes
from relvqa.experiments.probes.transforms import TransformIntervention

EDGE_CONTROLS = ["no-edges", "shuffled-edges", "shuffled-labels", "reversed-edges"]
OPPOSITE = {"left of": "right of", "right of": "left of"}
WIDTH = 128


def generate_scene(image_id):
    """Four regions, and edges between 0 and 1 and between 2 and 3. Labels, directions and boxes are independent."""
    generator = np.random.default_rng(image_id)
    corners = np.column_stack(
        [generator.permutation(4) * 30 + generator.integers(4, 16, 4), generator.integers(0, 70, 4)]
    )
    labels = generator.permutation(list(OPPOSITE)).tolist()
    pairs = generator.permuted([[0, 1], [2, 3]], axis=1).tolist()
    return np.hstack([corners, corners + 18]).astype(np.float32), list(zip(pairs, labels, strict=True))


def write_planted_data(directory, task="geometry", train_count=16, mirrored=False):
    """The answer depends only on `task`. `mirrored` writes the mirror images."""
    images, graphs, rows = [], {}, []
    for image_id in range(train_count + 40):
        boxes, edges = generate_scene(image_id)
        answers = {
            "labels": "yes" if edges[0][1] == "left of" else "no",
            "directions": "yes" if edges[0][0] == [0, 1] else "no",
            "geometry": "left" if boxes[0, 0] < 60 else "right",
        }
        rows.append(json.dumps({"image": image_id, "question": "which one", "answer": answers[task]}))
        if mirrored:
            boxes = np.column_stack([WIDTH - boxes[:, 2], boxes[:, 1], WIDTH - boxes[:, 0], boxes[:, 3]])
            edges = [(pair, OPPOSITE[label]) for pair, label in edges]
        images.append(Image(image_id, np.eye(4), boxes, (WIDTH, 96), names=["cat", "table", "man", "horse"]))
        graphs[image_id] = {
            "objects": [{"name": "thing", "box": box} for box in boxes.tolist()],
            "relations": [
                {"subject": subject, "predicate": label, "object": target, "score": 1}
                for (subject, target), label in edges
            ],
        }
    data = Path(directory) / "data"
    data.mkdir(parents=True, exist_ok=True)
    write_store(data / "regions.h5", images)
    (data / "train.jsonl").write_text("\n".join(rows[40:]))
    (data / "val.jsonl").write_text("\n".join(rows[:40]))
    return {"data": data, "relations": str(dump_json(Path(directory) / "graphs.json", graphs))}


def train_tiny(out, **options):
    relvqa.train(out=str(out), **TINY | {"epochs": 1} | options)
    return Path(out)


@pytest.fixture(scope="module")
def scene_run(tmp_path_factory):
    """A run on both spatial edges and scene graphs."""
    directory = tmp_path_factory.mktemp("planted")
    return train_tiny(directory / "run", graph="all", **write_planted_data(directory))


def open_session(run, **data):
    predictor = relvqa.load(run, trust=True)
    dataset = predictor.open_dataset(**data)
    return predictor.create_session(dataset, dataset.get_split("val")), dataset


def load_inputs(run, intervention=None, **data):
    """The boxes, the features and the set of edges that the model gets for the val split."""
    session, dataset = open_session(run, **data)
    (loader,) = session.loaders
    if intervention is not None:
        (loader,) = intervention.create_loaders([RunInputs(session.predictor, dataset, loader)])
    batch, _ = loader.load_batch(np.arange(len(loader)))
    edges = zip(*batch.edge_index.tolist(), batch.edge_type.tolist(), strict=True)
    return batch.box.tolist(), batch.x.tolist(), sorted(edge for edge in edges if edge[2] >= 0)


def copy_with_config(run, **config):
    """A copy of `run` whose record has other options."""
    shutil.copytree(run, "copy")
    record = json.loads(Path("copy/run.json").read_text())
    record["config"] |= {name: str(value) for name, value in config.items()}
    return dump_json(Path("copy/run.json"), record).parent


@pytest.mark.parametrize(
    ("task", "expected"), [("labels", "shuffled-labels"), ("directions", "reversed-edges"), ("geometry", "no-boxes")]
)
def test_probes_single_out_the_planted_input(task, expected):
    options = {"channels": 32, "word_channels": 8, "matcher": "none"}
    data = write_planted_data(".", task, train_count=256)
    run = train_tiny("run", graph="semantic", **data, epochs=8, lr=0.01, options=options)
    result = relvqa.probe(
        run, probes=["shuffled-labels", "reversed-edges", "no-boxes", "no-edges", "mirror", "mirror-swapped"]
    )
    effects = result["probes"]
    assert result["accuracy"] >= 95
    for name in ("shuffled-labels", "reversed-edges", "no-boxes"):
        if name == expected:
            assert effects[name]["difference"] <= -30
        else:
            assert effects[name]["changed"] <= 10
    if task == "geometry":
        assert effects["mirror"]["changed"] >= 90 and effects["mirror"]["accuracy"] <= 10
        assert effects["mirror-swapped"]["changed"] <= 10 and effects["mirror-swapped"]["accuracy"] >= 90
    else:
        assert effects["no-edges"]["difference"] <= -30


@pytest.mark.parametrize("control", get_args(Control)[1:])
def test_a_control_probe_gives_the_inputs_of_training_with_that_control(scene_run, control):
    expected = load_inputs(copy_with_config(scene_run, control=control))
    assert load_inputs(scene_run, ControlIntervention(control)) == expected != load_inputs(scene_run)


def test_mirror_rebuilds_spatial_edges_and_swaps_predicates(scene_run):
    expected = load_inputs(copy_with_config(scene_run, **write_planted_data(".", mirrored=True)))
    assert load_inputs(scene_run, MirrorIntervention()) == expected
    assert expected[2] != load_inputs(scene_run)[2]


@pytest.mark.parametrize("graph", ["semantic", "rightward.py"])
def test_mirror_runs_the_classifier_or_builder_again(graph):
    Path("rightward.py").write_text(
        "from torch_geometric.transforms import BaseTransform\n"
        "class Rightward(BaseTransform):\n"
        "    def forward(self, data):\n"
        "        data.edge_index = (data.pos[:, :1] <= data.pos[:, 0]).nonzero().T\n"
        "        return data\n"
    )
    run = train_tiny("run", graph=graph, data=write_planted_data(".")["data"])
    expected = load_inputs(run, data=write_planted_data("mirrored", mirrored=True)["data"])
    assert load_inputs(run, MirrorIntervention()) == expected
    assert expected[2] != load_inputs(run)[2]


def test_mirror_prefers_the_regions_of_mirrored_photos():
    data = write_planted_data(".")["data"]
    originals = [Image(index, np.eye(4), generate_scene(index)[0], (WIDTH, 96)) for index in range(56)]
    mirrors = [Image(to_mirrored_id(str(index)), np.eye(4)[:1], [[1, 2, 30, 40]], (WIDTH, 96)) for index in range(56)]
    write_store(data / "regions.h5", originals + mirrors)
    boxes, _, _ = load_inputs(train_tiny("run", graph="spatial", data=data), MirrorIntervention())
    assert boxes == [[1, 2, 30, 40]] * 40


def test_label_removal_removes_exactly_that_label(scene_run):
    labels = relvqa.load(scene_run).record.labels
    boxes, features, edges = load_inputs(scene_run)
    for label in ("left of", "toward 0-45°"):
        remaining = [edge for edge in edges if labels[edge[2]] != label]
        assert len(remaining) < len(edges)
        assert load_inputs(scene_run, LabelRemoval(label)) == (boxes, features, remaining)


def reverse_edges(data):
    data.edge_index = data.edge_index.flip(0)
    data.edge_type = data.edge_type.clone()
    return data


def test_a_transform_gives_the_inputs_of_the_equivalent_control(scene_run):
    transformed = load_inputs(scene_run, TransformIntervention("reverse", reverse_edges))
    assert transformed == load_inputs(scene_run, ControlIntervention("reversed-edges"))


def test_the_statistics_are_those_of_two_evaluations(scene_run, monkeypatch):
    truth = np.array(open_session(scene_run)[0].questions.answers.to_list())
    baseline, probed = np.random.default_rng(0).choice(["left", "right"], (2, 40))
    answers = iter([baseline.tolist(), probed.tolist()])
    monkeypatch.setattr(InferenceSession, "predict_answers", lambda _: next(answers))
    effect = relvqa.probe(relvqa.load(scene_run), probes="no-edges")["probes"]["no-edges"]
    test = stats.ttest_rel(100.0 * (probed == truth), 100.0 * (baseline == truth))
    low, high = test.confidence_interval()
    expected = {"difference": (low + high) / 2, "ci95": (high - low) / 2, "p": test.pvalue}
    expected |= {"accuracy": 100 * np.mean(probed == truth), "changed": 100 * np.mean(probed != baseline)}
    assert {name: effect[name] for name in expected} == pytest.approx(expected, abs=0.005)
    assert effect["by_type"]["left_or_right"]["left or right"] == {name: effect[name] for name in expected}


def test_runs_share_the_data_and_each_probe_is_one_evaluation(graph_runs, capsys, monkeypatch):
    calls = []
    for owner, name in ((Predictor, "open_dataset"), (InferenceSession, "predict_answers")):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, method=method, **kwargs: calls.append(method.__name__) or method(*args, **kwargs)
        )
    runs = [shutil.copytree(graph_runs[name], name) for name in ("implicit", "semantic")]
    implicit, semantic = run_command(capsys, "probe", *runs, "--labels", 1)["runs"].values()
    assert calls == ["open_dataset"] + ["predict_answers"] * (2 + len(implicit["probes"]) + len(semantic["probes"]))
    assert list(implicit["probes"]) == ["no-boxes", "no-relations", "mirror", "mirror-swapped"]
    assert implicit["skipped"] == dict.fromkeys([*EDGE_CONTROLS, "without:LABEL"], "the model reads no labeled edges")
    assert len(semantic["probes"]) == 9 and not semantic["skipped"]
    assert semantic["accuracy"] == json.loads(Path("semantic/result.json").read_text())["scores"]["val"]["accuracy"]


def test_an_ensemble_is_probed_through_the_members_that_read_the_input(graph_runs):
    create_ensemble([graph_runs["implicit"], graph_runs["semantic"]], out="ensemble")
    result = relvqa.probe("ensemble", probes=["no-edges", "mirror-swapped"], transforms=lambda data: data)
    assert list(result["probes"]) == ["no-edges", "mirror-swapped", "lambda"]
    assert result["probes"]["lambda"]["changed"] == 0


def test_a_run_without_boxes_or_edges_lists_every_probe_as_skipped(capsys):
    run = train_tiny("run", model="question-only", data=write_planted_data(".")["data"])
    run_cli(["probe", str(run)])
    output = capsys.readouterr().out
    assert "Skipped no-boxes: the model reads no boxes." in output and "for the first time" in output
    assert all(name in output for name in [*EDGE_CONTROLS, "no-relations", "mirror-swapped"])


def test_a_learned_builder_gets_the_box_probes_and_transforms():
    run = train_tiny("run", graph=str(ROOT / "graphs/learned.py"), data=write_planted_data(".")["data"])
    probes = ["no-edges", "without:label 1", "no-boxes"]
    result = relvqa.probe(run, probes=probes, transforms={"identity": lambda data: data}, trust=True)
    assert list(result["skipped"]) == probes[:2]
    assert result["probes"]["identity"]["changed"] == 0


def test_the_saved_result_is_current_until_the_data_or_weights_change(scene_run):
    run = copy_with_config(scene_run)
    result = relvqa.probe(run, probes="no-edges", transforms={"<b>": reverse_edges}, picture="probes.svg")
    assert "no-edges" in Path("probes.svg").read_text()
    assert "<td>&lt;b&gt;</td>" in result._repr_html_()

    predictor = relvqa.load(run)
    session, _ = load_validated_split(predictor, dataset := predictor.open_dataset(), "val")
    assert read_current_probes(run, "val", session, dataset) == result
    assert read_current_probes(run, "train", session, dataset) is None
    assert read_current_probes(run, "val", *open_session(run, data=write_planted_data(".", "labels")["data"])) is None
    next(predictor.parameters()).data += 1
    assert read_current_probes(run, "val", session, dataset) is None


def set_unknown_type(data):
    data.edge_type = data.edge_type + 100
    return data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": "no-edge"}, "unknown probe 'no-edge'; choose from no-edges, "),
        ({"labels": -1}, "--labels must be 0 or more"),
        ({"picture": "probes.txt"}, "must end in .png"),
        ({"transforms": {"mirror": reverse_edges}}, "2 probes are named 'mirror'"),
        ({"transforms": "missing.py"}, "missing.py"),
        ({"transforms": [3]}, "must be a callable"),
        ({"probes": [], "transforms": lambda data: None}, "the transform lambda, on image .*: returned NoneType"),
        ({"probes": [], "transforms": set_unknown_type}, "the transform set_unknown_type: .* edges of type 113"),
    ],
)
def test_invalid_arguments_are_refused_by_name(scene_run, options, message):
    with pytest.raises(relvqa.InputError, match=message):
        relvqa.probe(scene_run, **options)
