"""Checking that a stored run may be scored on a split, and collecting the caveats of that score."""

from pathlib import Path

from relvqa.data.dataset import DatasetSplits
from relvqa.data.loading.loader import BatchLoader
from relvqa.relations.leakage import require_no_classifier_leak
from relvqa.runs.directory import RunDirectory
from relvqa.runs.migrations.inputs import upgrade_result
from relvqa.runs.record import RunRecord
from relvqa.runs.split_digests import hash_split
from relvqa.runs.training_digests import TrainingDigests, describe_repeats
from relvqa.utils.errors import InputError


def describe_unknown_training_data(record: RunRecord, dataset: DatasetSplits, run_name: str) -> str:
    """Return the caveat for unknown training data. Published benchmarks share questions, so another one is rejected."""
    if dataset.benchmark.is_published and record.benchmark != dataset.benchmark.name:
        raise InputError(
            f"{run_name} was trained on {record.benchmark}, which may hold these questions, and its data is gone"
        )
    return f"The training data of {run_name} has moved or changed, so it may have seen these questions."


def is_training_directory(record: RunRecord, dataset: DatasetSplits) -> bool:
    data = record.config.data
    return data is not None and dataset.file_index.root.resolve() in (Path(data).resolve(), Path(data).resolve().parent)


def validate_evaluation_split(
    run: RunDirectory,
    record: RunRecord,
    digests: TrainingDigests | None,
    dataset: DatasetSplits,
    split: str,
    loader: BatchLoader,
) -> list[str]:
    """Reject features that differ from the run's, and questions or images that leak from training. Return caveats."""
    run_name = f"the run {run.path}"
    questions = loader.questions
    regions = loader.stored_regions
    same_benchmark = record.benchmark == dataset.benchmark.name
    result = run.read_result() if run.finished else {}
    upgrade_result(result, run.read_header(), loader.source.graph)
    stored = result.get("scored_on", {}).get(split, {})
    current = hash_split(loader, dataset)
    same_data = is_training_directory(record, dataset) or stored.get("questions") == current["questions"]
    if digests is not None:
        digests.require_same_features(questions.images.table, regions, same_data, run_name)
    if split == "train" and (same_data or current["questions"] == record.made_from.get("training questions")):
        return ["These are the questions that it was trained on."]

    if digests is None:
        caveats = [describe_unknown_training_data(record, dataset, run_name)]
    else:
        official = same_benchmark and dataset.benchmark.is_complete
        caveats = describe_repeats(digests.require_unseen(questions, regions, official, run_name, split), split)
        digests.require_unseen_by_ancestors(questions, regions, dataset, official, f"the parent of {run_name}", split)
    if (classifier := run.load_classifier()) is not None:
        require_no_classifier_leak(classifier, run.relations, dataset, [split])
    if same_data and same_benchmark and (changed := [name for name in stored if stored[name] != current[name]]):
        caveats.append(f"The {split} {' and '.join(changed)} are not those that {run.result_file} was scored on.")
    return caveats
