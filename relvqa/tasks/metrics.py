"""Accuracy under each benchmark's metric."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relvqa.data.formats.daquar import SEVERAL_ANSWERS
from relvqa.data.questions.answers import Metric, compute_vote_score, get_answer_key, normalize_vqa_answer, trim_answer
from relvqa.data.questions.questions import SPLIT, UNSCORED, Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.utils.errors import InputError


def score_questions(predictions: Sequence[str], answers: TextColumn, metric: Metric) -> np.ndarray:
    """Each question's accuracy, from 0 to 1."""
    question_count = len(predictions)
    question_index = answers.get_row_indices()
    all_answers = TextColumn.concat([TextColumn.from_values(predictions), answers])

    def count_matches(column: TextColumn) -> np.ndarray:
        is_match = column.codes[question_count:] == column.codes[question_index]
        return np.bincount(question_index, is_match, question_count)

    if metric == "exact":
        return count_matches(all_answers).clip(max=1)
    if metric == "aokvqa":
        return (count_matches(all_answers) / 3).clip(max=1)
    if metric != "vqa":
        keys = all_answers.map_strings(lambda answer: get_answer_key(answer, metric))
        return compute_vote_score(count_matches(keys), answers.counts)
    trimmed = all_answers.map_strings(trim_answer)
    human_codes = trimmed.codes[question_count:]
    first_codes = human_codes[(np.cumsum(answers.counts) - answers.counts)[question_index]]
    # If all annotators agree, the official evaluator only trims whitespace and does not normalize.
    is_unanimous = np.bincount(question_index, human_codes != first_codes, question_count) == 0
    normalized = all_answers.map_strings(normalize_vqa_answer)
    return compute_vote_score(np.where(is_unanimous, count_matches(trimmed), count_matches(normalized)), answers.counts)


def to_percent(scores: np.ndarray) -> float:
    return round(100 * sum(scores.tolist()) / len(scores), 2)


def compute_set_accuracy(predictions: Sequence[str], answers: TextColumn) -> float:
    """DAQUAR's accuracy: a prediction is a comma-separated set, and is correct if it equals the set of answers."""
    predicted_sets = ({item.strip() for item in prediction.split(",")} for prediction in predictions)
    is_correct = [items == set(row) for items, row in zip(predicted_sets, answers.to_rows(), strict=True)]
    return to_percent(np.array(is_correct))


def summarize_scores(
    predictions: Sequence[str], questions: Questions, metric: Metric, pairs: np.ndarray | None = None
) -> dict[str, Any]:
    """The accuracy in percent, overall and by tag. `pairs` [pairs, 2] holds the rows of complementary pairs."""
    scores = score_questions(predictions, questions.answers, metric)
    pair_scores = np.zeros((0, 2)) if pairs is None else scores[pairs]
    extra_scores = {}
    if UNSCORED in questions.tags and SEVERAL_ANSWERS in questions.tags[UNSCORED].table:
        extra_scores["set_accuracy"] = compute_set_accuracy(predictions, questions.answers)
    unscored_count = int((~questions.scored_mask).sum())
    if unscored_count:
        scores = scores[questions.scored_mask]
        questions = questions.select_rows(questions.scored_mask)
    if not len(scores):
        raise InputError(f"{questions.source}: none of these questions counts in the score")
    summary = {"accuracy": to_percent(scores), "questions": len(scores), "by_answer_type": {}, "by_question_type": {}}
    for name, column in questions.tags.items():
        if name in (SPLIT, UNSCORED):
            continue
        order = np.argsort(column.codes, kind="stable")
        groups = np.split(scores[order], np.cumsum(np.bincount(column.codes, minlength=len(column.table)))[:-1])
        named_groups = sorted(zip(column.table, groups, strict=True), key=lambda item: item[0])
        summary[f"by_{name}"] = {value: to_percent(group) for value, group in named_groups if value and len(group)}
    if unscored_count:
        summary["unscored_questions"] = unscored_count
    if len(pair_scores):
        summary["pair_accuracy"] = to_percent(pair_scores.min(1) > 0.999)
    return summary | extra_scores
