"""`relvqa report`: score runs on one split, and write the page."""

from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.config import Device
from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import UNSCORED, Questions
from relvqa.evaluation.base import Predictor
from relvqa.evaluation.ensemble import Ensemble
from relvqa.evaluation.evaluate import load_validated_split
from relvqa.evaluation.trained_model import open_run
from relvqa.experiments.caveats import merge_caveats
from relvqa.experiments.paired import MIN_IMAGES
from relvqa.experiments.probes.storage import read_current_probes
from relvqa.experiments.report.content import RunAnswers, build_page_content, compute_paired_differences
from relvqa.experiments.report.pictures import draw_pictures, find_rows, sample_rows
from relvqa.experiments.report.render import render_page
from relvqa.experiments.run_paths import parse_run_paths, shorten_paths
from relvqa.experiments.setups import format_setup, get_setup, merge_setups
from relvqa.runs.directory import RunDirectory
from relvqa.runs.split_digests import hash_split, list_differences
from relvqa.tasks.metrics import score_questions, to_percent
from relvqa.utils.devices import choose_device, enable_fast_settings
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_values, write_bytes
from relvqa.utils.outputs import guard_output_file


class _RunSplit:
    """One run or ensemble on the report's split, which has been checked for leaks."""

    def __init__(self, name: str, path: Path, predictor: Predictor, dataset: DatasetSplits, split: str) -> None:
        self.name = name
        self.predictor = predictor
        self.dataset = dataset
        self.session, self.caveats = load_validated_split(predictor, dataset, split)
        self.questions = self.session.questions
        self.digests = hash_split(self.session.loaders[0], dataset) | {"question ids": hash_values(self.questions.ids)}
        self.is_selected = split == "val" and _is_selected_on_val(predictor)
        self.probes = read_current_probes(path, split, self.session, dataset)

    def predict_answers(self, scored_questions: Questions) -> RunAnswers:
        mask = self.questions.scored_mask
        answers = list(compress(self.session.predict_answers(), mask))
        scores = score_questions(answers, scored_questions.answers, self.dataset.metric)
        confidence = self.session.get_confidence()[mask]
        return RunAnswers(self.name, self._describe_setup(), answers, confidence, scores, self.is_selected, self.probes)

    def _describe_setup(self) -> str:
        records = [run.record for run in self.predictor.runs]
        setup = format_setup(merge_setups([get_setup(record, self.dataset) for record in records]))
        if len(records) > 1:
            return f"an ensemble of {len(records)} runs: {setup}"
        return f"{setup}, seed {records[0].config.seed}"


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path,
    split: str = "val",
    pictures: int = 24,
    draw: Sequence[int | str] = (),
    trust: bool = False,
    device: Device = "auto",
    text_encoder: str | None = None,
    **data: Any,
) -> dict[str, Any]:
    """Write a self-contained HTML page about runs or ensembles. Returns their scores and paired differences.

    Args:
        pictures: The number of sampled questions that get a picture of each run's attention.
        draw: The ids of additional questions that get pictures.
        text_encoder: The new location of the text encoder, for the runs that have one.
        data: `data`, `dataset` and `regions` replace those that the runs were trained with.
    """
    paths = parse_run_paths(runs)
    _validate_arguments(paths, Path(out), pictures)
    predictors = _open_runs(list(map(RunDirectory, paths)), device, trust, text_encoder)
    datasets = [_open_dataset(path, predictor, split, data) for path, predictor in zip(paths, predictors, strict=True)]

    def list_input_paths() -> Iterator[Path]:
        for predictor, dataset in zip(predictors, datasets, strict=True):
            yield from predictor.list_input_paths(dataset)

    with guard_output_file(out, list_input_paths), enable_fast_settings():
        arguments = zip(shorten_paths(paths), paths, predictors, datasets, strict=True)
        run_splits = [_RunSplit(*run_arguments, split) for run_arguments in arguments]
        _require_same_split(run_splits, split)
        first = run_splits[0]
        if not first.questions.scored_mask.any():
            raise InputError(f"{first.questions.source}: none of these questions counts in the score")
        questions = first.questions.select_rows(first.questions.scored_mask)
        rows = find_rows([draw] if isinstance(draw, str) else draw, questions)
        predictions = [run.predict_answers(questions) for run in run_splits]
        rows = list(dict.fromkeys(rows + sample_rows(np.stack([run.scores for run in predictions]), pictures)))

        for run, answers in zip(run_splits, predictions, strict=True):
            answers.pictures, error = draw_pictures(run.predictor, run.dataset, questions, rows)
            if error is not None:
                run.caveats.append(f"Pictures are missing: {error}.")
        differences = compute_paired_differences(questions, predictions)
        summary = {
            "dataset": first.dataset.benchmark.format_title(split),
            "split": split,
            "questions": len(questions),
            "accuracy": {run.name: to_percent(run.scores) for run in predictions},
            "differences": differences,
            "caveats": _collect_caveats(run_splits) + _explain_omitted_tests(predictions, differences, split),
        }
        vocabulary = [answer for predictor in predictors for answer in predictor.answers]
        content = build_page_content(questions, first.dataset.metric, predictions, vocabulary)
        write_bytes(Path(out), render_page(content | summary))
    return {"out": str(out), **summary}


def _validate_arguments(paths: Sequence[Path], out: Path, pictures: int) -> None:
    if not paths:
        raise InputError("a report needs at least one run")
    resolved = [path.resolve() for path in paths]
    if repeated := [path for path in paths if resolved.count(path.resolve()) > 1]:
        raise InputError(f"{repeated[0]}: is named twice")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: a report is a web page, so its name must end in .html")
    if pictures < 0:
        raise InputError(f"--pictures must be 0 or more, not {pictures}")


def _open_runs(runs: list[RunDirectory], device: Device, trust: bool, text_encoder: str | None) -> list[Predictor]:
    encoders = [text_encoder if text_encoder and _has_text_encoder(run) else None for run in runs]
    if text_encoder is not None and not any(encoders):
        raise InputError(f"--text-encoder {text_encoder}: none of these runs was trained with a text encoder")
    pairs = zip(runs, encoders, strict=True)
    return [open_run(run, choose_device(device), "auto", trust, encoder) for run, encoder in pairs]


def _has_text_encoder(directory: RunDirectory) -> bool:
    if member_count := len(directory.read_header().get("weights", ())):
        return any(_has_text_encoder(RunDirectory(directory.path / "members" / str(i))) for i in range(member_count))
    return directory.read_record().text_encoder is not None


def _open_dataset(path: Path, predictor: Predictor, split: str, data_options: dict[str, Any]) -> DatasetSplits:
    task = predictor.runs[0].record.task
    if not task.answers_questions:
        raise InputError(f"{path}: {task.description}, but a report needs runs that answer questions")
    dataset = predictor.open_dataset(**data_options)
    questions = dataset.get_split(split)
    if not task.can_score(questions):
        hint = "list a run's answers with `relvqa evaluate --predictions FILE.csv`"
        raise InputError(f"{questions.source}: has no answers to score against; {hint}")
    return dataset


def _require_same_split(runs: Sequence[_RunSplit], split: str) -> None:
    """Edges and features may differ, since runs are often trained to compare them."""
    first, *others = runs
    for other in others:
        differences = list_differences(first.digests, other.digests)
        if changed := [name for name in differences if name not in ("edges", "features")]:
            sizes = " and ".join(f"{len(run.questions):,} in {run.questions.source}" for run in (first, other))
            raise InputError(
                f"{first.name} and {other.name} cannot be compared, as their {split} splits have different "
                f"{changed[0]}: {sizes}. To score all the runs on one dataset, name it with --data and --dataset"
            )


def _is_selected_on_val(predictor: Predictor) -> bool:
    """Whether val chose a run's epoch or an ensemble's weights."""
    if isinstance(predictor, Ensemble):
        return predictor.fitted or any(map(_is_selected_on_val, predictor.members))
    return predictor.runs[0].record.config.keep == "best"


def _explain_omitted_tests(runs: Sequence[RunAnswers], pairs: Sequence[dict[str, Any]], split: str) -> list[str]:
    caveats = []
    if any(pair["difference"] is None for pair in pairs):
        names = ", ".join(run.name for run in runs if run.is_selected)
        caveats.append(f"No difference or p is given for {names}, because {split} chose the epoch or the weights.")
    if any(pair["difference"] is not None and pair["p"] is None for pair in pairs):
        caveats.append(
            f"A difference has no interval or p if it is constant, or if there are fewer than {MIN_IMAGES} images."
        )
    return caveats


def _collect_caveats(runs: Sequence[_RunSplit]) -> list[str]:
    caveats = merge_caveats({run.name: run.caveats for run in runs})
    first = runs[0]
    if others := [run.name for run in runs if run.digests["features"] != first.digests["features"]]:
        caveats.append(f"The image features of {', '.join(others)} are not those that {first.name} reads.")
    questions = first.questions
    if unscored_count := int((~questions.scored_mask).sum()):
        reasons = " or ".join(filter(None, questions.tags[UNSCORED].table))
        caveats.append(f"The benchmark does not score a question if {reasons}, which leaves out {unscored_count:,}.")
    return caveats
