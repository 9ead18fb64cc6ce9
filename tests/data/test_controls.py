"""A control acts on the batch, so it has the same meaning for every model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TINY, random_images
from torch_geometric.data import Batch

import relvqa
from relvqa.data.store import write_store
from relvqa.evaluation.attention_maps import build_panel
from relvqa.utils.errors import InputError

IMAGE_COUNT = 10
ROWS = np.arange(4)
EDGE_CONTROLS = "no-edges", "shuffled-edges", "shuffled-labels", "reversed-edges"
OFFSETS = f"{ROOT}/graphs/offsets.py"
LEARNED = f"{ROOT}/graphs/learned.py"

USER_MODEL = """
import torch
from relvqa.models import Output, VQAModel

class GeometryProbe(VQAModel):
    needs_boxes = takes_edges = True
    question_channels = joint_channels = 7

    def __init__(self, sizes):
        super().__init__()
        self.classifier = torch.nn.Linear(7, sizes.answers)

    def forward(self, batch):
        owners = batch.regions.batch
        boxes = torch.zeros(len(batch.image_size), 4).index_add(0, owners, batch.box)
        types = torch.zeros(len(boxes)).index_add(0, owners[batch.edge_index[0]], batch.edge_type.float())
        joint = torch.cat([boxes, batch.image_size, types[:, None]], dim=1) / 100
        return Output(self.classifier(joint), joint, joint)
"""


def write_data(directory, images, choices=None):
    directory.mkdir()
    for split, indices in (("train", range(6)), ("val", range(6, IMAGE_COUNT))):
        records = [{"image_id": index, "question": f"is it left of {index % 3}"} for index in indices]
        for record in records:
            answer_index = record["image_id"] % 2
            record |= {"choices": choices, "answer_index": answer_index} if choices else {"answer": "ab"[answer_index]}
        (directory / f"{split}.json").write_text(json.dumps(records))
    (directory / "dataset.yaml").write_text("train: train.json\nval: val.json\n")
    write_store(directory / "regions.h5", images)
    return directory


def create_images(seed=0):
    generator = np.random.default_rng(0)
    images = random_images(IMAGE_COUNT, regions=5, first_id=0)
    boxes = [image.boxes for image in random_images(IMAGE_COUNT, regions=5, seed=seed)]
    return [
        image._replace(boxes=box, grid=generator.random((3, 3, 4))) for image, box in zip(images, boxes, strict=True)
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Directories with equal features. `shifted` keeps the spatial edges, and `random` has unrelated boxes."""
    root = tmp_path_factory.mktemp("controls")
    shifted = [image._replace(boxes=(image.boxes + 4) * 2, size=(1280, 960)) for image in create_images()]
    variants = {"original": create_images(), "shifted": shifted, "random": create_images(seed=1)}
    return {name: write_data(root / name, images) for name, images in variants.items()}


def load_batch(directory, **options):
    dataset = relvqa.VQADataset(directory, **options)
    return Batch.from_data_list([dataset[int(row)] for row in ROWS])


@pytest.fixture(scope="module")
def comparisons(data):
    """For each box control: a dataset, and two batches that differ only in what the control removes."""
    comparisons = {}
    for control, other in (("no-boxes", "shifted"), ("no-relations", "random")):
        dataset = relvqa.VQADataset(data["original"], graph="spatial", control=control, grid=True)
        comparisons[control] = dataset, *(load_batch(data[name], like=dataset) for name in ("original", other))
    return comparisons


@pytest.mark.parametrize("name", [*relvqa.list_models(), "probe.py"])
def test_box_controls_make_every_model_invariant_to_the_boxes(comparisons, name):
    Path("probe.py").write_text(USER_MODEL)
    model = relvqa.create_model(name, dataset=comparisons["no-boxes"][0], size="small").eval()
    for _, batch, moved_batch in comparisons.values():
        with torch.no_grad():
            logits = model(batch).logits
            assert logits.isfinite().all()
            assert logits.equal(model(moved_batch).logits)


def test_a_trained_user_model_sees_geometry_only_without_a_box_control(data):
    Path("probe.py").write_text(USER_MODEL)
    expected_invariances = {
        "no-edges": {"shifted": False, "random": False},
        "no-boxes": {"shifted": True, "random": False},
        "no-relations": {"shifted": True, "random": True},
    }
    for control, expected in expected_invariances.items():
        options = {"model": "probe.py", "graph": "spatial", "control": control, "size": "small", "max_steps": 1}
        run = relvqa.load(relvqa.train(data=data["original"], **options)["run"], trust=True)
        logits = {}
        for name, directory in data.items():
            dataset = run.open_dataset(data=directory)
            logits[name] = run(run.create_loader(dataset, dataset.get_split("val")).load_batch(ROWS)[0]).logits
        assert {name: logits[name].equal(logits["original"]) for name in expected} == expected


@pytest.mark.parametrize("graph", ["spatial", OFFSETS], ids=["spatial", "builder"])
def test_each_control_changes_only_its_part_of_an_item(data, graph):
    original = load_batch(data["original"], graph=graph)
    batches = {
        control: load_batch(data["original"], graph=graph, control=control)
        for control in (*EDGE_CONTROLS, "no-boxes", "no-relations")
    }
    for control, batch in batches.items():
        assert batch.x.equal(original.x)
        for key in ("box", "pos", "image_size"):
            assert batch[key].equal(original[key]) if control in EDGE_CONTROLS else len(batch[key].unique(dim=0)) == 1
    for key in {"edge_type", "edge_attr"}.intersection(original.keys()):
        assert batches["no-boxes"][key].equal(original[key])
        assert batches["reversed-edges"][key].equal(original[key])
    assert batches["no-boxes"].edge_index.equal(original.edge_index)
    assert batches["reversed-edges"].edge_index.equal(original.edge_index.flip(0))
    assert batches["no-relations"].edge_index.tolist() == [list(range(20))] * 2
    assert batches["no-relations"].edge_attr is None or not batches["no-relations"].edge_attr.any()


@pytest.mark.parametrize("graph", ["none", "implicit", OFFSETS, LEARNED], ids=lambda graph: Path(graph).stem)
def test_no_relations_holds_for_every_kind_of_graph(data, graph):
    dataset = relvqa.VQADataset(data["original"], graph=graph, control="no-relations")
    model = relvqa.create_model("regat", dataset=dataset, size="small").eval()
    logits, moved_logits = (model(load_batch(data[name], like=dataset)).logits for name in ("original", "random"))
    assert logits.equal(moved_logits)


@pytest.mark.parametrize("control", ["no-boxes", "no-relations"])
def test_a_learned_builder_and_pictures_get_the_true_boxes(data, control):
    result = relvqa.train(data=data["original"], graph=LEARNED, control=control, **TINY | {"max_steps": 1})
    run = relvqa.load(result["run"], trust=True)
    dataset = run.open_dataset()
    loader = run.create_loader(dataset, dataset.get_split("val"))
    controlled = run.model.apply_graph_builder(loader.load_batch(ROWS)[0])
    uncontrolled = run.model.apply_graph_builder(loader.without_box_control().load_batch(ROWS)[0])
    assert len(controlled.box.unique(dim=0)) == 1
    assert controlled.edge_weight.equal(uncontrolled.edge_weight) == (control == "no-boxes")
    scene = build_panel(run, loader, "is it left of 0", None).scene
    assert np.array_equal(scene.boxes, create_images()[6].boxes)
    assert scene.size == (640, 480)


def test_grid_cells_lose_their_order_under_a_box_control(data):
    original, controlled = (
        relvqa.VQADataset(data["original"], grid=True, control=control)[0].cells for control in ("none", "no-boxes")
    )
    assert not controlled.equal(original)
    assert sorted(controlled.tolist()) == sorted(original.tolist())


def test_geometry_that_a_control_cannot_remove_is_refused(data):
    def append_position(graph):
        graph.x = torch.cat([graph.x, graph.pos], dim=1)
        return graph

    def append_noise(graph):
        graph.x = torch.cat([graph.x, torch.rand(len(graph.x), 1)], dim=1)
        return graph

    assert load_batch(data["original"], graph=append_noise, control="no-boxes").x.shape == (20, 7)
    with pytest.raises(InputError, match="an `x` that depends on the boxes"):
        relvqa.VQADataset(data["original"], graph=append_position, control="no-boxes")
    with pytest.raises(InputError, match="cannot remove the geometry of a grid"):
        relvqa.VQADataset(data["original"], features="grid", control="no-relations")
    pointing = write_data(Path("pointing"), create_images(), ["[0, 0, 9, 9]", "[5, 5, 90, 90]"])
    with pytest.raises(InputError, match="the choices are boxes"):
        relvqa.VQADataset(pointing, task="pointing", control="no-boxes")


def test_mirrored_questions_swap_sides_only_if_the_model_sees_position(data):
    def get_exposure(graph, control):
        dataset = relvqa.VQADataset(data["original"], graph=graph, control=control)
        return dataset.loader.source.graph.exposes_position(model_reads_boxes=True)

    assert get_exposure("implicit", "none")
    assert get_exposure("spatial", "no-boxes")
    assert not get_exposure("implicit", "no-boxes")
    assert not get_exposure("spatial", "no-relations")
