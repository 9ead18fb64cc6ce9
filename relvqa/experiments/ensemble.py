"""`relvqa ensemble`: combine runs by a weighted sum of their answer probabilities."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relvqa.config import Device
from relvqa.data.batching.choices import decode_answers
from relvqa.data.dataset import DatasetSplits
from relvqa.evaluation.base import Predictor
from relvqa.evaluation.ensemble import Ensemble
from relvqa.evaluation.evaluate import evaluate, load_validated_split
from relvqa.evaluation.inference import plan_evaluation
from relvqa.evaluation.trained_model import open_run
from relvqa.experiments.run_paths import parse_run_paths
from relvqa.experiments.setups import get_setup
from relvqa.runs.directory import RunDirectory
from relvqa.runs.record import FORMAT_VERSION, get_library_versions
from relvqa.tasks.metrics import score_questions
from relvqa.utils.devices import choose_device
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_file, hash_values, write_atomically, write_json

PAPER_WEIGHTS = {"semantic": 0.4, "spatial": 0.3, "implicit": 0.3}
_TOP_K = 3  # --fit considers each member's top answers only, which nearly always include the ensemble's best
_TRIAL_COUNT = 300


def create_ensemble(
    runs: Sequence[str | Path],
    out: str | Path | None = None,
    weights: Sequence[float] | None = None,
    fit: bool = False,
    trust: bool = False,
    device: Device = "auto",
) -> dict[str, Any]:
    """Write an ensemble's directory, with copies of its members, and score it on the first member's data.

    By default the weights are ReGAT's for one run of each of its three graphs, and otherwise equal.
    """
    runs = parse_run_paths(runs)
    _validate_arguments(runs, out, weights, fit)
    members = [open_run(RunDirectory(run), choose_device(device), "auto", trust) for run in runs]
    weights = weights or _get_default_weights(members)
    ensemble = Ensemble(members, [float(weight / sum(weights)) for weight in weights], fitted=fit)
    _require_compatible_members(ensemble)

    dataset = ensemble.open_dataset()
    val_is_held_out = all(run.record.config.train_on == "train" for run in ensemble.runs)
    if fit:
        if not val_is_held_out:
            raise InputError("--fit needs validation questions, and a member was trained on them")
        ensemble.weights = _fit_weights(ensemble, dataset)
    splits = [split for split in dataset.scored_splits if val_is_held_out or split != "val"]
    reports = {split: evaluate(ensemble, split) for split in splits}
    caveats = [*ensemble.caveats, *(caveat for report in reports.values() for caveat in report["caveats"])]
    result = {
        "dataset": ensemble.runs[0].record.dataset,
        "graph_source": next((report["graph_source"] for report in reports.values()), None),
        "caveats": list(dict.fromkeys(caveats)),
        "parameters": sum(run.model.count_parameters() for run in ensemble.runs),
        "weights": ensemble.weights,
        "members": [get_setup(run.record, dataset) for run in ensemble.runs],
        "scores": reports,
        "made_from": hash_members(runs),
    }

    directory = RunDirectory.create_unique("ensemble") if out is None else RunDirectory(out)
    with write_atomically(directory.path.resolve(), last=directory.record_file.name) as temporary:
        for index, path in enumerate(runs):
            shutil.copytree(path, temporary / "members" / str(index), ignore=shutil.ignore_patterns(".*"))
        header: dict[str, Any] = {"weights": ensemble.weights, "fitted": fit, "sources": list(map(str, runs))}
        header |= {"versions": get_library_versions(), "format_version": FORMAT_VERSION}
        write_json(temporary / "run.json", header)
        write_json(temporary / "result.json", result)
    return {"run": str(directory.path), **result}


def hash_members(runs: Sequence[str | Path]) -> str:
    """A digest of the weights file and the result file of each of `runs`."""
    files = [file for directory in map(RunDirectory, runs) for file in (directory.weights_file, directory.result_file)]
    return hash_values([hash_file(file) for file in files if file.exists()])


def _validate_arguments(runs: list[Path], out: str | Path | None, weights: Sequence[float] | None, fit: bool) -> None:
    if len(runs) < 2:
        raise InputError(f"an ensemble needs at least two runs, got {len(runs)}")
    if weights is not None and fit:
        raise InputError("--weights does not go with --fit")
    if weights is not None and (len(weights) != len(runs) or min(weights) < 0 or not 0 < sum(weights) < np.inf):
        raise InputError(f"--weights needs {len(runs)} numbers, none negative and not all zero; got {list(weights)}")
    if out is not None:
        RunDirectory(out).require_unused()
        for run in runs:
            if Path(out).resolve().is_relative_to(run.resolve()):
                raise InputError(f"{out}: is inside the member {run}; choose another --out")


def _require_compatible_members(ensemble: Ensemble) -> None:
    first = ensemble.runs[0]
    for run in ensemble.runs:
        path = run.directory.path
        if not run.record.task.answers_questions:
            raise InputError(f"{path}: is a {run.record.task.name} run; an ensemble needs runs that answer questions")
        metrics = {run.vocabulary.metric, first.vocabulary.metric}
        if run.record.benchmark != first.record.benchmark or (len(metrics) > 1 and "exact" in metrics):
            raise InputError(f"{first.directory.path} and {path} were trained on different datasets")


def _get_default_weights(members: Sequence[Predictor]) -> list[float]:
    graphs = [run.record.sizes.graph for member in members for run in member.runs]
    if len(graphs) == len(members) and sorted(graphs) == sorted(PAPER_WEIGHTS):
        return [PAPER_WEIGHTS[graph] for graph in graphs]
    return [1.0] * len(members)


def _fit_weights(ensemble: Ensemble, dataset: DatasetSplits) -> list[float]:
    """Return the weights with the best val accuracy among the defaults, each member alone, and seeded random draws."""
    loaders = load_validated_split(ensemble, dataset, "val")[0].loaders
    questions = loaders[0].questions
    plan = plan_evaluation(loaders[0])
    candidates = []
    scores = []
    min_column_count = len(ensemble.answers) if questions.choices is None else int(questions.choices.counts.min())
    for batch in ensemble.compute_member_scores(iter(loaders), plan):
        top_indices = batch.topk(min(_TOP_K, min_column_count)).indices.transpose(0, 1).flatten(1)
        candidates.append(top_indices)
        scores.append(batch.gather(2, top_indices.expand(len(batch), -1, -1)))
    ordered = questions.select_rows(np.concatenate(plan))
    columns = torch.cat(candidates).T.cpu().numpy()
    decoded = (decode_answers(column, ordered, ensemble.answers) for column in columns)
    accuracies = np.stack([score_questions(answers, ordered.answers, dataset.metric) for answers in decoded], axis=1)
    accuracies *= ordered.scored_mask[:, None]
    member_scores = torch.cat(scores, dim=1).cpu().numpy()
    member_count = len(ensemble.members)

    def compute_accuracy(weights: np.ndarray) -> float:
        return accuracies[np.arange(len(accuracies)), np.tensordot(weights, member_scores, 1).argmax(1)].mean()

    random_weights = np.random.default_rng(0).dirichlet([2] * member_count, _TRIAL_COUNT)
    trials = [np.array(ensemble.weights), *np.eye(member_count), *random_weights]
    return max(trials, key=compute_accuracy).tolist()
