"""The leak rule: no command scores a model on its training data, and none refuses a disjoint split."""

import csv
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from random import Random

import numpy as np
import pyarrow
import pytest
import torch
from custom_datasets import make_rows, write_dataset
from pyarrow import parquet
from support import TINY, dump_json, random_images, run_command, vqa_records, write_ban

import relvqa
from relvqa.config import Config, DataConfig
from relvqa.data.check import check_data
from relvqa.data.dataset import open_dataset
from relvqa.data.leakage import hash_strings
from relvqa.data.store import open_store, write_store
from relvqa.experiments.compare.results import get_prior_result
from relvqa.experiments.ensemble import create_ensemble
from relvqa.training.setup.prepare import prepare_training
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.errors import InputError

OPTIONS = TINY | {"epochs": 1}
TRAIN = make_rows(range(30))
VAL = make_rows(range(30, 40))


def make_images_with_copy(reverse):
    images = random_images(40, regions=3, first_id=0)
    order = slice(None, None, -1 if reverse else 1)
    return [*images, images[3]._replace(id=99, features=images[3].features[order], boxes=images[3].boxes[order])]


@pytest.mark.parametrize(
    ("row", "images"),
    [
        ((3, "What colour is it?", "red"), None),
        ((3, "what  COLOUR, is it", "another answer"), None),
        ((99, "What colour is it?", "red"), make_images_with_copy(reverse=False)),
        ((99, "What colour is it?", "red"), make_images_with_copy(reverse=True)),
    ],
    ids=["same", "respelled", "renamed image", "reordered regions"],
)
def test_a_training_question_that_val_holds_is_excluded_by_every_command(row, images):
    data = write_dataset("d", TRAIN, [*VAL, row], images)
    note = "1 training questions were left out, because val or test also holds them."
    result = relvqa.train(data=data, **OPTIONS)
    assert note in result["caveats"]
    assert relvqa.evaluate(result["run"])["questions"] == 11
    assert sorted(int(item.image_id) for item in relvqa.VQADataset(data, "train")) == [0, 1, 2, *range(4, 30)]
    report = check_data(DataConfig(data=data))
    assert (report["own"]["train"]["left_out_as_repeats"], report["problems"]) == (1, [])


def test_a_split_that_training_holds_entirely_is_refused_by_every_command():
    data = write_dataset("d", TRAIN, TRAIN[:5])
    message = "the training questions include all 5 val questions"
    with pytest.raises(InputError, match=message):
        relvqa.train(data=data, **OPTIONS)
    assert message in check_data(DataConfig(data=data))["problems"][0]
    with pytest.raises(InputError, match=message):
        get_prior_result(Config(data=data, model="type-prior"))


def format_question(random, words):
    text = random.choice([" ", "  ", ", "]).join(words) + random.choice(["?", "", " ?", "."])
    return random.choice([str.lower, str.upper, str.capitalize])(text)


def write_rows(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("seed", range(12))
def test_no_injected_duplicate_is_trained_on(seed):
    """Each row has its own image id, and draws its content from a small pool. Its answer identifies the row."""
    random = Random(seed)
    pool = random_images(20, regions=3)
    texts = [["what", "is", "it"], ["who", "is", "there"], ["is", "it", "red"]]
    names = ["train", *random.choice([["val"], ["test"], ["val", "test"]])]
    train_on = random.choice(["train", "train+val"]) if "test" in names else "train"
    contents, images, manifest = {}, [], []
    Path("d").mkdir()
    for name in names:
        rows = []
        for _ in range(60 if name == "train" else 15):
            row_index = len(contents)
            image_index, text_index = contents[f"a{row_index}"] = random.randrange(20), random.randrange(3)
            order = random.sample(range(3), 3)
            image = pool[image_index]
            images.append(image._replace(id=row_index, features=image.features[order], boxes=image.boxes[order]))
            reference = random.choice(["{}", "{:05}.jpg", "COCO_val2014_{:012}.jpg"]).format(row_index)
            question = format_question(random, texts[text_index])
            rows.append({"image": reference, "question": question, "answer": f"a{row_index}"})
        path = Path("d", name + random.choice([".csv", ".json", ".jsonl", ".parquet"]))
        write_rows(path, rows)
        manifest.append(f"{name}: {path.name}")
    Path("d/dataset.yaml").write_text("\n".join(manifest))
    write_store("d/regions.h5", images[::2])
    write_ban(Path("d/more.hdf5"), images[1::2])

    setup = prepare_training(
        resolve_config(Config(data="d", model="butd", train_on=train_on, **OPTIONS)), torch.device("cpu")
    )
    dataset = setup.dataset
    held_out = [dataset.get_split(name) for name in dataset.split_names if name not in train_on.split("+")]
    held_out_answers = {answer for questions in held_out for answer in questions.answers.table}
    held_out_contents = {contents[answer] for answer in held_out_answers}
    expected = {answer for answer, content in contents.items() if content not in held_out_contents}
    assert set(setup.train_loader.questions.answers.table) == expected
    excluded_count = len(contents) - len(held_out_answers) - len(expected)
    assert excluded_count > 0
    assert setup.record.caveats[0].startswith(f"{excluded_count} training questions were left out")


def test_copies_of_an_image_are_held_out_together():
    pool = random_images(20, regions=3)
    rows = [(image, f"What is number {image}?", "red") for image in range(60)]
    data = write_dataset("d", rows, VAL, [pool[image % 20]._replace(id=image) for image in range(60)])
    Path(data, "dataset.yaml").write_text(Path(data, "dataset.yaml").read_text().replace("val:", "#"))
    dataset = open_dataset(DataConfig(data=data))
    train, val = (
        {int(image_id) % 20 for image_id in dataset.get_split(name).images.table} for name in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (18, 2, set())


def test_images_without_regions_are_identified_by_id():
    images = random_images(40, regions=3, first_id=0)
    for index in (3, 35):
        images[index] = images[index]._replace(features=np.zeros((0, 6)), boxes=np.zeros((0, 4)))
    result = relvqa.train(data=write_dataset("d", TRAIN, VAL, images), **OPTIONS)
    assert not any("left out" in caveat for caveat in relvqa.evaluate(result["run"])["caveats"])


def test_another_question_about_a_training_image_is_no_leak():
    data = write_dataset("d", TRAIN, make_rows(range(10), "What colour is the other one?"))
    assert relvqa.evaluate(relvqa.train(data=data, **OPTIONS)["run"], "train")["questions"] == 30


def test_another_dataset_with_the_same_ids_and_words_is_no_leak():
    run = relvqa.train(data=write_dataset("a", TRAIN, VAL), **OPTIONS)["run"]
    other = write_dataset("b", VAL, TRAIN, random_images(40, regions=3, first_id=0, seed=1))
    assert relvqa.evaluate(run, data=other)["questions"] == 30


def write_vqa_with_repeats(directory, repeat_count, id_offset):
    train, val = vqa_records(range(1, 9)), vqa_records(range(9, 13))
    for records, trained in zip(val, train, strict=True):
        records += [record | {"question_id": record["question_id"] + id_offset} for record in trained[:repeat_count]]
    for split, (questions, annotations) in (("train", train), ("val", val)):
        dump_json(directory / f"v2_OpenEnded_mscoco_{split}2014_questions.json", {"questions": questions})
        dump_json(directory / f"v2_mscoco_{split}2014_annotations.json", {"annotations": annotations})
    write_store(directory / "regions.h5", random_images())
    return directory


@pytest.mark.parametrize(
    ("official_train_count", "training_count", "note"),
    [
        (24, 24, "The benchmark's official training split, which is kept whole, repeats 5 val questions."),
        (1000, 19, "5 training questions were left out, because val or test also holds them."),
    ],
    ids=["complete", "subset"],
)
def test_only_a_complete_benchmark_keeps_its_repeats(tmp_path, monkeypatch, official_train_count, training_count, note):
    monkeypatch.setattr("relvqa.data.benchmarks.vqa._V2_COUNTS", {"train": official_train_count, "val": 17})
    data = write_vqa_with_repeats(tmp_path / "d", 5, id_offset=500)
    result = relvqa.train(data=data, **OPTIONS)
    assert note in result["caveats"] and note in relvqa.evaluate(result["run"])["caveats"]
    assert relvqa.evaluate(result["run"], "train")["questions"] == training_count


def test_a_complete_benchmark_is_refused_where_its_own_records_were_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("relvqa.data.benchmarks.vqa._V2_COUNTS", {"train": 24, "val": 13})
    with pytest.raises(InputError, match="was trained on 1 of these 13 val questions"):
        relvqa.train(data=write_vqa_with_repeats(tmp_path / "d", 1, id_offset=0), **OPTIONS)


def test_runs_on_folds_are_not_scored_on_each_others_val():
    write_dataset("fold0", TRAIN, VAL)
    write_dataset("fold1", make_rows(range(10, 40)), make_rows(range(10)))
    runs = [relvqa.train(data=fold, **OPTIONS)["run"] for fold in ("fold0", "fold1")]
    shutil.rmtree("fold1")  # the run stores digests of its training questions
    calls = [lambda: relvqa.evaluate(runs[1], data="fold0", results="r.json")]
    calls += [lambda fit=fit: create_ensemble(runs, "both", fit=fit) for fit in (False, True)]
    for call in calls:
        with pytest.raises(InputError, match=f"{runs[1]} was trained on 10 of these 10 val questions"):
            call()
    assert not Path("both").exists() and not Path("r.json").exists()


def test_the_train_split_is_scored_by_that_name_only():
    run = relvqa.train(data=write_dataset("d", TRAIN, VAL), train_on="train+val", **OPTIONS)["run"]
    collapse_caveat, split_caveat = relvqa.evaluate(run, "train")["caveats"]
    assert "collapsed to a constant" in collapse_caveat  # after one epoch on random answers
    assert split_caveat == "These are the questions that it was trained on."
    with pytest.raises(InputError, match="was trained on 10 of these 10 val questions"):
        relvqa.evaluate(run)


def test_a_classifier_recognizes_its_training_images_in_any_order_and_under_any_id(demo, capsys):
    shutil.copytree(demo, "annotations", ignore=shutil.ignore_patterns("*.yaml"))
    run_command(capsys, "relations", "train", "annotations", "--out", "all", "--epochs", 1, "--channels", 8)
    store = open_store(demo / "regions.h5")
    reordered = [
        image._replace(id=500 + row, features=np.array(image.features[::-1]), boxes=image.boxes[::-1], names=None)
        for row, image in enumerate(store.iterate_images())
    ]
    write_dataset("d", make_rows(range(500, 530)), make_rows(range(530, 540)))
    write_store("d/regions.h5", reordered, store.extractor)
    with pytest.raises(InputError, match="was trained on the annotations of 10 evaluation images"):
        relvqa.train(data="d", graph="semantic", relations="all", **OPTIONS)

    run = relvqa.train(data="d", graph="semantic", relations="all", train_on="train+val", **OPTIONS)["run"]
    write_dataset("later", make_rows(range(500, 530)), make_rows(range(540, 545)))
    shutil.copy("d/regions.h5", "later")
    with pytest.raises(InputError, match="was trained on the annotations of 5 evaluation images"):
        relvqa.evaluate(run, data="later")


def test_a_classifier_is_scored_on_the_images_that_it_has_not_seen(demo, capsys):
    run_command(capsys, "relations", "train", demo, "--out", "c", "--epochs", 1, "--channels", 8)
    assert run_command(capsys, "relations", "evaluate", "c", demo)["caveats"] == [
        "60 images that the classifier was trained on are left out."
    ]


def test_the_default_classifier_excludes_an_annotated_copy_of_a_val_image(demo):
    store = open_store(demo / "regions.h5")
    images = list(store.iterate_images())
    data = write_dataset("d", make_rows(range(10, 40)), make_rows([500]))
    write_store("d/regions.h5", [*images, images[3]._replace(id=500)], store.extractor)
    for name in ("relationships.json", "image_data.json"):
        shutil.copy(demo / name, data)
    assert relvqa.train(data=data, graph="semantic", **OPTIONS)["graph_source"] == "classifier"


def write_choice_dataset(directory, train, val):
    """`train` and `val` are pairs of an image id and its choices, which are None for an open-ended question."""
    write_dataset(directory, [], [])
    for name, pairs in (("train", train), ("val", val)):
        rows = [
            {"image_id": image, "question": "Well, what is it?", "answer": (choices or ["red"])[0]}
            | ({"choices": choices} if choices else {})
            for image, choices in pairs
        ]
        dump_json(Path(directory, f"{name}.json"), rows)
        Path(directory, f"{name}.csv").unlink()
    Path(directory, "dataset.yaml").write_text("train: train.json\nval: val.json\n")
    return directory


CHOICES = ["red", "dark blue"]


@pytest.mark.parametrize(
    ("training_choices", "val_choices", "is_repeat"),
    [
        (CHOICES, ["Dark  blue.", "Red"], True),
        (CHOICES, ["red", "green"], False),
        (None, CHOICES, True),
        (CHOICES, None, True),
    ],
    ids=["respelled", "other choices", "only val has choices", "only train has choices"],
)
def test_choices_are_compared_if_both_questions_have_them(training_choices, val_choices, is_repeat):
    train = [(image, training_choices) for image in range(30)]
    data = write_choice_dataset("d", train, [(3, val_choices), (35, val_choices)])
    assert open_dataset(DataConfig(data=data)).select_training().excluded_count == is_repeat
    run = relvqa.train(data=write_choice_dataset("disjoint", train, [(35, val_choices)]), **OPTIONS)["run"]
    with pytest.raises(InputError, match="was trained on 1 of these 2") if is_repeat else nullcontext():
        relvqa.evaluate(run, data=data)


def test_a_matching_model_ignores_the_choices():
    data = write_choice_dataset("d", [(image, CHOICES) for image in range(30)], [(3, ["a", "b"]), (35, CHOICES)])
    result = relvqa.train(data=data, model="mdan", size="small", epochs=1)
    assert result["caveats"][0].startswith("1 training questions were left out")


def test_the_captions_of_a_copy_of_a_val_image_are_excluded():
    Path("d").mkdir()
    write_store("d/regions.h5", make_images_with_copy(reverse=True))
    splits = dict.fromkeys(range(30), "train") | dict.fromkeys([30, 99], "val")
    write_rows(Path("d/captions.csv"), [{"image": i, "caption": f"photo {i}", "split": splits[i]} for i in splits])
    assert "3" not in open_dataset(DataConfig(data="d"), matching=True).get_split("train").images.table


@pytest.mark.parametrize("choices", [None, ["red", "blue, dark"]])
def test_the_keys_of_format_2_still_match(monkeypatch, choices):
    def hash_format_2_text(questions):
        choice_hash = hash_strings(choices or []).sum()
        return hash_strings(["well,whatisit"] * len(questions)) + choice_hash

    train = [(image, choices) for image in range(30)]
    with monkeypatch.context() as patch:
        patch.setattr("relvqa.runs.training_digests.hash_text", hash_format_2_text)
        run = relvqa.train(data=write_choice_dataset("d", train, [(35, choices)]), **OPTIONS)["run"]
    fold = write_choice_dataset("fold", train[10:], [(3, choices), (35, choices)])
    with pytest.raises(InputError, match="was trained on 1 of these 2"):
        relvqa.evaluate(run, data=fold)
    with pytest.raises(InputError, match="--init was trained on 1 of these 2"):
        relvqa.train(data=fold, init=run, **OPTIONS)
