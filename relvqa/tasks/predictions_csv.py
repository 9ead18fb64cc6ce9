"""The CSV file of `--predictions`: each question with its predicted answer, ground truth, score and types."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np

from relvqa.data.questions.answers import UNLISTED, Metric
from relvqa.data.questions.questions import SPLIT, UNSCORED, Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.tasks.metrics import score_questions
from relvqa.utils.files import write_bytes
from relvqa.utils.spreadsheet import format_csv_rows

_MAX_PREFIX_TYPES = 20


def count_answers(questions: Questions) -> list[list[tuple[str, int]]]:
    """Each question's human answers with their votes, in descending order of votes."""
    return [Counter(text for text in row if text != UNLISTED).most_common() for row in questions.answers.to_rows()]


def format_ground_truth(answer_counts: Sequence[Sequence[tuple[str, int]]], metric: Metric) -> list[str]:
    """The majority answer of each question. Under the exact-match metric, all its answers, separated by |."""
    max_answers = None if metric == "exact" else 1
    return ["|".join(text for text, _ in row[:max_answers]) for row in answer_counts]


def get_type_columns(questions: Questions, fallback_name: str = "first_words") -> dict[str, TextColumn]:
    """The tags to group `questions` by. Without a `question_type`, the column `fallback_name` holds their prefixes."""
    columns = {name: column for name, column in questions.tags.items() if name not in (SPLIT, UNSCORED)}
    if "question_type" not in columns:
        columns[fallback_name] = _group_by_prefix(questions)
    return columns


def _group_by_prefix(questions: Questions) -> TextColumn:
    """Each question's first two words, or "(others)" if that prefix is rare among the scored questions."""
    prefixes = questions.get_types().to_list()
    frequent = dict(Counter(compress(prefixes, questions.scored_mask)).most_common(_MAX_PREFIX_TYPES))
    return TextColumn.from_values(prefix if prefix in frequent else "(others)" for prefix in prefixes)


def write_predictions(
    path: Path, questions: Questions, metric: Metric, answers: Sequence[str], confidence: np.ndarray
) -> None:
    """The score is blank for an unscored question, so that the column's mean is the accuracy."""
    scored_mask = questions.scored_mask & (questions.answers.counts > 0)
    scores = score_questions(answers, questions.answers, metric) if questions.has_answers else np.zeros(len(questions))
    columns: dict[str, Sequence[object]] = {
        "question_id": questions.ids,
        "image_id": questions.images.to_list(),
        "question": questions.texts.to_list(),
        "answer": answers,
        "confidence": [f"{value:.6g}" for value in confidence.tolist()],
        "truth": format_ground_truth(count_answers(questions), metric),
        "score": [f"{score:.6g}" if is_scored else "" for score, is_scored in zip(scores, scored_mask, strict=True)],
    }
    columns |= {name: column.to_list() for name, column in get_type_columns(questions, "question_type").items()}
    write_bytes(path, format_csv_rows(chain([list(columns)], zip(*columns.values(), strict=True))).encode())
