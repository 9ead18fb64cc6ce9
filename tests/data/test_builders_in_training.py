"""A builder's output reaches the model unchanged."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from custom_datasets import COLORS, make_rows, write_dataset
from support import ROOT, TINY, load_weights, random_images, run_command
from torch import nn

import relvqa
from relvqa.data.store import Image
from relvqa.graphs import ImplicitGraph, SpatialGraph
from relvqa.models import MODELS
from relvqa.utils.errors import InputError

SHORT_RUN = TINY | {"max_steps": 2}
SYNTHETIC_RUN = {"size": "small", "device": "cpu", "precision": "32", "batch_size": 32, "epochs": 6}
SYNTHETIC_RUN |= {"options": {"channels": 32, "word_channels": 16, "boxes": False, "matcher": "none"}}
SAME_BOXES = np.tile([10.0, 10, 90, 90], (4, 1))


def get_color(image_id):
    """The color depends only on `image_id`, which a builder can read and a model cannot."""
    return int(np.random.default_rng(int(image_id)).integers(4))


def add_all_edges(data):
    return ImplicitGraph()(data)


def add_color_to_edge_attr(data):
    data = add_all_edges(data)
    data.edge_attr = torch.eye(4)[get_color(data.image_id)].expand(data.num_edges, 4)
    return data


def add_color_to_x(data):
    data.x = torch.cat([data.x, torch.eye(4)[get_color(data.image_id)].expand(len(data.x), 4)], dim=1)
    return add_all_edges(data)


class NamedRegionLoop(T.BaseTransform):
    """ReGAT does not read names, so only this graph identifies the region that a question refers to."""

    reads_question = True

    def __init__(self, name=None):
        self.name = name

    def forward(self, data):
        assert "y" not in data
        named = data.names.index(self.name or data.text.split()[-1])
        data.edge_index = torch.tensor([[named], [named]])
        return data


def train_and_score(data, graph):
    return relvqa.train(data=data, graph=graph, **SYNTHETIC_RUN)["scores"]["val"]["accuracy"]


def test_synthetic_tasks_that_only_edge_attr_or_a_changed_x_can_solve():
    generator = np.random.default_rng(0)
    images = [Image(i, generator.normal(size=(4, 2)), SAME_BOXES, (99, 99)) for i in range(700)]
    rows = [(i, "colour", COLORS[get_color(i)]) for i in range(700)]
    data = write_dataset("d", rows[:500], rows[500:], images)
    assert train_and_score(data, add_color_to_edge_attr) > 90
    assert train_and_score(data, add_color_to_x) > 90
    assert train_and_score(data, add_all_edges) < 35


def test_a_synthetic_task_that_only_a_question_dependent_graph_can_solve():
    generator = np.random.default_rng(0)
    images, rows = [], []
    for image in range(180):
        colors, names = generator.permutation(4), generator.permutation(["cat", "dog", "cow", "hen"]).tolist()
        features = np.eye(4)[colors] + generator.normal(size=(4, 4)) / 50
        images.append(Image(image, features, SAME_BOXES, (99, 99), names=names))
        rows += [(image, f"colour of {name}", COLORS[color]) for name, color in zip(names, colors, strict=True)]
    data = write_dataset("d", rows[:520], rows[520:], images)
    assert train_and_score(data, NamedRegionLoop()) > 90
    assert train_and_score(data, T.Compose([add_all_edges])) < 35


def drop_first_region(data):
    return add_all_edges(data.subgraph(torch.arange(1, data.num_nodes)))


def add_mean_region(data):
    data.x = torch.cat([data.x, data.x.mean(0, keepdim=True)])
    return add_all_edges(data.update({"box": torch.cat([data.box, data.box[:1]])}))


def change_only_a_late_image(data):
    if data.image_id == "50":
        data.x += 1
    return add_all_edges(data)


@pytest.mark.parametrize(
    "builder",
    [
        drop_first_region,
        add_mean_region,
        change_only_a_late_image,
        T.Compose([add_all_edges, T.VirtualNode()]),
        T.Compose([SpatialGraph(), T.Cartesian()]),
    ],
)
def test_the_items_are_what_the_builder_returns(demo, builder):
    plain, built = (relvqa.VQADataset(demo, graph=graph) for graph in ("none", builder))
    for row in (0, 200, len(plain) - 1):
        original = plain[row]
        del original.edge_type
        expected, actual = builder(original), built[row]
        for key in ("x", "box", "edge_index", "edge_type", "edge_attr"):
            torch.testing.assert_close(actual.get(key), expected.get(key))
    run = relvqa.train(data=demo, graph=builder, **SHORT_RUN)
    assert relvqa.evaluate(run["run"])["accuracy"] == run["scores"]["val"]["accuracy"]


@pytest.mark.parametrize("model", [name for name, cls in MODELS.items() if cls.takes_edges and name != "mcan-large"])
@pytest.mark.parametrize("name", ["offsets", "mentioned", "learned"])
def test_the_examples_train_answer_and_draw(demo, model, name):
    result = relvqa.train(data=demo, model=model, graph=f"{ROOT}/graphs/{name}.py", **SHORT_RUN)
    run = relvqa.load(result["run"])
    assert relvqa.evaluate(run)["accuracy"] == result["scores"]["val"]["accuracy"]
    picture = "p.png" if model == "regat" else None
    assert sum(run.ask(3, "What is the man riding?", top=99, picture=picture).values()) == pytest.approx(1)
    if model == "regat":
        item = relvqa.VQADataset(demo, "val", like=run)[0]
        assert run.ask(item, item.text) == pytest.approx(run.ask(item.image_id, item.text), abs=1e-6)


class Gate(nn.Module):
    reads_question = True

    def __init__(self):
        super().__init__()
        self.gate = nn.LazyLinear(1)

    def forward(self, data):
        data.edge_weight = self.gate(data.x)[data.edge_index[1], 0].sigmoid() / len(data.tokens)
        return data


def test_a_module_in_a_compose_is_trained_with_the_model(demo):
    graph = T.Compose([SpatialGraph(), Gate()])
    for steps in (1, 3):
        relvqa.train(
            data=demo, graph=graph, out=str(steps), **TINY | {"max_steps": steps, "recipe": {"weight_decay": 0}}
        )
    first, later = (load_weights(run)["model.graph_builder.networks.0.gate.weight"] for run in "13")
    assert 0 < (first - later).abs().max() < 0.02  # moved by the gradient, from one seeded start
    assert relvqa.load("3").model.graph_builder.networks[0].gate.weight.equal(later)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: {"depth": torch.ones(3)}, "returned `depth`, which no model reads"),
        (lambda data: {"edge_weight": -torch.ones(data.num_edges)}, "must not be negative"),
        (lambda data: {"edge_attr": torch.ones(3, 2)}, "one row for each edge"),
        (lambda data: {"edge_attr": torch.full((data.num_edges, 2), torch.nan)}, "edge_attr holds NaN"),
        (lambda data: {"edge_attr": torch.ones(data.num_edges, 1 + len(data.image_id))}, "is 3 on one image and 2"),
        (lambda data: {"x": data.x * len(data.text)}, "reads_question = True"),
    ],
)
def test_invalid_builder_output_is_refused_by_name(demo, change, message):
    def build_graph(data):
        data = add_all_edges(data)
        return data.update(change(data))

    with pytest.raises(InputError, match=message):
        relvqa.train(data=demo, graph=build_graph, **SHORT_RUN)


USERS_MODEL = """
from relvqa.models import Output, VQAModel
from relvqa.nn import Linear

class Mine(VQAModel):
    takes_edges = True

    def __init__(self, sizes):
        super().__init__()
        self.types = sizes.num_relations
        self.classifier = Linear(sizes.region_channels, sizes.answers)

    def forward(self, batch):
        assert len(batch.edge_type) > len(batch.x) and 0 <= batch.edge_type.min() <= batch.edge_type.max() < self.types
        joint = batch.regions.mean(batch.x)
        return Output(self.classifier(joint), joint, joint)
"""


def test_a_users_model_gets_no_padding_edges_and_no_features_that_it_does_not_read(demo):
    Path("mine.py").write_text(USERS_MODEL)
    settings = SHORT_RUN | {"data": demo, "model": "mine.py", "options": {}}
    for graph in ("implicit", "spatial", "all"):
        assert relvqa.train(graph=graph, **settings)["scores"]["val"]["questions"] == 48
    with pytest.raises(InputError, match="gives edge_attr, which the model Mine does not read"):
        relvqa.train(graph=f"{ROOT}/graphs/offsets.py", **settings)


def test_a_builder_preserves_the_callers_random_state(demo):
    def sample_generators():
        return random.random(), np.random.rand(), float(torch.rand(()))

    def seed_generators():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed_generators()
    expected = sample_generators()
    seed_generators()
    relvqa.train(data=demo, graph=lambda data: add_all_edges(data) if sample_generators() else None, **SHORT_RUN)
    assert sample_generators() == expected


def test_a_control_that_changes_little_and_a_graph_without_edges_are_reported():
    images = random_images(20, regions=1, first_id=0) + random_images(20, regions=9, first_id=20, seed=1)
    data = write_dataset("d", make_rows(range(10, 30)), make_rows(range(30, 40)), images)
    shuffled = relvqa.train(data=data, graph="spatial", control="shuffled-edges", **SHORT_RUN)
    assert shuffled["caveats"] == ["--control shuffled-edges leaves 50% of the training graphs unchanged."]
    sparse = relvqa.train(data=data, graph=add_all_edges, **SHORT_RUN)["run"]
    assert relvqa.evaluate(sparse)["caveats"] == ["50% of the training graphs have no edge between two regions."]


def test_the_controls_perturb_edge_features_too(demo):
    original, shuffled = (
        relvqa.VQADataset(demo, graph=f"{ROOT}/graphs/offsets.py", control=control)[0]
        for control in ("none", "shuffled-labels")
    )
    assert original.edge_index.equal(shuffled.edge_index) and not original.edge_attr.equal(shuffled.edge_attr)
    assert sorted(original.edge_attr.tolist()) == sorted(shuffled.edge_attr.tolist())


def test_draw_takes_the_question_that_a_builder_reads(demo, capsys):
    arguments = "draw", 3, "--data", demo, "--graph", f"{ROOT}/graphs/mentioned.py", "--picture", "p.png"
    with pytest.raises(InputError, match="needs --question"):
        run_command(capsys, *arguments)
    assert run_command(capsys, *arguments, "--question", "Where is the zebra?")["edges"] == 0
