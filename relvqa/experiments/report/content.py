"""The page's data, as JSON values. Text columns are dictionary-encoded, as a `table` of strings and `codes`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from relvqa.data.questions.answers import Metric, get_display_names
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import NUMBERED_IMAGE, PHOTO_SUFFIX, TextColumn
from relvqa.experiments.paired import MIN_IMAGES, QuestionGroups
from relvqa.experiments.report.probe_table import build_probe_table
from relvqa.tasks.metrics import to_percent
from relvqa.tasks.predictions_csv import count_answers, format_ground_truth, get_type_columns
from relvqa.version import __version__

_SCORE_SCALE = 10_000  # scores and confidences are stored as integers, to keep the page small
_CONFIDENCE_SCALE = 100


@dataclass
class RunAnswers:
    """One run's predictions for the scored questions."""

    name: str
    description: str
    answers: list[str]
    confidence: np.ndarray
    scores: np.ndarray  # from 0 to 1
    is_selected: bool = False  # these questions chose its epoch or its weights, which biases any comparison
    probes: dict[str, Any] | None = None  # the saved result of `relvqa probe` on these questions
    pictures: dict[int, str] = field(default_factory=dict)  # data URLs, by row


def compute_paired_differences(questions: Questions, runs: Sequence[RunAnswers]) -> list[dict[str, Any]]:
    """Each run against each preceding run, in percentage points. `difference` is None if either `is_selected`."""
    all_questions = QuestionGroups(np.zeros(len(questions), np.int64), questions.images.codes)
    differences = []
    for baseline, run in combinations(runs, 2):
        gains = run.scores - baseline.scores
        test = all_questions.run_t_test(100 * gains)
        is_biased = run.is_selected or baseline.is_selected
        is_tested = not is_biased and not np.isnan(test.p[0])
        differences.append(
            {
                "run": run.name,
                "against": baseline.name,
                "better": int((gains > 0).sum()),
                "worse": int((gains < 0).sum()),
                "difference": None if is_biased else float(test.mean[0]),
                "ci95": float(test.ci95[0]) if is_tested else None,
                "p": float(test.p[0]) if is_tested else None,
            }
        )
    return differences


def build_page_content(
    questions: Questions, metric: Metric, runs: Sequence[RunAnswers], vocabulary: Sequence[str] = ()
) -> dict[str, Any]:
    """The questions, their types, and each run's answers. `page/data.js` reads it.

    Args:
        vocabulary: Every answer that the runs can give. It tells a true-or-false dataset from one with few counts.
    """
    names = get_display_names([*vocabulary, *questions.answers.table]) if questions.choices is None else {}

    def format_answer(answer: str) -> str:
        return names.get(answer, answer)

    answer_counts = count_answers(replace(questions, answers=questions.answers.map_strings(format_answer)))
    columns = [format_ground_truth(answer_counts, metric), *(map(format_answer, run.answers) for run in runs)]
    answer_column = TextColumn.concat([TextColumn.from_values(column) for column in columns])
    truth, *answers = np.split(answer_column.codes, len(columns))
    details = {}
    if metric != "exact":
        details["human_answers"] = (", ".join(f"{text} ({votes})" for text, votes in row) for row in answer_counts)
    if questions.choices is not None:
        details["choices"] = (" | ".join(row) for row in questions.choices.to_rows())
    return {
        "version": __version__,
        "scoreScale": _SCORE_SCALE,
        "minImages": MIN_IMAGES,
        "photoSuffix": PHOTO_SUFFIX,
        "numberedImage": NUMBERED_IMAGE,
        "ids": list(map(str, questions.ids)),  # JavaScript would round a large integer
        "images": _encode_column(questions.images),
        "texts": _encode_column(questions.texts),
        "answers": answer_column.table,
        "truth": truth.tolist(),
        "details": [{"name": name, **_encode_column(TextColumn.from_values(texts))} for name, texts in details.items()],
        "types": [_encode_tag(name, column, questions, runs) for name, column in get_type_columns(questions).items()],
        "probes": build_probe_table([run.probes for run in runs]),
        "runs": [_encode_run(run, codes) for run, codes in zip(runs, answers, strict=True)],
    }


def _encode_column(column: TextColumn) -> dict[str, Any]:
    return {"table": column.table, "codes": column.codes.tolist()}


def _encode_run(run: RunAnswers, answers: np.ndarray) -> dict[str, Any]:
    return {
        "name": run.name,
        "description": run.description,
        "accuracy": to_percent(run.scores),
        "answer": answers.tolist(),
        "confidence": np.rint(_CONFIDENCE_SCALE * run.confidence).astype(int).tolist(),
        "score": np.rint(_SCORE_SCALE * run.scores).astype(int).tolist(),
        "pictures": run.pictures,
    }


def _encode_tag(name: str, column: TextColumn, questions: Questions, runs: Sequence[RunAnswers]) -> dict[str, Any]:
    groups = QuestionGroups(column.codes, questions.images.codes)
    tests = []
    for baseline, run in combinations(runs, 2):
        p = groups.run_t_test(run.scores - baseline.scores).p
        if run.is_selected or baseline.is_selected:
            p[:] = np.nan
        # Only the tested types are listed, as a custom dataset may have a type for nearly every question.
        tested = {int(code): float(p[code]) for code in np.flatnonzero(~np.isnan(p))}
        tests.append({"run": run.name, "against": baseline.name, "p": tested})
    return {
        "name": name,
        **_encode_column(column),
        "counts": groups.sizes.tolist(),
        "accuracies": [np.round(100 * groups.compute_means(run.scores), 4).tolist() for run in runs],
        "tests": tests,
    }
