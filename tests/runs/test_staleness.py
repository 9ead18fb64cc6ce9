"""A result is reused only while all its inputs are unchanged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from custom_datasets import make_rows, write_dataset
from support import TINY, TINY_FLAGS, have_same_weights, random_images, run_command

import relvqa
from relvqa.config import CompareConfig, Config, RelationConfig
from relvqa.data.demo import write_demo
from relvqa.data.store import open_store, write_store
from relvqa.experiments.compare.command import run_comparison
from relvqa.relations.commands import train_relations
from relvqa.utils.errors import InputError

QUICK = TINY | {"max_steps": 1}
FILES = {
    "helper.py": "REACH = 150\n",
    "reach.txt": "1",
    "near.py": """
from pathlib import Path
import torch, helper
from torch_geometric.transforms import BaseTransform

class Near(BaseTransform):
    def forward(self, data):
        factor = float(Path("reach.txt").read_text()) if data.image_id == "15" else 1
        data.edge_index = (torch.cdist(data.pos, data.pos) < helper.REACH * factor).nonzero().T
        return data
""",
    "model.py": "from relvqa.models.regat import ReGAT\nclass Custom(ReGAT):\n    version = 1\n",
    "fusion.py": "from relvqa.nn import BUTDFusion\nclass Custom(BUTDFusion):\n    version = 1\n",
    "conv.py": "from torch_geometric.nn import GATv2Conv\nclass Custom(GATv2Conv):\n    version = 1\n",
    "loss.py": "from relvqa.tasks import Objective\nclass Custom(Objective):\n    version = 1\n",
    "glove.txt": "what 1 0 0\nman 0 1 0\n",
}


def replace_in(name, old, new):
    def apply_change():
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new, 1))

    return apply_change


def change_image(index, part):
    def apply_change():
        store = open_store(Path("d/regions.h5"))
        images = list(store.iterate_images())
        values = np.array(getattr(images[index], part))
        values[-1, -1] += 0.5
        images[index] = images[index]._replace(**{part: values})
        write_store("d/regions.h5", images, store.extractor)

    return apply_change


def train_classifier(seed):
    shutil.rmtree("classifier", ignore_errors=True)
    train_relations("d", "classifier", RelationConfig(epochs=1, channels=4, seed=seed))


def write_answers(step):
    answers = {json.loads(line)["answer"] for line in Path("d/train.jsonl").read_text().splitlines()}
    Path("answers.txt").write_text("\n".join(sorted(map(str, answers))[::step]))


def write_detector_layer(value):
    width = open_store(Path("d/regions.h5")).features.shape[1]
    safetensors.torch.save_file({"weight": torch.eye(width), "bias": torch.full((width,), value)}, "fc7.safetensors")


# The row's options, the change, and the input that the error must name; None if the weights remain valid.
CHANGES = {
    "a training question": ({}, replace_in("d/train.jsonl", "the man", "the boy"), "training questions"),
    "a training answer": ({}, replace_in("d/train.jsonl", '"answer": "man"', '"answer": "boy"'), "training answers"),
    "one feature": ({}, change_image(17, "features"), "training features"),
    "one box": ({}, change_image(17, "boxes"), "training features"),
    "the metric": ({}, lambda: replace_in("d/dataset.yaml", "train:", "metric: vqa\ntrain:")(), "training answers"),
    "the answer list": ({"answers": "answers.txt"}, lambda: write_answers(-1), "vocabulary"),
    "word vectors": ({"glove": "glove.txt"}, replace_in("glove.txt", "1", "2"), "word vectors"),
    "a detector layer": (
        {"model": "pythia", "detector_layer": "fc7.safetensors"},
        lambda: write_detector_layer(1.0),
        "--detector-layer",
    ),
    "the classifier": ({"graph": "semantic", "relations": "classifier"}, lambda: train_classifier(1), "classifier"),
    "relation annotations": ({"graph": "semantic"}, replace_in("d/relationships.json", "riding", "on"), "annotations"),
    "a builder": ({"graph": "near.py"}, replace_in("near.py", "else 1", "else 1.0"), "source files of --graph"),
    "its helper": ({"graph": "near.py"}, replace_in("helper.py", "150", "151"), "source files of --graph"),
    "a file that it reads": ({"graph": "near.py"}, replace_in("reach.txt", "1", "9"), "training edges"),
    "a model": ({"model": "model.py"}, replace_in("model.py", "1", "2"), "source files of --model"),
    "a fusion": ({"fusion": "fusion.py"}, replace_in("fusion.py", "1", "2"), "source files of --fusion"),
    "a layer": ({"conv": "conv.py"}, replace_in("conv.py", "= 1", "= 2"), "source files of --conv"),
    "a loss": ({"debias": "loss.py"}, replace_in("loss.py", "1", "2"), "source files of --debias"),
    "a val question": ({}, replace_in("d/val.jsonl", "the man", "the boy"), None),
    "a val answer": ({}, replace_in("d/val.jsonl", '"answer": "', '"answer": "no '), None),
    "a val type": ({}, replace_in("d/val.jsonl", '"answer_type": "', '"answer_type": "new '), None),
    "a val image": ({}, change_image(21, "features"), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_compare_never_reuses_a_stale_row(name):
    settings, change, expected_input = CHANGES[name]
    write_demo(Path("d"), {"train": 20, "val": 5})
    for file, text in FILES.items():
        Path(file).write_text(text)
    write_answers(1)
    write_detector_layer(0.0)
    if "relations" in settings:
        train_classifier(0)
    grid = CompareConfig(models=[], seeds=[0], variants={"row": settings})
    base = Config(data="d", out="t", **QUICK)
    result = Path("t/row/seed-0/result.json")

    assert run_comparison(grid, base)["problems"] == []
    before, table, written_at = result.read_text(), Path("t/table.csv").read_text(), result.stat().st_mtime_ns
    resumed = relvqa.train(base, **settings, out="t/row/seed-0", resume=True)
    assert resumed["caveats"] == json.loads(before)["caveats"]
    assert result.stat().st_mtime_ns == written_at

    change()
    problems = run_comparison(grid, base)["problems"]
    if expected_input is None:
        assert problems == [] and result.read_text() != before
        assert json.loads(result.read_text())["scores"]["val"].items() <= relvqa.evaluate("t/row/seed-0").items()
    else:
        assert len(problems) == 1 and "is out of date" in problems[0] and expected_input in problems[0]
        assert result.read_text() == before and Path("t/table.csv").read_text() == table


def test_an_ensembles_row_follows_its_members():
    write_demo(Path("d"), {"train": 20, "val": 5})
    grid, base = CompareConfig(models=["regat-ensemble"], seeds=[0]), Config(data="d", out="t", **QUICK)
    run_comparison(grid, base)
    Path("d/val.jsonl").write_text("\n".join(Path("d/val.jsonl").read_text().splitlines()[:7]))
    assert run_comparison(grid, base)["problems"] == []
    assert json.loads(Path("t/regat-ensemble/seed-0/result.json").read_text())["scores"]["val"]["questions"] == 7


def test_a_partial_table_does_not_replace_a_complete_one(demo):
    base = Config(data=str(demo), out="t", **QUICK)
    run_comparison(CompareConfig(models=["type-prior", "butd"], seeds=[0]), base)
    table = Path("t/table.md").read_text()
    base.lr = 0.5
    second = run_comparison(CompareConfig(models=["type-prior", "butd"], seeds=[0]), base)
    assert Path("t/table.md").read_text() == table
    assert second["out"] == "t/partial" and "left out: 1" in Path("t/partial/table.md").read_text()


@pytest.fixture
def run():
    data = write_dataset("d", make_rows(range(30)), make_rows(range(30, 40)))
    return relvqa.train(data=data, **TINY | {"epochs": 1})["run"]


@pytest.mark.parametrize("changed", [range(40), range(30, 40), [3]], ids=["all", "val", "one trained"])
@pytest.mark.parametrize("new_boxes", [False, True])
def test_other_features_of_one_width_are_refused(run, changed, new_boxes):
    images, other_images = (random_images(40, regions=3, first_id=0, seed=seed) for seed in (0, 1))
    for image in changed:
        images[image] = (
            other_images[image] if new_boxes else images[image]._replace(features=other_images[image].features)
        )
    write_store("other.h5", images)
    shutil.copytree("d", "moved")
    shutil.copy("other.h5", "moved/regions.h5")
    for data in ({"regions": "other.h5"}, {"data": "moved"}):
        with pytest.raises(InputError, match="other features than the run"):
            relvqa.evaluate(run, **data)


def test_evaluate_says_when_val_is_no_longer_what_the_result_was_scored_on(run):
    assert relvqa.evaluate(run)["caveats"] == []
    replace_in("d/val.csv", "red", "pink")()
    assert relvqa.evaluate(run)["caveats"] == [f"The val answers are not those that {run}/result.json was scored on."]


@pytest.mark.parametrize(
    ("statement", "has_summed_digest"),
    [("pass", False), ("data.edge_weight = data.pos[:, 0] / 640", True), ("data.x = 2 * data.x", True)],
)
def test_a_format_2_result_has_an_edge_caveat_only_if_its_digest_is_comparable(statement, has_summed_digest):
    Path("builder.py").write_text(
        "import torch\nclass Builder(torch.nn.Module):\n    def forward(self, data):\n"
        f"        data.edge_index = torch.tensor([[0, 1, 2], [1, 2, 0]])\n        {statement}\n        return data\n"
    )
    data = write_dataset("d", make_rows(range(30)), make_rows(range(30, 40)))
    relvqa.train(data=data, graph="builder.py", out="run", **TINY | {"epochs": 1})
    replace_in("run/run.json", '"format_version": 4', '"format_version": 2')()
    result = json.loads(Path("run/result.json").read_text())
    result["scored_on"]["val"]["edges"] = "another digest"
    caveat = "The val edges are not those that run/result.json was scored on."
    Path("run/result.json").write_text(json.dumps(result))  # as after rescoring, which writes format 3
    assert relvqa.evaluate("run")["caveats"] == [caveat]
    del result["training_caveats"]
    Path("run/result.json").write_text(json.dumps(result))
    assert relvqa.evaluate("run")["caveats"] == ([] if has_summed_digest else [caveat])


def test_features_in_another_format_are_the_same_features(run):
    Path("arrays").mkdir()
    for image in open_store(Path("d/regions.h5")).iterate_images():
        np.savez(f"arrays/{image.id}.npz", x=image.features, boxes=image.boxes, width=640, height=480)
    assert relvqa.evaluate(run, regions="arrays") == relvqa.evaluate(run)


@pytest.mark.parametrize("trained_in", ["32", "bf16"])
@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_run_is_evaluated_in_the_precision_that_it_was_scored_in(demo, monkeypatch, trained_in, has_bf16):
    result = relvqa.train(data=demo, **QUICK | {"precision": trained_in})
    monkeypatch.setattr("relvqa.utils.devices.has_bf16", lambda device: has_bf16)
    model = relvqa.load(result["run"], "cpu")
    if trained_in == "bf16" and not has_bf16:
        assert model.precision == "32"
        assert any("which this hardware lacks" in caveat for caveat in relvqa.evaluate(model)["caveats"])
    else:
        assert model.precision == trained_in
        assert result["scores"]["val"].items() <= relvqa.evaluate(model).items()


def test_every_output_of_an_unfinished_run_reports_its_progress(demo, graph_runs, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("relvqa.training.trainer.Trainer._is_true_on_any_rank", lambda trainer, flag: trainer.step >= 3)
        relvqa.train(data=demo, out="run", **TINY)
    note = "is unfinished: these are its weights at step 3 of 16, in epoch 1 of 2."
    for arguments in (
        ["evaluate", "run", "--results", "r.json"],
        ["ask", "run", 3, "Who?", "--picture", "p.svg"],
        ["ensemble", "run", graph_runs["spatial"], "--out", "both"],
        ["evaluate", "both"],
    ):
        assert note in run_command(capsys, *arguments)["caveats"][0]
    assert "unfinished" in Path("p.svg").read_text()
    relvqa.load("run")
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("initial_flags", "resume_flags"), [(["--seed", 3], ["--seed", 0]), (["--model", "butd"], ["--model=regat"])]
)
def test_resuming_does_not_ignore_a_flag_that_equals_its_default(demo, capsys, initial_flags, resume_flags):
    run_command(capsys, "train", "--data", demo, "--out", "run", "--max-steps", 1, *TINY_FLAGS, *initial_flags)
    assert run_command(capsys, "train", "--out", "run", "--resume", "--debias", "none")["run"] == "run"
    with pytest.raises(InputError, match=r"was 3 and is now 0|the model regat|was butd and is now regat"):
        run_command(capsys, "train", "--out", "run", "--resume", *resume_flags)


def test_resuming_takes_a_runtime_flag_that_equals_its_default(demo, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("relvqa.training.trainer.Trainer._is_true_on_any_rank", lambda trainer, flag: True)
        relvqa.train(data=demo, out="run", accumulate=2, **TINY | {"max_steps": 2})
    shutil.copytree("run", "copy")
    run_command(capsys, "train", "--out", "run", "--resume", "--accumulate", 1)
    run_command(capsys, "train", "--out", "copy", "--resume")
    assert [relvqa.load(run).record.config.accumulate for run in ("run", "copy")] == [1, 2]
    assert not have_same_weights("run", "copy")
