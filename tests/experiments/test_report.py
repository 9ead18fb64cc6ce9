"""`relvqa report`: its scores and errors. `test_report_page.py` tests the page in a browser."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from custom_datasets import make_rows, write_dataset
from PIL import Image
from scipy import stats
from support import dump_json, random_images, read_report_content, run_command

import relvqa
from relvqa import InputError
from relvqa.cli.main import run
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.store import write_store
from relvqa.experiments.ensemble import create_ensemble
from relvqa.experiments.paired import QuestionGroups
from relvqa.experiments.report.content import RunAnswers, build_page_content
from relvqa.experiments.report.pictures import sample_rows

QUICK = {"size": "small", "batch_size": 16, "device": "cpu", "precision": "32"}
MARKUP = "</script><img src=x onerror=\"document.title='run'\"> $x$ &amp;"
ANIMALS = ["cat", "dog", "<b>owl</b>"]
LONG_ID = 2**60 + 1


def build_questions(images):
    """Only the image tells the animal, and only the question tells the weather, but for every fifth image."""
    rows = []
    for image in images:
        animal = {"question": "Which animal is it?", "answer": ANIMALS[image % 3], "question_type": "animal"}
        weather = {"question": f"Is it warm? {MARKUP}", "answer": "yes" if image % 5 else "no", "question_type": MARKUP}
        rows += [
            row | {"image_id": image, "question_id": LONG_ID + 2 * image + n} for n, row in enumerate([animal, weather])
        ]
    return rows


VAL = build_questions(range(90, 120))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, _isolate_cache_and_threads):
    """A question-only run, and one that reads the image."""
    root = tmp_path_factory.mktemp("report")
    dump_json(root / "data/train.json", build_questions(range(90)))
    dump_json(root / "data/val.json", VAL)
    (root / "data/dataset.yaml").write_text("train: train.json\nval: val.json\n")
    images = random_images(120, regions=2, first_id=0)
    write_store(root / "data/regions.h5", [i._replace(features=i.features + 5 * np.eye(6)[i.id % 3]) for i in images])
    relvqa.train(data=root / "data", model="question-only", epochs=4, out=str(root / "blind"), **QUICK)
    relvqa.train(data=root / "data", model="butd", epochs=8, out=str(root / "<i>sees"), **QUICK)
    return [root / "blind", root / "<i>sees"]


@pytest.fixture(scope="module")
def answers(runs):
    return [relvqa.predict(path).answers for path in runs]


@pytest.fixture(scope="module")
def is_correct(answers):
    return np.array(
        [[answer == row["answer"] for answer, row in zip(run_answers, VAL, strict=True)] for run_answers in answers]
    )


def test_clustered_test_equals_the_paired_t_test_with_one_question_per_image():
    a, b = np.random.default_rng(0).random((2, 40))
    result = QuestionGroups(np.zeros(40, int), np.arange(40)).run_t_test(a - b)
    expected = stats.ttest_rel(a, b)
    assert result.p[0] == pytest.approx(expected.pvalue)
    assert result.mean[0] + result.ci95[0] == pytest.approx(expected.confidence_interval().high)


def test_duplicate_questions_do_not_change_p_and_groups_are_tested_separately():
    first, second, few = np.split(np.random.default_rng(0).random(41) - 0.4, [20, 32])
    differences = np.concatenate([np.tile(first, 5), second, few, np.ones(15)])
    images = np.concatenate([np.tile(np.arange(20), 5), np.arange(12), np.arange(9), np.arange(15)])
    result = QuestionGroups(np.repeat([0, 1, 2, 3], [100, 12, 9, 15]), images).run_t_test(differences)
    expected = [stats.ttest_1samp(first, 0).pvalue, stats.ttest_1samp(second, 0).pvalue, np.nan, np.nan]
    np.testing.assert_allclose(result.p, expected)


def test_half_of_the_sample_is_where_the_runs_differ():
    scores = np.repeat([[1, 0, 1], [0, 0, 1]], [10, 100, 100], axis=1)
    assert np.histogram(sample_rows(scores, 8), [0, 10, 110, 210])[0].tolist() == [4, 2, 2]
    assert sorted(sample_rows(scores, 1000)) == list(range(210))


def test_report_scores_match_evaluate(runs, is_correct, capsys):
    result = run_command(capsys, "report", *runs, "--out", "report.html", "--pictures", 1, "--draw", LONG_ID + 180)
    scores = [relvqa.evaluate(path) for path in runs]
    assert result["accuracy"] == {"blind": scores[0]["accuracy"], "<i>sees": scores[1]["accuracy"]}
    (pair,) = result["differences"]
    assert (pair["better"], pair["worse"]) == (
        (is_correct[1] > is_correct[0]).sum(),
        (is_correct[1] < is_correct[0]).sum(),
    )
    by_image = is_correct.reshape(2, 30, 2).mean(2)
    assert pair["difference"] > 20 and pair["p"] == pytest.approx(stats.ttest_rel(*by_image).pvalue)

    page = read_report_content()
    (types,) = page["types"]
    assert types["counts"] == [30, 30]
    for score, accuracies, displayed in zip(scores, types["accuracies"], page["runs"], strict=True):
        assert dict(zip(types["table"], accuracies, strict=True)) == pytest.approx(score["by_question_type"], abs=0.006)
        assert len(displayed["pictures"]) == 2
        assert Image.open(io.BytesIO(base64.b64decode(displayed["pictures"]["0"].partition(",")[2]))).width > 500
    source = Path("report.html").read_text(encoding="utf-8")
    assert not any(text in source for text in ("onerror", "<i>", "<b>owl", "http:", "https:"))


def test_caveats_are_shown_with_the_runs_that_they_are_about(runs, capsys):
    create_ensemble(runs, "both", fit=True)
    run(["report", str(runs[0]), "both", "--out", "report.html", "--pictures", "0"])
    caveat, omission = read_report_content()["caveats"]
    assert re.fullmatch(r"No difference or p is given for \S*both, because val chose.*", omission)
    assert re.fullmatch(r"\S*both: The ensemble's weights were fitted on val.*", caveat)
    assert caveat in capsys.readouterr().out
    result = relvqa.report(runs, "report.html", split="train", pictures=0)
    assert result["caveats"] == ["These are the questions that it was trained on."]


@pytest.mark.parametrize(
    ("val", "difference"),
    [
        (make_rows(range(30, 39)), "questions"),
        (make_rows(range(30, 40), "What shade is it?"), "questions"),
        ([(image, text, "red") for image, text, _ in make_rows(range(30, 40))], "answers"),
    ],
)
def test_runs_with_different_questions_need_an_explicit_dataset(val, difference):
    for name, rows in (("a", make_rows(range(30, 40))), ("b", val)):
        relvqa.train(data=write_dataset(f"{name}-data", make_rows(range(30)), rows), out=name, max_steps=1, **QUICK)
    with pytest.raises(InputError, match=f"a and b cannot be compared.* different {difference}.*a-data.*b-data"):
        relvqa.report(["a", "b"], "report.html")
    assert not Path("report.html").exists()
    assert relvqa.report(["a", "b"], "report.html", pictures=0, data="a-data")["questions"] == 10


def test_run_trained_on_the_split_is_rejected():
    for name, train, val in (("a", range(30), range(30, 40)), ("b", range(10, 40), range(10))):
        data = write_dataset(f"{name}-data", make_rows(train), make_rows(val))
        relvqa.train(data=data, out=name, max_steps=1, **QUICK)
    with pytest.raises(InputError, match="the run b was trained on"):
        relvqa.report(["a", "b"], "report.html", data="a-data")


def test_different_features_and_missing_pictures_add_caveats():
    boxless = [image._replace(boxes=None) for image in random_images(40, first_id=0, seed=1)]
    for name, images in (("a", None), ("b", boxless)):
        data = write_dataset(f"{name}-data", make_rows(range(30)), make_rows(range(30, 40)), images)
        relvqa.train(data=data, model="question-only", out=name, max_steps=1, **QUICK)
    caveats = relvqa.report(["a", "b"], "report.html", pictures=1)["caveats"]
    assert any(caveat.startswith("b: Pictures are missing") and "boxes" in caveat for caveat in caveats)
    assert "The image features of b are not those that a reads." in caveats
    assert [len(displayed["pictures"]) for displayed in read_report_content()["runs"]] == [1, 0]


def test_bad_arguments_are_refused_and_nothing_is_overwritten(runs, demo):
    data = shutil.copytree(runs[0].parent / "data", "data")
    Path("data/index.html").write_text("mine")
    dump_json(Path("data/test.json"), [{"image_id": 1, "question": "Which?"}])
    Path("data/dataset.yaml").write_text("train: train.json\nval: val.json\ntest: test.json\n")
    relvqa.train(data=demo, model="mdan", out="matching", max_steps=1, **QUICK)
    for changes, message in [
        ({"runs": []}, "at least one run"),
        ({"runs": [runs[0], runs[0]]}, "named twice"),
        ({"runs": "matching"}, "matches images with sentences"),
        ({"out": "report.pdf"}, r"must end in \.html"),
        ({"out": "data/index.html", "data": data}, "would be overwritten"),
        ({"split": "test", "data": data}, "no answers to score against"),
        ({"pictures": -1}, "0 or more"),
        ({"draw": ["nowhere"]}, "has the id nowhere"),
    ]:
        with pytest.raises(InputError, match=message):
            relvqa.report(**{"runs": runs, "out": "report.html"} | changes)
    assert Path("data/index.html").read_text() == "mine" and not list(Path().glob("report.*"))


@pytest.mark.parametrize(
    ("vocabulary", "choices", "expected"),
    [("10", (), ["true", "false"]), ("102", (), ["1", "0"]), ("10", ("0", "1"), ["1", "0"])],
)
def test_one_and_zero_are_true_and_false_unless_they_are_counts_or_choices(vocabulary, choices, expected):
    questions = Questions.from_records(
        Question(row, row, "Is it?", [truth], {}, choices) for row, truth in enumerate("10")
    )
    run = RunAnswers("run", "", ["0", "0"], np.ones(2), np.array([0, 1]))
    content = build_page_content(questions, "exact", [run], list(vocabulary))
    assert (content["answers"], content["truth"], content["runs"][0]["answer"]) == (expected, [0, 1], [1, 1])
