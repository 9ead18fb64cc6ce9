"""`VQADataset` with PyG's loader gives what the trainer's loader gives."""

import json
import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.data
import torch_geometric.transforms as T
from support import ROOT, TINY, random_images, write_vqa
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import relvqa
from relvqa.data.store import open_store, write_store
from relvqa.experiments.ensemble import create_ensemble
from relvqa.graphs import ImplicitGraph, SemanticGraph, SpatialGraph
from relvqa.utils.errors import InputError

SHORT_RUN = TINY | {"max_steps": 2}
CASES = [{"graph": graph} for graph in ("none", "implicit", "spatial", "semantic")]
CASES += [{"graph": f"{ROOT}/graphs/{name}.py"} for name in ("offsets", "mentioned", "learned")]
CASES += [{"graph": "implicit", "conv": "GATv2Conv"}]
CASES += [{"model": name, "options": {}} for name in ("mcan", "diff-dan", "mdan")]
CASES += [{"model": "multigraph", "graph": "spatial", "options": {}}]
EXPECTED_ROWS = [0, 9, 17]


def load_first_batch(dataset, size=20, **options):
    return next(iter(DataLoader(dataset, size, **options)))


def assert_same_logits(data, run):
    dataset = run.open_dataset()
    batch, _ = run.create_loader(dataset, dataset.get_split("val")).load_batch(np.arange(3))
    logits = run(load_first_batch(relvqa.VQADataset(data, "val", like=run), 3)).logits
    torch.testing.assert_close(logits, run(batch).logits)


def build_expected_items(demo, run, builder):
    """Three val questions on different images, from the JSON lines and the store's arrays, without relvqa's loader."""
    images = {image.id: image for image in open_store(demo / "regions.h5").iterate_images()}
    records = [json.loads(line) for line in (demo / "val.jsonl").read_text().splitlines()]
    items = []
    for row in EXPECTED_ROWS:
        image = images[str(records[row]["image_id"])]
        text = records[row]["question"]
        box = torch.tensor(image.boxes, dtype=torch.float32)
        item = Data(x=torch.tensor(image.features, dtype=torch.float32), box=box, pos=(box[:, :2] + box[:, 2:]) / 2)
        item.update({"image_size": torch.tensor([image.size], dtype=torch.float32), "names": list(image.names)})
        item.update({"image_id": image.id, "text": text})
        item.tokens = torch.tensor([run.vocabulary.words.index(word) for word in re.findall(r"\w+", text.lower())])
        items.append(item if builder is None else builder(item))
    return items


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(Path(str(value)).name for value in case.values()))
def test_both_loaders_give_a_run_the_logits_of_independently_built_items(demo, case):
    run = relvqa.load(relvqa.train(data=demo, **SHORT_RUN | case)["run"])
    graph = run.record.sizes.graph
    if graph == "semantic":
        builder = SemanticGraph(run.directory.load_classifier())
    elif graph.endswith(("offsets.py", "mentioned.py")):
        builder = runpy.run_path(graph)[Path(graph).stem.title()]()
    else:
        builder = {"implicit": ImplicitGraph(), "spatial": SpatialGraph()}.get(graph)
    expected = run(Batch.from_data_list(build_expected_items(demo, run, builder))).logits

    dataset = run.open_dataset()
    packed_batch, _ = run.create_loader(dataset, dataset.get_split("val")).load_batch(np.array(EXPECTED_ROWS))
    pyg_batch = load_first_batch(relvqa.VQADataset(demo, "val", like=run)[EXPECTED_ROWS])
    torch.testing.assert_close(run(packed_batch).logits, expected)
    torch.testing.assert_close(run(pyg_batch).logits, expected)


@pytest.mark.parametrize("case", [{"graph": "all"}, {"graph": "spatial", "control": "shuffled-edges"}], ids=str)
def test_items_keep_the_joined_or_perturbed_edges_of_the_trainers_batch(demo, case):
    assert_same_logits(demo, relvqa.load(relvqa.train(data=demo, **SHORT_RUN | case)["run"]))


@pytest.mark.parametrize("model", ["where-to-look", "pythia"])
def test_choices_and_grids_are_included_in_items(model):
    lines = [f"{i},what is {i % 3},a b|c|d{'|e' * (i % 2)},c" for i in range(40)]
    Path("q.csv").write_text("\n".join(["image_id,question,choices,answer", *lines]))
    Path("dataset.yaml").write_text("train: q.csv\ncolumns: {answer: answer}")
    images = random_images(40, first_id=0)
    write_store("r.h5", [image._replace(grid=np.random.rand(2, 2, 3)) for image in images])
    run = relvqa.load(relvqa.train(data=".", model=model, **SHORT_RUN | {"options": {}})["run"])
    assert_same_logits(".", run)
    if model == "where-to-look":
        item = relvqa.VQADataset(".", like=run)[0]
        assert item.y.shape == (1, 4) and item.choices[item.y.argmax()] == "c"


@pytest.mark.parametrize("name", relvqa.list_models())
def test_every_model_learns_from_a_pyg_batch(demo, name):
    train = relvqa.VQADataset(demo, graph="spatial")
    model = relvqa.create_model(name, dataset=train, size="small")
    batch = load_first_batch(train, 4, shuffle=True)
    logits = model(batch).logits
    assert logits.shape == ((4, 4) if name == "mdan" else batch.y.shape)
    logits.square().sum().backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())


def test_an_item_holds_the_stored_image_and_the_official_soft_scores(tmp_path):
    images = random_images(13)
    write_store(write_vqa(tmp_path, test=[13]) / "regions.h5", images)
    train = relvqa.VQADataset(tmp_path, graph="spatial")
    item = train[4]
    assert isinstance(train, torch_geometric.data.Dataset) and len(train) == 24
    assert (item.image_id, item.question_id, item.text) == ("2", 2001, "How many dogs?")
    assert [train.vocabulary.words[token] for token in item.tokens] == ["how", "many", "dogs"]
    assert np.array_equal(item.x, images[1].features) and np.array_equal(item.box, images[1].boxes)
    assert item.edge_index.equal(SpatialGraph()(item).edge_index) and item.validate()
    votes = train.loader.questions.answers.to_rows()[4]
    assert item.y[0].tolist() == pytest.approx([min(1, 0.3 * votes.count(answer)) for answer in train.answers])
    assert "y" not in relvqa.VQADataset(tmp_path, "test", like=train)[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_slices_workers_and_pickles_give_the_same_items(demo):
    part = relvqa.VQADataset(demo, graph="all", transform=T.Distance())[100:300:3]
    expected = Batch.from_data_list([part[index] for index in range(20)])
    pickled = pickle.dumps(part)
    assert len(pickled) < (demo / "regions.h5").stat().st_size * 10 and b"features" in pickled
    for batch in (
        load_first_batch(part),
        load_first_batch(part, num_workers=1, multiprocessing_context="fork"),
        load_first_batch(pickle.loads(pickled)),
    ):
        assert batch.text == expected.text and batch.names == expected.names
        for key in ("x", "edge_index", "edge_type", "edge_attr", "tokens", "y"):
            assert batch[key].equal(expected[key])


def test_a_transforms_edge_features_reach_the_model(demo):
    train = relvqa.VQADataset(demo, transform=T.Cartesian())
    model = relvqa.create_model("regat", dataset=train, size="small").eval()
    batch = load_first_batch(train)
    before = model(batch).logits
    batch.edge_attr = 1 - batch.edge_attr
    assert not torch.allclose(model(batch).logits, before, atol=1e-6)


def test_a_question_keeps_its_words_in_a_subgraph(demo):
    item = relvqa.VQADataset(demo)[0]
    item.tokens = torch.arange(item.num_nodes)
    part = item.subgraph(torch.tensor([0, 2]))
    assert part.tokens.equal(item.tokens) and part.names == item.names[:3:2]


def test_a_batch_that_a_run_would_misread_is_refused(demo, graph_runs):
    implicit, spatial = relvqa.load(graph_runs["implicit"]), relvqa.load(graph_runs["spatial"])
    Path("answers.txt").write_text("\n".join(spatial.answers))
    with pytest.raises(InputError, match="the batch has the graph semantic"):
        spatial(load_first_batch(relvqa.VQADataset(demo, graph="semantic", answers="answers.txt")))
    with pytest.raises(InputError, match="numbers its words and answers differently"):
        spatial(load_first_batch(relvqa.VQADataset(demo, graph="spatial", min_answer_count=20)))
    with pytest.raises(InputError, match="edge_attr is 1 wide, and the model takes 0"):
        spatial(load_first_batch(relvqa.VQADataset(demo, like=spatial, transform=T.Distance())))
    with pytest.raises(InputError, match="the batch's edges"):
        implicit(load_first_batch(relvqa.VQADataset(demo, like=implicit, transform=T.RemoveSelfLoops())))
    with pytest.raises(InputError, match="`like` fixes"):
        relvqa.VQADataset(demo, like=spatial, graph="semantic")


def test_an_ensemble_takes_a_batch_that_its_members_share(demo, graph_runs):
    other = relvqa.train(data=demo, graph="spatial", seed=1, **SHORT_RUN)["run"]
    both = relvqa.load(create_ensemble([graph_runs["spatial"], other])["run"])
    item = relvqa.VQADataset(demo, "val", like=both)[0]
    scores = dict(zip(both.answers, both(item).logits[0].exp().tolist(), strict=True))
    assert scores == pytest.approx(both.ask(item.image_id, item.text, top=99), abs=1e-5)


def test_a_builder_applied_to_a_batch_can_be_separated(demo):
    items = [relvqa.VQADataset(demo, graph="none")[row] for row in (0, 8, 16)]
    bare = [torch_geometric.data.Data(x=item.x, box=item.box, image_size=item.image_size) for item in items]
    for graphs in (items, bare):
        batch = Batch.from_data_list(graphs)
        output = SpatialGraph()(batch)
        for actual, expected_graph in zip(output.to_data_list(), map(SpatialGraph(), graphs), strict=True):
            assert actual.edge_index.equal(expected_graph.edge_index) and actual.edge_type.equal(
                expected_graph.edge_type
            )
        assert batch[1].num_edges == 0


def test_a_builder_keeps_the_attributes_that_were_added_to_a_batch(demo):
    batch = load_first_batch(relvqa.VQADataset(demo, graph="none"), 3, follow_batch=["tokens"])
    batch.loss_weight = torch.ones(3)
    output = SpatialGraph()(batch)
    assert set(output.keys()) == set(batch.keys())
    assert all(output[key] is batch[key] for key in ("x", "tokens_batch", "loss_weight"))
