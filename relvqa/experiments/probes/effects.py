"""The effect of an intervention on a run's answers, overall and by question type, as JSON values."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from relvqa.data.augment import find_side_mentions
from relvqa.data.questions.answers import Metric
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.experiments.paired import QuestionGroups
from relvqa.tasks.metrics import score_questions
from relvqa.tasks.predictions_csv import get_type_columns

SIDES_TAG = "left_or_right"
SIDES_TYPE = "left or right"


class Baseline:
    """A run's `answers` to the unmodified `questions`. Only the questions that the benchmark scores are counted."""

    def __init__(self, questions: Questions, answers: Sequence[str], metric: Metric) -> None:
        self._scored_mask = questions.scored_mask
        self._questions = questions = questions.select_rows(self._scored_mask)
        self._metric = metric
        self._answers, self._scores = self._score_answers(answers)
        self._columns = _tag_sides(questions) | get_type_columns(questions)
        self._all_questions = QuestionGroups(np.zeros(len(questions), np.int64), questions.images.codes)
        self._groups = {
            tag: QuestionGroups(column.codes, questions.images.codes) for tag, column in self._columns.items()
        }

    def _score_answers(self, answers: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        scored_answers = list(compress(answers, self._scored_mask))
        scores = score_questions(scored_answers, self._questions.answers, self._metric)
        return np.array(scored_answers, object), 100 * scores

    def summarize_scores(self) -> dict[str, Any]:
        return self._tabulate(
            lambda groups: {"questions": groups.sizes, "accuracy": groups.compute_means(self._scores).round(2)}
        )

    def measure_effect(self, answers: Sequence[str]) -> dict[str, Any]:
        """Compare `answers` with the baseline's. Both are scored against the same ground truth."""
        scored_answers, scores = self._score_answers(answers)
        is_changed = scored_answers != self._answers

        def compute_columns(groups: QuestionGroups) -> dict[str, np.ndarray]:
            test = groups.run_t_test(scores - self._scores)
            return {
                "accuracy": groups.compute_means(scores).round(2),
                "difference": test.mean.round(2),
                "ci95": test.ci95.round(2),
                "p": test.p,
                "changed": (100 * groups.compute_means(is_changed)).round(2),
            }

        return self._tabulate(compute_columns)

    def _tabulate(self, compute_columns: Callable[[QuestionGroups], dict[str, np.ndarray]]) -> dict[str, Any]:
        """Return the values for all questions, with those for each type of each tag under `by_type`."""
        by_type = {
            tag: dict(zip(self._columns[tag].table, _to_records(compute_columns(groups)), strict=True))
            for tag, groups in self._groups.items()
        }
        return _to_records(compute_columns(self._all_questions))[0] | {"by_type": by_type}


def _to_records(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """Transpose `columns`. NaN, which JSON lacks, becomes None."""
    values = ([None if math.isnan(value) else value for value in column.tolist()] for column in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def _tag_sides(questions: Questions) -> dict[str, TextColumn]:
    """Return the tag that marks the questions with "left" or "right" in their text or answers, if there are any."""
    mask = find_side_mentions(questions)
    if not mask.any():
        return {}
    return {SIDES_TAG: TextColumn.from_values(SIDES_TYPE if has_side else "neither" for has_side in mask)}
