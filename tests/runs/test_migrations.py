"""Records, weights and checkpoints of the earlier run formats."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT
from torch_geometric.data import Data

import relvqa
from relvqa import Config, InputError
from relvqa.data.edges.builder import BuilderPipeline
from relvqa.data.text_side import TextSide, TextSpace
from relvqa.models import MODELS, Recipe, Sizes
from relvqa.nn import GatedRelationConv, GraphHeads, WordGrounding
from relvqa.runs.directory import RunDirectory
from relvqa.runs.migrations.builder import split_builder_options
from relvqa.runs.migrations.models import upgrade_options
from relvqa.runs.migrations.networks import PhraseMultigraph, select_model_class
from relvqa.runs.migrations.record import upgrade_record
from relvqa.runs.migrations.vocabulary import FORMAT_1_PATTERN
from relvqa.runs.migrations.weights import upgrade_checkpoint, upgrade_key
from relvqa.runs.record import get_model_spec
from relvqa.tasks.losses import ModelWithLoss, Objective
from relvqa.training.optim.optimizer import ClippedOptimizer

STORED = ROOT / "tests/stored"
SIZES = Sizes(20, 7, 12, graph="spatial", num_relations=12)


def make_config(model, options, graph="none", control="none"):
    return {"model": model, "graph": graph, "control": control, "fusion": None, "options": options}


def read_record(run):
    return json.loads((STORED / run / "run.json").read_text())


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("diff-dan", {"correction": "fixed", "triplet": 3.0}, {"triplet": 3.0}),
        ("diff-dcn", {"correction": "fixed", "triplet": 3.0, "margin": 0.1}, {"correction": "fixed"}),
        ("mlan", {"branches": "visual", "concepts": 5}, {"branches": "visual"}),
        ("san", {"dropout": 0.3}, {"dropout": 0.3, "attention_dropout": 0.3, "decay_embedding": True}),
        ("san", {"dropout": 0.0}, {"dropout": 0.0, "decay_embedding": True}),
        ("updown", {"l2_normalise": True}, {"l2_normalise": True, "unit_entries": False}),
        ("visual7w", {}, {"end_token": False}),
    ],
)
def test_the_options_of_format_1_are_upgraded(name, stored, expected):
    options = upgrade_options(MODELS[name], make_config(name, stored), 1)
    assert options == expected
    get_model_spec(Config(model=name, size="small", options=options)).build_model(Sizes(20, 7, 12))


@pytest.mark.parametrize(
    ("graph", "control", "geometry"),
    [("spatial", "none", True), ("none", "none", False), ("spatial", "no-edges", False)],
)
def test_multigraph_of_format_2_keeps_the_geometry_that_it_had(graph, control, geometry):
    stored = {"grounding": "words", "geometry": True, "label_messages": True}
    options = upgrade_options(MODELS["multigraph"], make_config("multigraph", stored, graph, control), 2)
    assert options == {"geometry": geometry}


def test_a_users_subclass_gets_the_former_options_that_it_does_not_expose():
    class Narrow(MODELS["multigraph"]):
        def __init__(self, sizes):
            super().__init__(sizes, channels=8, heads=2, word_channels=4)

    options = upgrade_options(Narrow, make_config("model.py", {}, "spatial"), 1)
    model = select_model_class(Narrow, options)(Sizes(20, 7, 12, named=True), **options)
    assert isinstance(model, Narrow) and isinstance(model, PhraseMultigraph)
    assert model.matcher is None


def test_a_plug_in_model_is_not_imported_to_read_its_record():
    Path("model.py").write_text("raise SystemExit")
    record = read_record("1/unfinished")
    record["config"]["model"] = "model.py"
    upgrade_record(record)
    assert (record["format_version"], record["first_format_version"]) == (4, 1)


def test_a_builder_of_format_1_gives_only_its_edges():
    def build_graph(data):
        data.x = data.x + 1
        data.edge_index = torch.tensor([[0], [1]])
        data.edge_attr = torch.ones(1, 2)
        return data

    record = read_record("1/unfinished")
    record["config"] |= {"graph": "builder.py", "graph_options": {"k": 2}}
    upgrade_record(record)
    arguments, adapt_builder = split_builder_options(record["config"]["graph_options"])
    builder = BuilderPipeline(build_graph, "builder.py")
    adapt_builder(builder)
    graph = builder(Data(x=torch.zeros(2, 3), image_id="0"))
    assert arguments == {"k": 2}
    assert (graph.edge_index.tolist(), graph.edge_attr, graph.x.sum()) == ([[0], [1]], None, 0)


@pytest.mark.parametrize("layer", [GatedRelationConv(4, 4, 4, 3), GraphHeads(2, num_relations=3, channels=4)])
def test_a_strict_load_needs_label_value(layer):
    weights = layer.state_dict()
    del weights["label_value"]
    with pytest.raises(RuntimeError, match="label_value"):
        layer.load_state_dict(weights)


def test_a_checkpoint_without_label_value_resumes_from_zeros():
    def build_network():
        model = MODELS["mcan"](SIZES, channels=8, heads=2, layers=1, word_channels=4, pool_channels=4)
        return ModelWithLoss(model, Objective(Recipe(), model, 7, 1))

    stored = build_network()
    for layer in stored.modules():
        if isinstance(layer, GraphHeads):
            layer.label_value = None
    checkpoint = {
        "network": stored.state_dict(),
        "optimizer": ClippedOptimizer(stored, Recipe()).optimizer.state_dict(),
    }
    network = build_network()
    upgrade_checkpoint(checkpoint, network, Recipe())
    network.load_state_dict(checkpoint["network"])
    optimizer = ClippedOptimizer(network, Recipe())
    optimizer.load_state_dict(checkpoint["optimizer"])
    (table,) = (parameter for name, parameter in network.named_parameters() if name.endswith("label_value"))
    assert not table.any()
    table.grad = torch.ones_like(table)
    optimizer.step(0.1)
    assert (table < 0).all()


@pytest.mark.parametrize(
    ("stored_key", "expected"),
    [
        ("layers.0.ease.weight", "layers.0.word_bias.weight"),
        ("layers.0.pairs.itself", "layers.0.pairs.self_embedding"),
        ("layers.1.pointer.naming_gain.bias", "layers.1.matcher.pointer.gain.bias"),
        ("layers.1.pointer.place.weight", "layers.1.matcher.pointer.locator.box_embedding.weight"),
        ("layers.1.texts.echo.bias", "layers.1.matcher.copy_gate.bias"),
        ("layers.2.relation.votes.bias", "layers.2.grounding.relation.label_scores.bias"),
        ("ease.weight", "ease.weight"),
    ],
)
def test_keys_are_renamed_only_within_relvqa_layers(stored_key, expected):
    sizes = Sizes(20, 7, 12, text_side=TextSide(TextSpace("detector", "", 0, 4), None))
    options = {"channels": 8, "heads": 2, "word_channels": 4}
    layers = WordGrounding(4, 4, 2), MODELS["multigraph"](sizes, **options), PhraseMultigraph(sizes, **options)
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers), "ease": torch.nn.Linear(1, 1)})
    assert expected in model.state_dict()
    assert upgrade_key(stored_key, model) == upgrade_key(expected, model) == expected


def test_a_checkpoint_gets_the_current_parameter_names():
    model = MODELS["mcan"](Sizes(20, 7, 12), channels=8, heads=2, layers=1, word_channels=4, pool_channels=4)
    network = ModelWithLoss(model, Objective(Recipe(), model, 7, 1))
    optimizer = ClippedOptimizer(network, Recipe())
    state = optimizer.optimizer.state_dict()
    for group in state["param_groups"]:
        group["names"] = [name.replace("self_attention", "own") for name in group["names"]]
    weights = {key.replace("self_attention", "own"): value for key, value in network.state_dict().items()}
    checkpoint = {"network": weights, "best": {"network": dict(weights)}, "optimizer": state}
    upgrade_checkpoint(checkpoint, network, Recipe())
    assert checkpoint["network"].keys() == checkpoint["best"]["network"].keys() == network.state_dict().keys()
    assert state["param_groups"] == optimizer.optimizer.state_dict()["param_groups"]


def test_the_command_that_started_a_run_of_format_1_resumes_it():
    shutil.copytree(STORED / "1", ".", dirs_exist_ok=True)
    options = {"channels": 8, "hidden": 4, "word_channels": 4}
    command = {"data": "data", "model": "san", "size": "small", "options": options, "batch_size": 8}
    with pytest.raises(InputError, match="--epochs was 2 and is now 3"):
        relvqa.train(out="unfinished", resume=True, epochs=3, **command)
    relvqa.train(out="unfinished", resume=True, epochs=2, **command)
    run = RunDirectory("unfinished")
    assert (run.read_header()["format_version"], run.read_record().first_format_version) == (4, 1)
    assert run.read_vocabulary().word_pattern == FORMAT_1_PATTERN
    assert run.load_training_digests().images["trained"].sum() == 6


def test_the_training_digests_of_format_1_are_rebuilt_from_the_data():
    shutil.copytree(STORED / "1", ".", dirs_exist_ok=True)
    run = RunDirectory("ensemble/members/1")
    assert run.load_training_digests() is None
    assert len(run.load_training_digests(relvqa.load(run.path, "cpu", "32").training_dataset).questions) == 24
