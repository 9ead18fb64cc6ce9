"""Writing the run directory of an imported checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relvqa.config import Config
from relvqa.data.dataset import DatasetSplits, open_dataset
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.experiments.importing.vocabulary import rebuild_vocabulary
from relvqa.experiments.importing.weights import OpenVQACheckpoint
from relvqa.models import Sizes
from relvqa.runs.directory import RunDirectory
from relvqa.runs.record import RunRecord, get_model_spec
from relvqa.runs.training_digests import AncestorDigests, TrainingDigests
from relvqa.training.setup.resolve import resolve_config
from relvqa.utils.errors import InputError, require_choice
from relvqa.utils.files import hash_file, write_atomically, write_json

# Visual Genome's questions are not a split of the dataset, so "+vg" changes only the run's caveat.
_TRAINED_SPLITS = {"train": "train", "train+val": "train+val", "train+val+vg": "train+val"}
_LARGE_CHANNELS = 1024


def import_checkpoint(
    checkpoint: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    regions: str | Path | None = None,
    answers: str | Path | None = None,
    train_on: str | None = None,
    heads: int = 8,
) -> dict[str, Any]:
    """Write a checkpoint of OpenVQA's MCAN as a run, and return what its `result.json` holds.

    Args:
        data: VQA v2, with the question files that OpenVQA read.
        regions: The region files, if not all those in `data`.
        answers: OpenVQA's `answer_dict.json`. By default it is the one in `data`, or is rebuilt from the annotations.
        train_on: The checkpoint's training splits. The default, train+val, prevents scoring on val.
        heads: OpenVQA's MULTI_HEAD, which cannot be inferred from the weights.
    """
    require_choice("--train-on", train_on or "train+val", _TRAINED_SPLITS)
    run = RunDirectory(out)
    run.require_unused()
    weights = OpenVQACheckpoint(Path(checkpoint))
    settings: dict[str, Any] = {
        "data": data,
        "dataset": "vqa2",
        "regions": regions,
        "answers": answers,
        "model": "mcan-large" if weights.options["channels"] == _LARGE_CHANNELS else "mcan",
        "options": weights.options | {"heads": heads},
        "train_on": _TRAINED_SPLITS[train_on or "train+val"],
        "precision": "32",
    }
    config = resolve_config(Config(**settings))
    dataset = open_dataset(config)
    dataset.regions.require_features(f"the checkpoint {checkpoint}", weights.region_channels, extractor=None)
    vocabulary = rebuild_vocabulary(weights, dataset, Path(config.answers) if config.answers else None)

    record = _build_record(config, dataset, vocabulary)
    record.notes.append(_describe_origin(weights.path, train_on))
    record.made_from["imported checkpoint"] = hash_file(weights.path)
    with torch.random.fork_rng(devices=[]):
        network = record.build_network()
    weights.load_into(network.model)
    result: dict[str, Any] = {
        "dataset": record.dataset,
        "features": record.features,
        "graph_source": None,
        "caveats": record.caveats,
        "parameters": network.model.count_parameters(),
        "train_seconds": 0,
        "precision": config.precision,
        "scores": {},
    }
    digests = _build_training_digests(config.train_on.split("+"), dataset)
    with write_atomically(run.path.resolve(), last=run.record_file.name) as temporary:
        staged = RunDirectory(temporary)
        staged.write_metadata(record, vocabulary, digests)
        staged.save_weights(network)
        write_json(staged.result_file, result)
    return {"run": str(run.path), **result}


def _build_record(config: Config, dataset: DatasetSplits, vocabulary: Vocabulary) -> RunRecord:
    regions = dataset.regions
    return RunRecord(
        config=config,
        recipe=get_model_spec(config).cls.recipe,
        sizes=Sizes(len(vocabulary.words), len(vocabulary.answers), regions.channels),
        question_types=1,
        labels=[],
        semantic_source=None,
        features=regions.kind,
        stored_channels=regions.channels,
        feature_scale=1.0,
        extractor=regions.extractor,
        benchmark=dataset.benchmark.name,
        dataset=dataset.benchmark.format_title("val"),
    )


def _describe_origin(path: Path, train_on: str | None) -> str:
    origin = f"The weights were imported from OpenVQA's {path.name}, which does not record what it was trained on"
    if train_on is None:
        return f"{origin}; train and val are assumed, as for the published checkpoints."
    return f"{origin}; it was said to be {train_on}."


def _build_training_digests(trained_splits: list[str], dataset: DatasetSplits) -> TrainingDigests:
    """The user may lack features for some training images, so the training splits are also recorded by image id."""
    regions = dataset.regions
    splits = {name: dataset.get_split(name) for name in dataset.split_names}
    covered = {name: part.select_rows(part.match_images(regions.index.__contains__)) for name, part in splits.items()}
    if not any(map(len, covered.values())):
        raise InputError(f"{regions.origin}: has regions for none of the questions in {dataset.file_index.root}")
    trained = [part for name, part in covered.items() if name in trained_splits]
    ancestors = [AncestorDigests.from_image_ids(dataset.get_split(name)) for name in trained_splits]
    return replace(TrainingDigests.from_questions(trained, list(covered.values()), regions), ancestors=ancestors)
