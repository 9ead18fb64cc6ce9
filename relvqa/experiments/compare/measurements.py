"""The scores that a comparison adds to a run's result: on the test split, and by question type."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import Questions
from relvqa.tasks.base import ScoredAnswers
from relvqa.tasks.metrics import summarize_scores
from relvqa.tasks.predictions_csv import get_type_columns
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_values, read_json, write_json

Measurement = dict[str, Any]  # of one split: `scores`, `types` and `caveats`, and a cache `key` if it is stored

_TEST_SPLITS = "testdev", "test"  # GQA publishes answers only for testdev


def measure_splits(
    dataset: DatasetSplits, train_on: str, result: dict[str, Any], measure_split: Callable[[str], Measurement]
) -> dict[str, Any]:
    """Return `result` with the `scores` and `types` of every split that has answers and was not trained on.

    Training does not need a test split, so one that cannot be scored adds a caveat instead of raising an error.
    """
    measurements = {split: measure_split(split) for split in dataset.scored_splits if split not in train_on.split("+")}
    caveats = list(result.get("caveats", ()))
    for split in (name for name in _TEST_SPLITS if name in dataset.split_names):
        try:
            if split not in measurements and dataset.get_split(split).answers.counts.any():
                measurements[split] = measure_split(split)
        except InputError as error:
            caveats.append(f"The {split} split was not scored: {error}.")
    for split, measurement in measurements.items():
        caveats += measurement["caveats"]
        if (name := dataset.benchmark.format_title(split)) != result["dataset"]:
            caveats.append(f"The {split} scores are on {name}.")
    return result | {
        "scores": {split: measurement["scores"] for split, measurement in measurements.items()}
        | result.get("scores", {}),
        "types": {split: measurement["types"] for split, measurement in measurements.items()},
        "keys": {split: measurement.get("key") for split, measurement in measurements.items()},
        "question_digests": {split: _hash_questions(dataset.get_split(split)) for split in measurements},
        "caveats": list(dict.fromkeys(caveats)),
        "shifted_test": dataset.benchmark.has_shifted_test,
    }


def _hash_questions(questions: Questions) -> str:
    """Equal for two rows that were scored on the same questions and answers."""
    return hash_values(questions.images.to_list(), questions.texts.to_list(), questions.answers.to_rows())


def build_measurement(
    scored: ScoredAnswers, questions: Questions, dataset: DatasetSplits, caveats: list[str]
) -> Measurement:
    """`types` maps each tag, such as `question_type`, and each of its values to [accuracy, question count]."""
    typed = replace(questions, tags=questions.tags | get_type_columns(questions))
    summary = summarize_scores(scored.answers, typed, dataset.metric)
    types = {}
    for tag, column in typed.select_rows(typed.scored_mask).tags.items():
        counts = Counter(column.to_list())
        if accuracies := summary.get(f"by_{tag}"):
            types[tag] = {name: [accuracy, counts[name]] for name, accuracy in accuracies.items()}
    return {"scores": scored.scores, "types": types, "caveats": caveats}


def get_or_measure(
    file: Path, split: str, questions: Questions, dependencies: object, measure: Callable[[], Measurement]
) -> Measurement:
    """Return the measurement cached in `file`, or call `measure` if the tags or `dependencies` have changed."""
    key = hash_values(dependencies, {tag: column.to_list() for tag, column in questions.tags.items()})
    stored = read_json(file, dict[str, Measurement]) if file.exists() else {}
    if stored.get(split, {}).get("key") != key:
        stored[split] = measure() | {"key": key}
        write_json(file, stored)
    return stored[split]
