"""`relvqa evaluate`: scoring a run on a split, and writing its answers."""

from functools import partial
from pathlib import Path
from typing import Any

from relvqa.data.dataset import DatasetSplits
from relvqa.evaluation.base import InferenceSession, Predictor
from relvqa.evaluation.gqa import compute_gqa_scores
from relvqa.evaluation.trained_model import load
from relvqa.tasks.predictions_csv import write_predictions
from relvqa.utils.devices import enable_fast_settings
from relvqa.utils.errors import InputError
from relvqa.utils.outputs import guard_output_file


def evaluate(
    run: str | Path | Predictor,
    split: str = "val",
    results: str | Path | None = None,
    predictions: str | Path | None = None,
    trust: bool = False,
    **data: object,
) -> dict[str, Any]:
    """Return the scores on `split`, as percentages. A split without answers requires `results` or `predictions`.

    Args:
        results: the output file for the answers, in the format of the benchmark's evaluator.
        predictions: the output CSV file, with one row per question.
        trust: allows importing the plug-ins that the run records.
        data: `data`, `dataset` and `regions` override the run's training options.
    """
    if predictions is not None:
        _validate_predictions_path(Path(predictions), results)
    predictor = run if isinstance(run, Predictor) else load(run, trust=trust)
    task = predictor.runs[0].record.task
    dataset = predictor.open_dataset(**data)
    for option, path in (("--results", results), ("--predictions", predictions)):
        if path is not None and not task.answers_questions:
            raise InputError(f"the run {task.description}: no answers to write with {option}; try `relvqa search`")
    if not task.can_score(dataset.get_split(split)) and results is None and predictions is None:
        raise InputError(
            f"{dataset.get_split(split).source}: has no answers to score against; "
            "write the run's answers with --results FILE or --predictions FILE.csv"
        )

    list_inputs = partial(predictor.list_input_paths, dataset)
    with guard_output_file(results, list_inputs), guard_output_file(predictions, list_inputs), enable_fast_settings():
        session, caveats = load_validated_split(predictor, dataset, split)
        questions = session.questions
        scored = task.score_split(session, dataset, questions)
        sources = [member.record.semantic_source for member in predictor.runs]
        report = {
            "dataset": dataset.benchmark.format_title(split),
            "split": split,
            "questions": len(questions),
            "graph_source": "scenes" if "scenes" in sources else next(filter(None, sources), None),
            "caveats": caveats,
            **scored.scores,
        }
        if dataset.benchmark.name == "gqa" and "accuracy" in report:  # a re-split has another name
            report |= compute_gqa_scores(session, dataset, scored.answers)
        if results is not None:
            report |= task.write_results(Path(results), dataset, split, scored.answers)
        if predictions is not None:
            write_predictions(Path(predictions), questions, dataset.metric, scored.answers, session.get_confidence())
    return report


def _validate_predictions_path(path: Path, results: str | Path | None) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: --predictions writes CSV, so the name must end in .csv")
    if results is not None and path.resolve() == Path(results).resolve():
        raise InputError(f"{path}: is named for both --results and --predictions; give each its own file")


def load_validated_split(
    predictor: Predictor, dataset: DatasetSplits, split: str
) -> tuple[InferenceSession, list[str]]:
    """Return a session on `split` and the caveats of its score, after checking each run for train/test leakage."""
    task = predictor.runs[0].record.task
    questions = task.get_split(dataset, split) if task.can_score(dataset.get_split(split)) else dataset.get_split(split)
    session = predictor.create_session(dataset, questions)
    caveats = list(predictor.caveats)
    for run, loader in zip(predictor.runs, session.loaders, strict=True):
        caveats += run.validate_split(dataset, split, loader)
    return session, list(dict.fromkeys(caveats))
