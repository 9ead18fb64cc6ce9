import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import dump_json, run_command, vqa_records

from relvqa.data.questions.answers import normalize_vqa_answer
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.tasks.metrics import score_questions, summarize_scores
from relvqa.utils.errors import InputError


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("t-shirt", "t shirt"),
        ("1,000", "1000"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("red, white-blue", "red white blue"),
        ("a.m.", "am"),
        ("1.", "1"),
        ("1.5", "1.5"),
        ("The Two\tdogs", "2 dogs"),
        ("none", "0"),
        ("a", ""),
        ("dont", "don't"),
        ("couldnt've", "couldn't've"),
        ("Im", "im"),
        ("somebody'd", "somebodyd"),
        ("10:30", "10:30"),
        ("." * 33, "."),
    ],
)
def test_official_answer_normalization(raw, expected):
    assert normalize_vqa_answer(raw) == expected


def score_answer(prediction, answers, metric="vqa"):
    return score_questions([prediction], TextColumn.from_rows([answers]), metric)[0]


def test_official_soft_accuracy():
    assert [score_answer("x", ["x"] * n + ["y"] * (10 - n)) for n in range(6)] == pytest.approx(
        [0, 0.3, 0.6, 0.9, 1, 1]
    )


def test_unanimous_questions_are_not_normalized():
    assert (
        score_answer("Yes", ["yes"] * 10),
        score_answer(" yes\n", ["yes"] * 10),
        score_answer("Yes", ["yes"] * 9 + ["no"]),
    ) == (0, 1, 1)


spellings = st.sampled_from(["2", "two", "Two.", " 2", "a dog", "dog", ""])


@given(st.lists(st.tuples(spellings, st.lists(spellings, min_size=4, max_size=12)), min_size=1, max_size=6))
def test_soft_accuracy_equals_the_leave_one_out_mean(cases):
    expected = []
    for prediction, answers in cases:
        normalize = normalize_vqa_answer if len({answer.strip() for answer in answers}) > 1 else str.strip
        hits = [normalize(answer) == normalize(prediction) for answer in answers]
        expected.append(np.mean([min(1, (sum(hits) - hit) / 3) for hit in hits]))
    predictions, answers = zip(*cases, strict=True)
    assert score_questions(predictions, TextColumn.from_rows(answers), "vqa") == pytest.approx(expected)


def test_a_pair_counts_when_both_answers_are_fully_right():
    questions = Questions.from_records(
        Question(i, i, "", ["x"] * n + ["y"] * (10 - n)) for i, n in enumerate([9, 4, 9, 3])
    )
    assert summarize_scores(["x"] * 4, questions, "vqa", np.array([[0, 1], [2, 3]]))["pair_accuracy"] == 50


def test_score_reports_accuracy_by_type_and_requires_every_question(tmp_path, capsys):
    _, annotations = vqa_records([1, 2])
    annotation_file = dump_json(tmp_path / "annotations.json", {"annotations": annotations})
    results = [
        {
            "question_id": annotation["question_id"],
            "answer": "?" if annotation["answer_type"] == "other" else annotation["answers"][0]["answer"],
        }
        for annotation in annotations
    ]
    summary = run_command(capsys, "score", dump_json(tmp_path / "results.json", results), annotation_file)
    assert (summary["accuracy"], summary["questions"]) == (66.67, 6)
    assert summary["by_answer_type"] == {"yes/no": 100, "number": 100, "other": 0}
    assert summary["by_question_type"]["how many"] == 100
    for invalid_results, message in (
        (results[1:], "lacks 1 of the questions.*1000"),
        ([*results, results[0] | {"answer": "maybe"}], "different answers to one question: 1000"),
        ([{"question_id": 1000}], "entry 1: is in no known results format"),
    ):
        with pytest.raises(InputError, match=f"results.json.*{message}"):
            run_command(capsys, "score", dump_json(tmp_path / "results.json", invalid_results), annotation_file)
