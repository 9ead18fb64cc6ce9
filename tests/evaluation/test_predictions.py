"""`evaluate --predictions` and `relvqa.predict`."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_datasets import make_rows, write_dataset
from support import TINY, dump_json, random_images, run_command, vqa_records, write_vqa
from torch_geometric.loader import DataLoader

import relvqa
from relvqa import InputError
from relvqa.data.store import write_store
from relvqa.experiments.ensemble import create_ensemble
from relvqa.utils.spreadsheet import format_csv_rows

SHORT_RUN = {"size": "small", "max_steps": 2, "batch_size": 8, "device": "cpu", "precision": "32"}


def read_csv(path="out.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_agrees_with_the_annotations_the_results_and_the_score(capsys):
    write_vqa(Path("vqa"))
    write_store("vqa/regions.h5", random_images())
    relvqa.train(data="vqa", out="run", min_answer_count=1, **TINY)
    result = run_command(capsys, "evaluate", "run", "--predictions", "out.csv", "--results", "out.json")
    rows = read_csv()
    assert list(rows[0]) == [
        *("question_id", "image_id", "question", "answer", "confidence", "truth", "score"),
        *("answer_type", "question_type"),
    ]
    model = relvqa.load("run")
    results = json.loads(Path("out.json").read_text())
    for row, question, truth, entry in zip(rows, *vqa_records(range(9, 13)), results, strict=True):
        votes = Counter(annotation["answer"] for annotation in truth["answers"])
        assert (int(row["question_id"]), row["answer"]) == (entry["question_id"], entry["answer"])
        assert (int(row["image_id"]), row["question"]) == (question["image_id"], question["question"])
        assert (row["truth"], row["answer_type"]) == (votes.most_common(1)[0][0], truth["answer_type"])
        assert float(row["score"]) == pytest.approx(min(1, 0.3 * votes[row["answer"]]))
        scores = model.ask(question["image_id"], question["question"], top=1)
        assert scores == pytest.approx({row["answer"]: float(row["confidence"])}, abs=1e-5)
    assert 100 * np.mean([float(row["score"]) for row in rows]) == pytest.approx(result["accuracy"], abs=0.01)

    dump_json(
        Path("vqa/Questions/v2_OpenEnded_mscoco_test2015_questions.json"),
        {"questions": [{"question_id": 1, "image_id": 12, "question": "What color is the sky?"}]},
    )
    relvqa.evaluate("run", "test", predictions="out.csv")
    (row,) = read_csv()
    assert row["answer"] and (row["truth"], row["score"], row["question_type"]) == ("", "", "what color")


def test_unscored_questions_have_no_score():
    def format_lines(images):
        return "".join(f"what is in the image{image} ?\n{'lamp' if image % 4 else 'lamp, bed'}\n" for image in images)

    Path("qa.894.raw.train.txt").write_text(format_lines(range(1, 21)))
    Path("qa.894.raw.test.txt").write_text(format_lines(range(21, 25)))
    write_store("regions.h5", [image._replace(id=f"image{image.id}") for image in random_images(24)])
    relvqa.train(data=".", out="run", **SHORT_RUN)
    relvqa.evaluate("run", "test", predictions="out.csv")
    assert [(row["truth"], bool(row["score"])) for row in read_csv()] == [("lamp", True)] * 3 + [("lamp|bed", False)]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1", "-5 km", "\uff1d1", "'=1"])
def test_a_formula_is_escaped(text):
    assert next(csv.reader([format_csv_rows([[text]])])) == [f"'{text}"]


@pytest.mark.parametrize("text", ["-5", "+3", "-0.5", "-.5", "-1e-05", "-5%", "-", "a=b", "'tis", 'a,"b"\nc', "猫"])
def test_numbers_and_plain_text_are_not_escaped(text):
    assert next(csv.reader([format_csv_rows([[text]])])) == [text]


def test_user_text_is_escaped_in_the_csv():
    question = '=HYPERLINK("x", "why")'
    write_dataset(
        "custom", [(image, "How far?", "-5") for image in range(30)], [(31, question, "=2+2"), (32, "Far?", "-5")]
    )
    relvqa.train(data="custom", out="run", **SHORT_RUN)
    relvqa.evaluate("run", predictions="out.csv")
    assert [(row["question"], row["answer"], row["truth"], row["score"]) for row in read_csv()] == [
        (f"'{question}", "-5", "'=2+2", "0"),
        ("Far?", "-5", "-5", "1"),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"predictions": "custom/val.csv"}, "would be overwritten"),
        ({"predictions": "out.json"}, r"must end in \.csv"),
        ({"predictions": "out.csv", "results": "./out.csv"}, "its own file"),
    ],
)
def test_an_invalid_path_for_the_csv_is_refused(files, message):
    write_dataset("custom", make_rows(range(30)), make_rows(range(30, 40)))
    relvqa.train(data="custom", out="run", **SHORT_RUN)
    before = Path("custom/val.csv").read_bytes()
    with pytest.raises(InputError, match=message):
        relvqa.evaluate("run", **files)
    assert Path("custom/val.csv").read_bytes() == before and not list(Path().glob("out.*"))


def test_a_matching_run_has_no_predictions(demo):
    relvqa.train(data=demo, model="mdan", out="run", **SHORT_RUN)
    with pytest.raises(InputError, match="no answers to write with --predictions"):
        relvqa.evaluate("run", predictions="out.csv")
    with pytest.raises(InputError, match="embed_images"):
        relvqa.predict("run")


def test_predicting_a_split_equals_a_loop_over_the_dataset(graph_runs, demo, monkeypatch):
    monkeypatch.setattr("relvqa.evaluation.inference._MAX_BATCH_SIZE", 16)
    model = relvqa.load(graph_runs["spatial"], "cpu")
    predictions = relvqa.predict(model)
    val = relvqa.VQADataset(demo, "val", like=model)
    with torch.no_grad():
        output = model(next(iter(DataLoader(val, len(val)))))
    torch.testing.assert_close(predictions.logits, output.logits)
    torch.testing.assert_close(predictions.joint, output.joint)
    assert predictions.questions == [item.text for item in val] and len(predictions) > 16
    assert predictions.answers == [predictions.columns[column] for column in output.logits.argmax(1)]
    assert relvqa.predict(model, logits=False).logits is None
    assert relvqa.predict(model, "train").caveats == [*model.caveats, "These are the questions that it was trained on."]


@pytest.mark.parametrize("is_ensemble", [False, True])
@pytest.mark.parametrize("choices", [None, [["red", "blue", "no such answer"], ["horse", "red"], ["blue", "red"]]])
def test_predicting_a_list_equals_asking_each_question(graph_runs, is_ensemble, choices):
    run = create_ensemble(list(graph_runs.values())[:2], "both")["run"] if is_ensemble else graph_runs["semantic"]
    model = relvqa.load(run, "cpu")
    entries = [(7, "What is the man riding?"), ("3", "What colour is the horse?"), (7, "What is the man riding?")]
    if choices:
        entries = [(*entry, row_choices) for entry, row_choices in zip(entries, choices, strict=True)]
    predictions = relvqa.predict(model, entries)
    assert (predictions.question_ids, predictions.image_ids) == ([0, 1, 2], ["7", "3", "7"])
    for row, (image, text, *choice_arguments) in enumerate(entries):
        scores = model.ask(image, text, 1000, *choice_arguments)
        columns = predictions.choices[row] if choices else predictions.columns
        ranked = [columns[column] for column in predictions.logits[row, : len(columns)].argsort(descending=True)]
        assert ranked[:2] == list(scores)[:2] and predictions.answers[row] == ranked[0]
        assert predictions.confidence[row].item() == pytest.approx(scores[ranked[0]], abs=1e-5)
        assert (predictions.logits[row, len(columns) :] == -torch.inf).all()


@pytest.mark.parametrize(
    ("model", "choices"),
    [
        ("where-to-look", ["a cat", "a dog", "an owl"]),
        ("visual7w", ["a cat", "a dog", "an owl"]),
        ("visual7w", ["[0, 0, 90, 90]", "[100, 100, 400, 400]", "[0, 200, 300, 300]"]),
    ],
)
def test_models_that_score_choices_have_predictions(model, choices):
    for split, images in (("train", range(30)), ("val", range(30, 40))):
        rows = [
            {"image_id": n, "question": "Which?", "choices": choices[: 2 + n % 2], "answer": choices[n % 2]}
            for n in images
        ]
        dump_json(Path(f"{split}.json"), rows)
    Path("dataset.yaml").write_text("train: train.json\nval: val.json\n")
    write_store("regions.h5", random_images(40, first_id=0))
    relvqa.train(data=".", model=model, out="run", **SHORT_RUN)
    relvqa.evaluate("run", predictions="out.csv")
    predictions = relvqa.predict("run")
    assert predictions.logits.isfinite().sum(1).tolist() == [2, 3] * 5 and len(predictions.joint) == 10
    best = [
        row_choices[column]
        for row_choices, column in zip(predictions.choices, predictions.logits.argmax(1), strict=True)
    ]
    assert predictions.answers == best == [row["answer"] for row in read_csv()]
    assert [row["score"] == "1" for row in read_csv()] == [answer == choices[n % 2] for n, answer in enumerate(best)]
    assert relvqa.report("run", "report.html", pictures=1)["caveats"] == relvqa.load("run").caveats


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "holds no questions"),
        (["What is it?"], "entry 0: expected"),
        ([(3, "What?"), (3, "What?", "red")], "entry 1: expected"),
        ([(3, "What?"), (3, " ")], "entry 1: its question has no words"),
        ([(99999, "What?")], "no regions.*99999"),
    ],
)
def test_an_invalid_list_is_refused(graph_runs, entries, message):
    with pytest.raises(InputError, match=message):
        relvqa.predict(graph_runs["implicit"], entries)
