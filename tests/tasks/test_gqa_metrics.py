"""GQA's metrics on invented files. `OFFICIAL_SCORES` are what GQA's eval.py printed for the same files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, dump_json

import relvqa
from relvqa.cli.printing import show_score
from relvqa.data.store import Image, write_store
from relvqa.evaluation.ensemble import Ensemble
from relvqa.tasks.gqa_metrics import compute_grounding
from relvqa.tasks.score import score_results

# id: the true answer, the prediction, the entailed ids, the global group, the detailed type
BALANCED = {
    "01": ("red", "red", ["01", "02", "11", "12"], "color", "directOf"),
    "02": ("red", "blue", ["01", "13"], "color", "directOf"),
    "03": ("blue", "blue", ["01", "02", "02"], "color", "directOf"),
    "04": ("green", "Green", [], "color", "directOf"),
    "05": ("shape", "color", [], None, "twoCommon"),
    "06": ("cat", "cat", ["06"], "animal", "category"),
    "07": ("cat", "cat", ["12"], "animal", "category"),
}
UNBALANCED = {
    "11": ("yes", "no", [], "color", "verify"),
    "12": ("no", "no", ["01"], None, "verify"),
    "13": ("no", "yes", [], None, "verify"),
}
OFFICIAL_SCORES = {
    "accuracy": 57.14,
    "consistency": 55.56,
    "validity": 85.71,
    "plausibility": 42.86,
    "distribution": 0.02,
}
OFFICIAL_GROUNDING = {"objects": 212.5, "grid": 55.0}
OBJECTS = {"a": (0, 0, 100, 50), "b": (50, 0, 100, 50)}


def make_record(question_id, image_id="n1"):
    answer, _, entailed, group, detailed_type = (BALANCED | UNBALANCED)[question_id]
    return {
        "imageId": image_id,
        "question": f"What is {question_id}?",
        "answer": answer,
        "isBalanced": question_id in BALANCED,
        "entailed": entailed,
        "groups": {"global": group},
        "types": {"structural": "query", "semantic": "attr", "detailed": detailed_type},
        "semantic": [{"operation": "select", "argument": "scene"}],
        "annotations": {"question": {"2": "a"}, "fullAnswer": {"1": "a", "3:5": "b"}, "answer": {"0": "b"}},
    }


def make_scene(name):
    objects = {key: dict(zip("xywh", box, strict=True)) | {"name": name + key} for key, box in OBJECTS.items()}
    return {"width": 200, "height": 100, "objects": objects}


def write_predictions(rows):
    return dump_json(Path("results.json"), [{"questionId": key, "prediction": row[1]} for key, row in rows.items()])


def write_gqa(directory):
    dump_json(directory / "train_balanced_questions.json", {f"9{key}": make_record(key, "n2") for key in BALANCED})
    dump_json(directory / "val_balanced_questions.json", {key: make_record(key) for key in BALANCED})
    dump_json(directory / "val_all_questions.json", {key: make_record(key) for key in BALANCED | UNBALANCED})
    choices = {"valid": ["red", "blue", "green", "cat"], "plausible": ["blue"]}
    dump_json(directory / "val_choices.json", dict.fromkeys(BALANCED, choices))
    dump_json(directory / "train_sceneGraphs.json", {"n2": make_scene("cup")})
    dump_json(directory / "val_sceneGraphs.json", {"n1": make_scene("cat")})
    return directory


@pytest.fixture
def data():
    return write_gqa(Path("gqa"))


@pytest.mark.parametrize("name", ["", "val_balanced_questions.json", "val_all_questions.json"])
def test_scores_match_the_official_evaluator(data, name):
    scores = score_results(write_predictions(BALANCED | UNBALANCED), data / name)
    assert {key: scores[key] for key in OFFICIAL_SCORES} == OFFICIAL_SCORES
    assert list(scores["unavailable_metrics"]) == ["grounding"] and "partial_consistency" not in scores
    assert scores["caveats"] == ["1 answers to questions outside the annotations were ignored."]


def test_distribution_grows_with_the_question_count():
    rows = {f"{copy}-{key}": row for copy in range(100) for key, row in BALANCED.items()}
    questions = dump_json(Path("questions.json"), {key: make_record(key[-2:]) for key in rows})
    assert score_results(write_predictions(rows), questions)["distribution"] == 1.67  # from eval.py


def test_incomplete_consistency_has_another_name(data, capsys):
    scores = score_results(write_predictions(BALANCED), data)
    assert "consistency" not in scores and scores["partial_consistency"] == 16.67  # the mean of 0/1 and 1/3
    assert "2 entailed questions have no prediction: 11, 12" in scores["unavailable_metrics"]["consistency"]

    (data / "val_all_questions.json").unlink()
    (data / "val_choices.json").unlink()
    show_score(score_results(write_predictions(BALANCED | UNBALANCED), data))
    output = capsys.readouterr().out
    assert "No consistency: 2 entailed questions are missing; GQA has them in val_all_questions.json" in output
    assert "No validity or plausibility: GQA's val_choices.json was not found.\n" in output
    assert "16.67" in output and "4 of 7" in output


@pytest.mark.parametrize(
    ("name", "content", "metric", "reason"),
    [
        ("choices", {"01": {"valid": [], "plausible": []}}, "validity", "val_choices.json: lacks 6 of 7"),
        ("choices", {"01": {"valid": []}}, "plausibility", "val_choices.json, id 01: "),
        ("all_questions", [], "consistency", "val_all_questions.json: "),
        ("balanced_questions", {"01": make_record("01") | {"groups": None}}, "distribution", "no `groups` field"),
        ("balanced_questions", {"05": make_record("05")}, "distribution", "no question has a global group"),
        ("balanced_questions", {"06": make_record("06")}, "consistency", "no correctly answered question entails"),
    ],
)
def test_unavailable_metric_has_a_reason(data, name, content, metric, reason):
    dump_json(data / f"val_{name}.json", content)
    scores = score_results(write_predictions(BALANCED | UNBALANCED), data, split="val")
    assert metric not in scores and reason in scores["unavailable_metrics"][metric]


def test_generated_answers_to_entailed_questions_are_normalized(data):
    records = [{"question_id": key, "text": f"{row[1].title()}."} for key, row in (BALANCED | UNBALANCED).items()]
    assert score_results(dump_json(Path("answers.json"), records), data)["consistency"] == 55.56


def test_grounding_weights_the_covered_share_of_each_region():
    attention = np.array([[0, 0, 0.5, 0.5, 0.6], [0.5, 0.5, 1, 1, 0.3], [0.2, 0.2, 0.2, 0.4, 0.1]])
    object_boxes = np.array([[0.25, 0, 1, 1], [0, 0, 0.25, 0.25]])
    assert compute_grounding(attention, object_boxes) == pytest.approx(0.6 * (0.5 + 0.25) + 0.3)
    assert compute_grounding(attention, np.zeros((0, 4))) == 0


def train_model(data, **options):
    relvqa.train(data=data, out="run", **TINY | options)
    return relvqa.load("run")


def set_attention(model, weights):
    forward = model.forward

    def forward_with_attention(batch):
        output = forward(batch)
        output.region_attention = weights and torch.tensor(weights).repeat(len(batch.image_size), 1)
        return output

    model.forward = forward_with_attention


def test_evaluate_predicts_entailed_questions_and_scores_attention(data):
    run = train_model(data, model="updown")
    answer = next(iter(run.ask("n1", "What is 11?")))  # the val questions differ only in their number
    overrides = {"question": "What is 11?", "answer": answer}
    records = {key: make_record(key) | overrides for key in BALANCED | UNBALANCED}
    records["11"]["answer"] = "other"
    dump_json(data / "val_all_questions.json", records)
    dump_json(data / "val_balanced_questions.json", {key: records[key] for key in BALANCED})
    set_attention(run.model, [[1.0, 0.0], [1.0, 2.0]])
    scores = relvqa.evaluate(run)
    assert scores["consistency"] == 91.67  # the mean of 2/3, 1, 1 and 1
    assert scores["grounding"] == OFFICIAL_GROUNDING["objects"] and scores["unavailable_metrics"] == {}
    scores = relvqa.evaluate(Ensemble([run, run], [0.5, 0.5]))
    assert scores["consistency"] == 91.67 and "an ensemble" in scores["unavailable_metrics"]["grounding"]

    set_attention(run.model, None)
    assert relvqa.evaluate(run)["unavailable_metrics"] == {"grounding": "the model has no attention over regions"}
    dump_json(data / "val_balanced_questions.json", {"01": records["01"] | {"annotations": {"question": {"0": "c"}}}})
    assert "lacks objects of question 01: c" in relvqa.evaluate(run)["unavailable_metrics"]["grounding"]


def test_grounding_on_a_grid(data):
    features = np.random.default_rng(0).random((2, 4, 6), np.float32)
    write_store(data / "grid.h5", [Image(f"n{index + 1}", features[index]) for index in range(2)], kind="grid")
    run = train_model(data, model="san")
    set_attention(run.model, [[0.1], [0.6], [0.2], [0.1]])
    assert relvqa.evaluate(run)["grounding"] == OFFICIAL_GROUNDING["grid"]
