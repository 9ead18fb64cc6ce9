import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import TINY, dump_json, have_same_weights, random_images, run_command, write_vqa, write_vqacp

import relvqa
from relvqa.config import Config
from relvqa.data.store import Image, write_store
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.errors import InputError


def prepare_setup(data, **settings):
    return prepare_training(resolve_config(Config(data=data, **TINY | settings)), torch.device("cpu"))


@pytest.fixture
def vqa(tmp_path):
    write_store(write_vqa(tmp_path / "vqa", test=[13]) / "regions.h5", random_images(13))
    return tmp_path / "vqa"


def test_the_run_directory_is_complete(graph_runs):
    run = graph_runs["semantic"]
    files = {str(path.relative_to(run)) for path in run.rglob("[!.]*") if path.is_file()}
    classifier = {"relations/classifier.json", "relations/weights.safetensors"}
    assert (
        files
        == {"run.json", "vocabulary.json", "weights.safetensors", "metrics.jsonl", "curves.png", "result.json"}
        | {"seen.npz"}
        | classifier
    )
    record = json.loads((run / "run.json").read_text())
    assert record["labels"][0] == "identical" and record["config"]["options"]["heads"] == 4
    assert (
        relvqa.evaluate(relvqa.load(run, "cpu", "32"))["accuracy"]
        == json.loads((run / "result.json").read_text())["scores"]["val"]["accuracy"]
    )


@pytest.mark.parametrize("debias", ["lmh", "rmlvqa"])
def test_test_answers_change_no_weight_and_no_prediction(tmp_path, debias):
    scores = []
    for name, seed in (("a", 0), ("b", 1)):
        write_store(write_vqacp(tmp_path / f"data-{name}", range(1, 61), seed) / "regions.h5", random_images(60))
        relvqa.train(data=f"data-{name}", debias=debias, out=name, **TINY)
        scores.append(relvqa.evaluate(name, "test", results=f"{name}.json")["accuracy"])
    assert scores[0] != scores[1]
    assert have_same_weights("a", "b") and Path("a.json").read_text() == Path("b.json").read_text()
    assert Path("a/vocabulary.json").read_text() == Path("b/vocabulary.json").read_text()


def test_a_run_is_not_scored_on_a_sibling_benchmark_that_holds_its_training_questions(vqa):
    run = relvqa.train(data=write_vqacp(vqa, range(1, 13)), dataset="vqa2", **TINY)["run"]
    with pytest.raises(InputError, match="was trained on 8 of these 12 test questions"):
        relvqa.evaluate(run, "test", dataset="vqacp2")


def test_train_plus_val_and_a_file_for_the_server(vqa, capsys):
    result = relvqa.train(data=vqa, train_on="train+val", **TINY)
    assert result["scores"] == {} and len(prepare_setup(vqa, train_on="train+val").train_loader) == 36
    with pytest.raises(InputError, match="no answers to score against"):
        relvqa.evaluate(result["run"], "test")
    assert run_command(capsys, "evaluate", result["run"], "--split", "test", "--results", "r.json")["complete"] is False
    assert [record["question_id"] for record in json.loads(Path("r.json").read_text())] == [13000, 13001, 13002]


@pytest.mark.parametrize(
    "settings",
    [{"graph": "implicit"}, {"graph": "spatial", "fusion": "ban"}, {"model": "multigraph"}, {"model": "mcan"}],
)
def test_degenerate_images_and_questions_stay_finite(tmp_path, settings):
    boxes = [np.zeros((0, 4)), np.array([[5.0, 5, 5, 5]]), np.zeros((3, 4))]
    boxes.append(np.tile([1.0, 1, 8, 8], (20, 1)))  # a set of nothing but empty boxes would be refused
    write_store(tmp_path / "d/regions.h5", [Image(i, np.ones((len(b), 4)) * i, b, (9, 9)) for i, b in enumerate(boxes)])
    records = [{"image_id": i, "question": text, "answer": i} for i in range(3) for text in ("", "?", "why " * 999)]
    dump_json(tmp_path / "d/q.json", records)
    dump_json(tmp_path / "d/v.json", [{"image_id": i, "question": "how", "answer": i} for i in range(3)])
    (tmp_path / "d/dataset.yaml").write_text("train: q.json\nval: v.json")
    model = relvqa.load(relvqa.train(data="d", **TINY, **settings)["run"])
    assert all(sum(model.ask(image, "why").values()) == pytest.approx(1) for image in range(3))


def test_features_without_boxes_serve_the_models_that_need_none(tmp_path):
    for image in random_images():
        np.save(write_vqa(tmp_path / "d") / f"{image.id}.npy", image.features)
    for settings in ({"model": "butd"}, {"model": "mcan"}, {"graph": "none"}):
        assert relvqa.train(data="d", **TINY, **settings)["scores"]["val"]["questions"] == 12
    for settings in ({"graph": "implicit"}, {"graph": "spatial"}, {"model": "ban"}):
        with pytest.raises(InputError, match=r"needs boxes, and the features in .*d come without"):
            relvqa.train(data="d", **TINY, **settings)


def test_mirrored_questions_see_mirrored_boxes(vqa):
    loader = prepare_setup(vqa, mirror=True, graph="spatial").train_loader
    plain, mirrored = (loader.load_batch(np.array([row]))[0] for row in (0, 24))
    x1, y1, x2, y2 = plain.box.unbind(1)
    assert len(loader) == 48 and mirrored.box.equal(torch.stack([640 - x2, y1, 640 - x1, y2], 1))
    assert (plain.tokens != mirrored.tokens).tolist() == [False] * 4 + [True] and mirrored.tokens.all()


def test_pretrained_starts(vqa):
    Path("glove.txt").write_text("red 3 4 0\nblue 0 0 2\nhow 1 0 0\nmany 0 1 0\ndogs 0 0 1\n")
    updown = prepare_setup(vqa, model="updown", glove="glove.txt")
    model, answers, words = updown.network.model, updown.vocabulary.answers, updown.vocabulary.words
    assert model.outputs[0].weight[answers.index("red")].tolist() == pytest.approx([0.6, 0.8, 0])
    assert model.encoder.embedding.tables[0].weight[words.index("dogs")].tolist() == [0, 0, 1]

    np.save("images.npy", vectors := np.random.default_rng(0).random((len(answers), 6), "f4"))
    rows = prepare_setup(vqa, model="updown", answer_images="images.npy").network.model.outputs[1].weight
    torch.testing.assert_close(torch.cosine_similarity(rows, torch.from_numpy(vectors)), torch.ones(len(answers)))

    regat = prepare_setup(vqa, glove="glove.txt", options={"channels": 16, "second_embedding": "tfidf"}).network.model
    assert regat.encoder.embedding.tables[1].weight[words.index("dogs")].tolist() == [0.5, 0.5, 0]

    safetensors.torch.save_file({"weight": torch.full((6, 6), 2.0), "bias": torch.ones(6)}, "fc7.safetensors")
    assert (
        prepare_setup(vqa, model="pythia", detector_layer="fc7.safetensors").network.model.detector.weight == 2
    ).all()


def test_pythia_trains_on_regions_and_a_grid(vqa):
    (vqa / "grid").mkdir()
    for image in range(1, 13):
        np.savez(vqa / f"grid/{image}.npz", x=np.full((49, 3), image, "f4"))
    batch = prepare_setup(vqa, model="pythia").train_loader.load_batch(np.array([23, 0]))[0]
    assert batch.cells.mean(batch.grid)[:, 0].tolist() == [8, 1]
    result = relvqa.train(data=vqa, model="pythia", **TINY)
    assert relvqa.evaluate(result["run"])["accuracy"] == result["scores"]["val"]["accuracy"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "nowhere"}, "nowhere: no such file"),
        ({"graph": "semantc"}, "unknown graph 'semantc'"),
        ({"graph": "semantic"}, "relvqa relations train"),
        ({"graph": "semantic", "relations": "gone"}, "gone: holds no relation classifier"),
        ({"dataset": "vqa3"}, "unknown --dataset 'vqa3'"),
        ({"batch_size": 0}, "--batch-size must be above 0"),
        ({"debias": "lhm"}, "unknown --debias 'lhm'"),
        ({"recipe": {"los": "ce"}}, "no option 'los'"),
        ({"control": "no-edges"}, "needs labeled edges"),
        ({"glove": "gone.txt"}, "gone.txt: cannot be read"),
        ({"answers": "cats.txt"}, "could score at most 0%"),
        ({"regions": "few.h5"}, r"val2014_questions.json: 6 of 12 questions .* no regions .* Images: 11, 12"),
    ],
)
def test_bad_input_stops_before_anything_is_written(vqa, settings, message):
    write_store("few.h5", random_images(10))
    Path("cats.txt").write_text("cat")
    with pytest.raises(InputError, match=message):
        relvqa.train(**TINY | {"data": vqa} | settings)
    assert not Path("runs").exists()
