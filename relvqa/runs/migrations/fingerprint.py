"""Format 1's digests of a run's inputs. They cover only the training data, and only a sample of its features."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relvqa.data.dataset import DatasetSplits, find_image_indices
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_values

_SAMPLED_IMAGES = 256


def _sample_images(questions: Questions, regions: Regions) -> tuple[np.ndarray, np.ndarray]:
    images = np.array([regions.index[key] for key in questions.images.table])
    return images, images[:: max(1, len(images) // _SAMPLED_IMAGES)]


def compute_data_fingerprint(questions: Questions, vocabulary: Vocabulary, regions: Regions) -> dict[str, str]:
    """Compute the digests that need no graph."""
    encoded = vocabulary.encode_questions(questions)
    images, sample = _sample_images(questions, regions)
    boxes = regions.read_boxes(images) if regions.has_boxes else b""
    return {
        "questions": hash_values(encoded.tokens, encoded.lengths, questions.images.table, questions.images.codes),
        "regions": hash_values(regions.counts[images], boxes, regions.read_features(sample)),
    }


def compute_fingerprint(loader: BatchLoader, vocabulary: Vocabulary) -> dict[str, str]:
    keys = "words", "answers", "metric", "max_words"
    choices = () if loader.choices is None else loader.choices.digest_values
    _, sample = _sample_images(loader.questions, loader.stored_regions)
    tables = [source for source in loader.source.graph.sources if not source.computed]
    return compute_data_fingerprint(loader.questions, vocabulary, loader.stored_regions) | {
        "answers": hash_values(loader.encoded.votes, loader.encoded.voters, *choices),
        "vocabulary": hash_values({key: getattr(vocabulary, key) for key in keys}),
        "edges": hash_values(*(table.gather_edges(sample, sample * 0).triples.T for table in tables)),
    }


def find_training_data(
    header: Mapping[str, Any],
    vocabulary: Vocabulary,
    open_dataset: Callable[..., DatasetSplits],
    scored_dataset: DatasetSplits,
    run_name: str,
) -> tuple[list[Questions], Regions] | None:
    """Search the run's data directory, then that of `scored_dataset`, for the fingerprint in `header` (`run.json`)."""
    config = header["config"]
    feature_kind = header.get("features", "regions")
    for directory in (None, scored_dataset.file_index.root):
        try:
            dataset = open_dataset(data=directory)
            regions = dataset.get_regions(feature_kind)
            # Format 1 also trained on the questions that are now excluded as repeats.
            splits = [dataset.read_unfiltered_split(name) for name in config["train_on"].split("+")]
            questions = Questions.concat(splits)
            find_image_indices(questions, regions)
        except InputError:
            continue
        if not (config["extra"] or config["mirror"]):  # the fingerprint includes the questions that these add
            current = compute_data_fingerprint(questions, vocabulary, regions)
            if current["questions"] != header["fingerprint"]["questions"]:
                continue
            if current["regions"] != header["fingerprint"]["regions"]:
                if regions.origin != scored_dataset.get_regions(feature_kind).origin:
                    continue
                raise InputError(f"{regions.origin}: these are other features than {run_name} was made with")
        return splits, regions
    return None
