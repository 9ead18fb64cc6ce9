"""A score is broken down only by the types that the files give."""

import json

from relvqa.tasks.score import score_results


def score_files(directory, name, annotations, results):
    (directory / name).write_text(json.dumps(annotations))
    (directory / "results.json").write_text(json.dumps(results))
    return score_results(directory / "results.json", directory / name)


def get_breakdowns(summary):
    return {key: value for key, value in summary.items() if key.startswith("by_") and value}


def test_gqa_questions_without_types_have_no_breakdown(tmp_path):
    questions = {"1": {"imageId": "n1", "question": "What is it?", "answer": "cat"}}
    summary = score_files(tmp_path, "val.json", questions, [{"questionId": "1", "prediction": "cat"}])
    assert (summary["accuracy"], get_breakdowns(summary)) == (100, {})


def test_untyped_gqa_questions_count_in_no_type(tmp_path):
    question = {"imageId": "n1", "question": "Is it red?", "answer": "yes"}
    questions = {"1": question | {"types": {"structural": "verify"}}, "2": question, "3": question | {"types": {}}}
    results = [{"questionId": key, "prediction": "yes" if key == "1" else "no"} for key in questions]
    summary = score_files(tmp_path, "val.json", questions, results)
    assert get_breakdowns(summary) == {"by_answer_type": {"binary": 100}, "by_structural_type": {"verify": 100}}
