"""`--init`: a run that starts from another."""

import json
import shutil

import pytest
import torch
from support import ROOT, TINY, have_same_weights, random_images, write_ban
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.data.store import Image
from relvqa.runs.directory import RunDirectory
from relvqa.training.step import TrainingStep
from relvqa.training.trainer import Trainer
from relvqa.utils.errors import InputError

QUICK = {"epochs": 1, "batch_size": 8, "device": "cpu", "precision": "32"}
COLORS = {"what colour is the dog": "red", "what colour is the cat": "red", "is the dog near": "yes", "how many": "2"}
OTHERS = {"how many": "2", "count the kites": "2", "is it a kite": "7", "is the dog near": "yes", "a cat": "yes"}


def write_set(directory, answers, first_id=1, seed=0, train=range(8), val=range(8, 12)):
    directory.mkdir(exist_ok=True)
    images = random_images(12, regions=4, seed=seed, first_id=first_id)
    write_ban(directory / "regions.hdf5", images)
    (directory / "dataset.yaml").write_text("train: train.jsonl\nval: val.jsonl\nregions: regions.hdf5\n")
    for split, rows in (("train", train), ("val", val)):
        lines = [
            json.dumps({"image_id": images[row].id, "question": text, "answer": answer})
            for row in rows
            for text, answer in answers.items()
        ]
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
    return directory


@pytest.fixture
def first(tmp_path):
    return write_set(tmp_path / "first", COLORS)


@pytest.fixture
def second(tmp_path):
    return write_set(tmp_path / "second", OTHERS, first_id=101, seed=1)


@pytest.fixture
def disable_updates(monkeypatch):
    """A function after whose call runs keep their initial weights."""
    return lambda: monkeypatch.setattr(TrainingStep, "update", lambda self, lr: None)


def compute_logits(run, data):
    model = relvqa.load(run)
    batch = next(iter(DataLoader(relvqa.VQADataset(data, "val", like=model), 16)))
    return dict(zip(model.answers, model(batch).logits.T, strict=True))


def read_copy_report(run):
    return " ".join(RunDirectory(run).read_record().lineage.carried)


# These fit concepts, exemplars or batch statistics to their own training data.
@pytest.mark.parametrize("model", sorted(set(relvqa.list_models()) - {"mlan", "diff-dcn", "mdan", "where-to-look"}))
def test_a_child_starts_with_its_parents_logit_for_each_shared_answer(model, first, second, disable_updates):
    graph = {"graph": "spatial"} if model in ("regat", "multigraph") else {}
    relvqa.train(data=first, model=model, size="small", out="parent", max_steps=2, **graph, **QUICK)
    disable_updates()
    relvqa.train(data=second, init="parent", out="child", max_steps=1, **QUICK)
    before = compute_logits("parent", first)
    after = compute_logits("child", first)
    assert (list(before), list(after)) == (["red", "2", "yes"], ["2", "yes", "7"])
    for answer in ("2", "yes") if model != "multigraph" else ("yes",):
        torch.testing.assert_close(after[answer], before[answer], atol=1e-4, rtol=1e-4)
    if model != "multigraph":  # which adds a term for each answer's own word
        torch.testing.assert_close(after["7"], torch.stack(list(before.values())).mean(0), atol=1e-4, rtol=1e-4)
    assert "2 of 3 answers" in read_copy_report("child")
    assert "Reinitialized" not in read_copy_report("child")


@pytest.mark.parametrize("model", ["mlan", "diff-dcn", "mdan", "where-to-look"])
def test_the_other_models_copy_all_learned_weights(model, first, second):
    relvqa.train(data=first, model=model, size="small", out="parent", max_steps=1, **QUICK)
    relvqa.train(data=second, init="parent", out="child", max_steps=1, **QUICK)
    assert len(RunDirectory("child").read_record().lineage.carried) == 1


BUILDER = """
import torch
from torch_geometric.transforms import BaseTransform
class Build(BaseTransform):
    labels = {labels}
    def forward(self, data):
        data.edge_index = torch.tensor([[0, 1, 2], [1, 2, 3]])
        data.edge_type = torch.tensor([self.labels.index(name) for name in ("on", "by", "on")])
        return data
"""


@pytest.mark.parametrize("model", ["regat", "multigraph", "mcan"])
def test_edge_labels_are_copied_by_name(model, first, tmp_path, disable_updates):
    (tmp_path / "a.py").write_text(BUILDER.format(labels=("self", "on", "by")))
    (tmp_path / "b.py").write_text(BUILDER.format(labels=("self", "in", "by", "on")))
    relvqa.train(data=first, model=model, size="small", graph="a.py:Build", out="parent", lr=0.02, **QUICK)
    disable_updates()
    relvqa.train(data=first, init="parent", graph="b.py:Build", out="child", **QUICK)
    torch.testing.assert_close(compute_logits("child", first), compute_logits("parent", first))
    assert "3 of 4 edge labels" in read_copy_report("child")


@pytest.mark.parametrize("width", [6, 10])
def test_layers_that_read_other_features_are_reinitialized(width, first, tmp_path, disable_updates):
    other = write_set(tmp_path / "other", COLORS)
    images = random_images(12, regions=4)
    write_ban(
        other / "regions.hdf5",
        [Image(image.id, torch.rand(4, width).numpy(), image.boxes, image.size) for image in images],
    )
    relvqa.train(data=first, out="parent", seed=1, **TINY)
    disable_updates()
    relvqa.train(data=other, init="parent", out="child", **QUICK)
    parent = relvqa.load("parent").model.state_dict()
    child = relvqa.load("child").model.state_dict()
    differing = {name for name in child if not torch.equal(child[name], parent[name])}
    assert {name.split(".")[0] for name in differing} == {"region"}
    assert "the features have changed: region" in read_copy_report("child")


def test_an_undeclared_table_is_not_copied_by_its_shape(first, second, tmp_path):
    (tmp_path / "custom.py").write_text(
        "import torch\nfrom relvqa.models.question_only import QuestionOnly\n"
        "class Custom(QuestionOnly):\n"
        "    def __init__(self, sizes):\n"
        "        super().__init__(sizes, channels=8, word_channels=8)\n"
        "        self.prior = torch.nn.Parameter(torch.zeros(sizes.answers))\n"
        "    small = {}\n"
    )
    relvqa.train(data=first, model="custom.py:Custom", size="small", out="parent", **QUICK)
    (tmp_path / "custom.py").unlink()
    with pytest.raises(InputError, match="--trust"):
        relvqa.train(data=second, init="parent", out="child", **QUICK)
    relvqa.train(data=second, init="parent", out="child", trust=True, **QUICK)
    assert "the answers have changed: prior" in read_copy_report("child")


@pytest.mark.parametrize(
    ("settings", "expected_flag"),
    [
        ({"model": "butd"}, "--model"),
        ({"size": "paper"}, "--size"),
        ({"options": {"channels": 32}}, "--options.channels"),
        ({"graph": "spatial"}, "--graph"),
        ({"fusion": "mutan"}, "--fusion"),
    ],
)
def test_settings_that_change_shapes_are_refused_by_name(settings, expected_flag, demo, graph_runs):
    with pytest.raises(InputError, match=expected_flag):
        relvqa.train(data=demo, init=graph_runs["implicit"], **settings, **QUICK)


@pytest.mark.parametrize("seed", [0, 5], ids=["same features", "other features"])
def test_an_ancestors_training_questions_count_as_leaks(seed, first, second, tmp_path):
    swapped = write_set(tmp_path / "swapped", COLORS, seed=seed, train=range(4, 12), val=range(4))
    relvqa.train(data=first, out="parent", **TINY)
    relvqa.train(data=second, init="parent", out="child", **QUICK)
    shutil.rmtree("parent")
    with pytest.raises(InputError, match="was trained on 16 of these 16 val"):
        relvqa.train(data=swapped, init="child", **QUICK)
    with pytest.raises(InputError, match="was trained on 16 of these 16 val"):
        relvqa.evaluate("child", data=swapped)


def test_the_training_images_of_a_parents_relation_classifier_count_as_leaks(demo, graph_runs, tmp_path):
    other = shutil.copytree(demo, tmp_path / "other")
    rows = [json.loads(line) for line in (demo / "train.jsonl").read_text().splitlines()]
    (other / "val.jsonl").write_text("\n".join(json.dumps(row | {"question": "anything new"}) for row in rows[:1]))
    with pytest.raises(InputError, match="had a relation classifier"):
        relvqa.train(data=other, init=graph_runs["semantic"], graph="spatial", **QUICK)


def test_a_child_takes_the_relation_classifier_that_its_parent_was_given(demo, graph_runs):
    relvqa.train(data=demo, graph="semantic", relations=graph_runs["semantic"] / "relations", out="parent", **TINY)
    relvqa.train(data=demo, init="parent", out="child", max_steps=1, **QUICK)
    assert RunDirectory("child").read_record().config.relations == str(RunDirectory("parent").relations.resolve())


@pytest.mark.parametrize("stops_at", ["_train_epoch", "_save_checkpoint"])
@pytest.mark.parametrize("bare", [True, False])
def test_a_child_resumes_exactly_without_its_parent(stops_at, bare, first, second, monkeypatch):
    relvqa.train(data=first, out="parent", **TINY)
    settings = QUICK | {"data": second, "init": "parent", "epochs": 2}
    relvqa.train(out="uninterrupted", **settings)
    original = getattr(Trainer, stops_at)

    def run_and_interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, stops_at, run_and_interrupt)
        relvqa.train(out="child", **settings)
    shutil.rmtree("parent")
    relvqa.train(out="child", resume=True, **({} if bare else settings))
    assert have_same_weights("uninterrupted", "child")
    assert RunDirectory("child").read_record().caveats == RunDirectory("uninterrupted").read_record().caveats


def test_another_parent_makes_a_child_out_of_date(first, second):
    relvqa.train(data=first, out="parent", **TINY)
    relvqa.train(data=second, init="parent", out="child", **QUICK)
    shutil.rmtree("parent")
    relvqa.train(data=first, out="parent", seed=1, **TINY)
    with pytest.raises(InputError, match="out of date: the parent's weights differ"):
        relvqa.train(data=second, init="parent", out="child", resume=True, **QUICK)


@pytest.mark.parametrize("member", ["0", "1"])
def test_a_parent_of_format_1(member, disable_updates):
    stored = ROOT / "tests/stored/1"
    parent = stored / "ensemble/members" / member
    relations = {"relations": parent / "relations"} if member == "0" else {}
    disable_updates()
    relvqa.train(data=stored / "data", init=parent, out="child", **relations, **QUICK)
    torch.testing.assert_close(compute_logits("child", stored / "data"), compute_logits(parent, stored / "data"))
