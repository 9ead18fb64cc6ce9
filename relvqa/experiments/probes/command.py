"""`relvqa probe`: evaluate runs on modified inputs, without retraining."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from relvqa.config import DataConfig, Device
from relvqa.data.augment import swap_left_right
from relvqa.data.dataset import DatasetSplits
from relvqa.evaluation.base import InferenceSession, Predictor
from relvqa.evaluation.evaluate import load_validated_split
from relvqa.evaluation.trained_model import open_run
from relvqa.experiments.probes.effects import Baseline
from relvqa.experiments.probes.inputs import RunInputs
from relvqa.experiments.probes.interventions import (
    CONTROL_DESCRIPTIONS,
    LABEL_PREFIX,
    ControlIntervention,
    InapplicableProbeError,
    Intervention,
    LabelRemoval,
    MirrorIntervention,
)
from relvqa.experiments.probes.result import NOTE, ProbeResult
from relvqa.experiments.probes.storage import save_probes
from relvqa.experiments.probes.transforms import TransformSpecs, load_transforms
from relvqa.experiments.run_paths import parse_run_paths, shorten_paths
from relvqa.explain.canvas import require_format
from relvqa.runs.directory import RunDirectory
from relvqa.utils.console import log_message
from relvqa.utils.devices import choose_device, enable_fast_settings
from relvqa.utils.errors import InputError, require_choice
from relvqa.utils.outputs import guard_output_file

_DEFAULT_LABEL_COUNT = 5
_BUILT_IN = [
    *map(ControlIntervention, CONTROL_DESCRIPTIONS),
    MirrorIntervention(),
    MirrorIntervention(swaps_sides=True),
]


def probe(
    run: str | Path | Predictor | Sequence[str | Path],
    split: str = "val",
    probes: str | Sequence[str] | None = None,
    labels: int | None = None,
    transforms: TransformSpecs = (),
    picture: str | Path | None = None,
    trust: bool = False,
    device: Device = "auto",
    **data: Any,
) -> ProbeResult:
    """Measure how a run's answers change when its edges and boxes do. The result is also saved in its directory.

    Args:
        run: A run directory, or a loaded run, for which nothing is saved. For a list of directories, the result
            has each one's under `runs`.
        probes: The names of the built-in probes to run, by default all. `without:LABEL` takes any edge label.
        labels: The number of most frequent edge labels that are each removed: by default 5, or 0 with `probes`.
        transforms: Further interventions: PyG transforms of one question's `Data`, or their `file.py:Name`.
            The keys of a dict name them.
        picture: The file in which to save the figure.
        data: `data`, `dataset` and `regions` replace those that the run was trained with.
    """
    if labels is None:
        labels = _DEFAULT_LABEL_COUNT if probes is None else 0
    if labels < 0:
        raise InputError(f"--labels must be 0 or more, got {labels}")
    if picture is not None:
        require_format(picture)
    built_in = _BUILT_IN if probes is None else _parse_probes([probes] if isinstance(probes, str) else probes)
    user_interventions = load_transforms(transforms)
    _require_unique_names([*built_in, *user_interventions])
    targets = _open_targets(run, device, trust)
    datasets = _open_datasets([predictor for predictor, _ in targets.values()], data)

    def list_input_paths() -> Iterator[Path]:
        for (predictor, _), dataset in zip(targets.values(), datasets, strict=True):
            yield from predictor.list_input_paths(dataset)

    with guard_output_file(picture, list_input_paths), enable_fast_settings():
        # Every run is validated before the first is evaluated.
        run_splits = [
            _RunSplit(name, *target, dataset, split)
            for (name, target), dataset in zip(targets.items(), datasets, strict=True)
        ]
        results = {}
        for run_split in run_splits:
            removals = run_split.list_label_removals(labels)
            results[run_split.name] = run_split.run_probes([*built_in, *removals, *user_interventions])
        is_single = isinstance(run, str | Path | Predictor)
        result = ProbeResult(results[run_splits[0].name] if is_single else {"runs": results})
        if picture is not None:
            result.draw_figure().save(picture)
    return result


def _parse_probes(names: Sequence[str]) -> list[Intervention]:
    by_name = {intervention.name: intervention for intervention in _BUILT_IN}
    for name in names:
        if name.startswith(LABEL_PREFIX):
            by_name[name] = LabelRemoval(name.removeprefix(LABEL_PREFIX))
        require_choice("probe", name, [*by_name, f"{LABEL_PREFIX}LABEL"])
    return [by_name[name] for name in dict.fromkeys(names)]


def _require_unique_names(interventions: Sequence[Intervention]) -> None:
    for name, count in Counter(intervention.name for intervention in interventions).items():
        if count > 1:
            raise InputError(f"{count} probes are named {name!r}; give each transform its own name")


def _open_targets(
    run: str | Path | Predictor | Sequence[str | Path], device: Device, trust: bool
) -> dict[str, tuple[Predictor, Path | None]]:
    """Return each run and the directory for its result, by name."""
    if isinstance(run, Predictor):
        return {run.runs[0].directory.path.name: (run, None)}
    paths = parse_run_paths(run)
    if not paths:
        raise InputError("`probe` needs at least one run")
    return {
        name: (open_run(RunDirectory(path), choose_device(device), "auto", trust), path)
        for name, path in zip(shorten_paths(paths), paths, strict=True)
    }


def _open_datasets(predictors: Sequence[Predictor], overrides: dict[str, Any]) -> list[DatasetSplits]:
    """Return the dataset of each of `predictors`. Runs with the same data options share one."""
    opened: dict[str, DatasetSplits] = {}
    datasets = []
    for predictor in predictors:
        run = predictor.runs[0]
        if not run.record.task.answers_questions:
            raise InputError(f"{run.directory.path}: {run.record.task.description}, but probes need answers")
        key = repr([getattr(run.record.config, field.name) for field in fields(DataConfig)])
        if key not in opened:
            opened[key] = predictor.open_dataset(**overrides)
        datasets.append(opened[key])
    return datasets


class _RunSplit:
    """One run or ensemble on the probed split, which has been checked for leaks."""

    def __init__(self, name: str, predictor: Predictor, path: Path | None, dataset: DatasetSplits, split: str) -> None:
        self.name = name
        self.path = path
        self.dataset = dataset
        self.split = split
        questions = dataset.get_split(split)
        if not (predictor.runs[0].record.task.can_score(questions) and questions.scored_mask.any()):
            raise InputError(f"{questions.source}: has no answers to score against; choose another --split")
        self.session, self.caveats = load_validated_split(predictor, dataset, split)
        if split == "val" and any(run.record.config.keep == "best" for run in predictor.runs):
            self.caveats.append("val chose the run's epoch, which may overstate a drop on val.")
        pairs = zip(predictor.runs, self.session.loaders, strict=True)
        self.members = [RunInputs(run, dataset, loader) for run, loader in pairs]

    def list_label_removals(self, label_count: int) -> list[Intervention]:
        if not label_count:
            return []
        counts = sum((member.count_labels() for member in self.members), Counter[str]())
        labels = [label for label, _ in counts.most_common(label_count)]
        return list(map(LabelRemoval, labels or ["LABEL"]))  # the placeholder is reported as skipped

    def run_probes(self, interventions: Sequence[Intervention]) -> dict[str, Any]:
        baseline = Baseline(self.session.questions, self.session.predict_answers(), self.dataset.metric)
        effects = {}
        skipped = {}
        for intervention in interventions:
            try:
                loaders = intervention.create_loaders(self.members)
            except InapplicableProbeError as error:
                skipped[intervention.name] = str(error)
                continue
            log_message(f"Probing {self.name}: {intervention.name}")
            answers = InferenceSession(self.session.predictor, loaders).predict_answers()
            if intervention.swaps_sides:
                answers = list(map(swap_left_right, answers))
            effects[intervention.name] = {"description": intervention.description} | baseline.measure_effect(answers)
        result = {
            "run": self.name,
            "dataset": self.dataset.benchmark.format_title(self.split),
            "split": self.split,
            **baseline.summarize_scores(),
            "probes": effects,
            "skipped": skipped,
            "note": NOTE,
            "caveats": self.caveats,
        }
        self._save_result(result)
        return result

    def _save_result(self, result: dict[str, Any]) -> None:
        if self.path is not None:
            try:
                save_probes(self.path, self.split, self.session, self.dataset, result)
            except InputError as error:  # a read-only run can still be probed
                self.caveats.append(f"The result was not saved: {error}")
