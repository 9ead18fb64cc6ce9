"""Stores that keep a grid, and mirror images, beside the regions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, dump_json, have_same_weights, random_boxes

import relvqa
from relvqa.config import RelationConfig
from relvqa.data.store import Image, to_mirrored_id, write_store
from relvqa.relations.commands import evaluate_relations, train_relations
from relvqa.training.trainer import Trainer
from relvqa.utils.boxes import average_in_boxes

QUICK = {"size": "small", "epochs": 6, "batch_size": 16, "device": "cpu", "precision": "32"}


@pytest.fixture
def data(tmp_path):
    """Only the grid determines the answer and the relation. Noise makes the grids distinct, so that val is no leak."""
    random = np.random.default_rng(0)
    images, questions, relations = [], [], []
    for image in range(160):
        box, side = random_boxes(2).round().numpy(), ("left", "right")[image % 2]
        for key, kind in ((str(image), image % 2), (to_mirrored_id(str(image)), 1 - image % 2)):
            grid = np.eye(4)[kind] + 0.01 * random.random((2, 2, 4))
            images.append(Image(key, np.ones((2, 3)), box, (640, 480), grid=grid))
        questions.append({"image_id": image, "question": "Which side?", "answer": side})
        a, b = ({"name": "it", "x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1} for x1, y1, x2, y2 in box.tolist())
        relations.append({"image_id": image, "relationships": [{"subject": a, "predicate": side, "object": b}]})
    directory = tmp_path / "data"
    write_store(directory / "regions.h5", images)
    dump_json(directory / "questions.json", questions), dump_json(directory / "relationships.json", relations)
    dump_json(directory / "image_data.json", [{"image_id": n, "width": 640, "height": 480} for n in range(160)])
    (directory / "dataset.yaml").write_text("train: questions.json")
    return directory


@pytest.mark.parametrize(
    ("settings", "nodes", "learns"),
    [
        ({"model": "san"}, "grid", True),
        ({"model": "diff-dcn"}, "grid", True),
        ({"model": "mlan"}, "grid", True),
        ({"model": "san", "features": "regions"}, "regions", False),
        ({"model": "butd", "features": "grid"}, "grid", True),
        ({"model": "dual-mfa"}, "regions", True),
    ],
)
def test_a_model_made_for_grids_uses_the_grid_and_says_so(data, capsys, settings, nodes, learns):
    result = relvqa.train(data=data, **settings, **QUICK)
    assert result["features"] == nodes and f"attends over the {nodes}" in capsys.readouterr().err
    assert (relvqa.evaluate(result["run"])["accuracy"] == 100) == learns


def test_mirroring_takes_the_stored_mirror_images_and_builds_their_graphs(data, monkeypatch):
    loaders = []
    monkeypatch.setattr(
        Trainer, "fit", lambda trainer, fit=Trainer.fit: (loaders.append(trainer.setup.train_loader), fit(trainer))
    )
    relvqa.train(data=data, graph="semantic", mirror=True, **TINY)
    answers = dict(zip(loaders[0].questions.images.to_list(), loaders[0].questions.answers.to_list(), strict=True))
    assert len(answers) == 2 * 144 and all(
        answers[to_mirrored_id(key)] != answers[key] for key in answers if key.isdigit()
    )


def test_the_relation_classifier_reads_union_boxes_from_the_grid(data):
    recalls = []
    for union in (None, False):
        train_relations(data, f"{union}", RelationConfig(union=union, channels=32, epochs=20))
        recalls.append(evaluate_relations(f"{union}", data)["recall"])
    assert recalls[0] == 100 and recalls[1] < 85


def test_a_box_averages_the_pixels_that_it_covers():
    maps, box = torch.randn(2, 4, 4, 3).double(), torch.tensor([[0.1, 0.3, 0.65, 1.0], [0.3, 0.6, 0.3, 0.6]]).double()
    pixels = maps.repeat_interleave(5, 1).repeat_interleave(5, 2)
    expected = torch.stack([pixels[1, 6:, 2:13].mean((0, 1)), maps[0, 2, 1]])
    torch.testing.assert_close(average_in_boxes(maps, torch.tensor([1, 0]), box), expected)


def test_a_run_with_exemplars_resumes_within_an_epoch_to_the_same_weights(demo, monkeypatch):
    settings = {"data": demo, "model": "diff-dcn", **TINY, "options": TINY["options"] | {"bank": 64}}
    relvqa.train(out="uninterrupted", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Trainer,
            "_set_step_seed",
            lambda trainer, seed=Trainer._set_step_seed: (
                seed(trainer),
                trainer.step == 10 and trainer.stop_requests.append(2),
            ),
        )
        relvqa.train(out="interrupted", **settings)
    relvqa.train(out="interrupted", resume=True)
    assert have_same_weights("uninterrupted", "interrupted")
    assert len(set(relvqa.load("uninterrupted").model.bank.images.tolist())) > 30
    assert json.loads(Path("uninterrupted/run.json").read_text())["features"] == "regions"
