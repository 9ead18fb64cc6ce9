"""Digests of the questions and images that a run was trained on (`seen.npz`), and the leakage checks that use them."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from relvqa.data.dataset import DatasetSplits, find_image_indices
from relvqa.data.leakage import (
    HASH_MULTIPLIER,
    QUESTION_KEY,
    build_question_keys,
    combine_hashes,
    has_content,
    hash_strings,
    hash_text,
    hash_words,
)
from relvqa.data.questions.questions import Questions
from relvqa.data.regions.digests import get_image_digests
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier_spec import DigestAlgorithm
from relvqa.relations.leakage import hash_annotated_images
from relvqa.runs.migrations.question_keys import list_former_text_hashes
from relvqa.utils.errors import InputError, format_list, wrap_read_errors
from relvqa.utils.files import write_bytes

_IMAGE_DIGEST = np.dtype([("id", "u8"), ("regions", "u8"), ("boxes", "u8"), ("trained", "?")])
_IMAGE_SAMPLE_SIZE = 64
_ANY_CHOICES = np.uint64(1)  # added to the hash of a question's words, in place of the hash of its choices


def _hash_content(questions: Questions, regions: Regions) -> np.ndarray:
    """Return the content digest of each id in `questions.images.table`."""
    find_image_indices(questions, regions)
    return _hash_images(questions.images.table, regions)["regions"]


def _build_training_keys(questions: Questions, image_hashes: np.ndarray) -> np.ndarray:
    """A multiple-choice question gets a second key, which its open-ended form matches."""
    variants = [hash_text(questions)]
    if questions.choices is not None:
        variants.append(hash_words(questions) + _ANY_CHOICES)
    return np.concatenate([build_question_keys(questions, image_hashes, hashes) for hashes in variants])


def _build_scored_keys(questions: Questions, regions: Regions) -> np.ndarray:
    """Return [variants, questions]: each key that a question may have had in training, with or without choices."""
    words = hash_words(questions)
    with_choices = words + _ANY_CHOICES if questions.choices is None else hash_text(questions)
    variants = words, with_choices, *list_former_text_hashes(questions)
    image_hashes = _hash_content(questions, regions)
    return np.stack([build_question_keys(questions, image_hashes, hashes) for hashes in variants])


def _hash_images(image_ids: Sequence[str], regions: Regions) -> np.ndarray:
    rows = np.zeros(len(image_ids), _IMAGE_DIGEST)
    digests = get_image_digests(regions, np.array([regions.index[key] for key in image_ids], np.int64))
    rows["id"] = hash_strings(image_ids)
    rows["regions"] = digests["regions"]
    rows["boxes"] = digests["boxes"]
    return rows


def _sample_shared_ids(regions: Regions, images: np.ndarray, sample_size: int) -> list[str]:
    image_ids = np.array(list(regions.index), object)[np.isin(hash_strings(regions.index), images["id"])]
    return image_ids[:: max(1, len(image_ids) // sample_size)].tolist()


def _match_boxes(stored: np.ndarray, current: np.ndarray) -> np.ndarray:
    return (stored["boxes"] == current["boxes"]) & (current["boxes"] != 0)


def _match_keys(training_keys: np.ndarray, scored_keys: np.ndarray, field_names: list[str]) -> np.ndarray:
    """Return a mask of the `scored_keys` that equal one of the `training_keys` in all `field_names`."""
    return np.isin(*(combine_hashes(*(keys[name] for name in field_names)) for keys in (scored_keys, training_keys)))


def _replace_content_with_id(keys: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return `keys` with each image's id in place of its content digest. `images` is sorted by id."""
    digests = images["regions"][np.searchsorted(images["id"], keys["image_id"])]
    replaced = keys.copy()
    replaced["content"] += (keys["image_id"] - digests) * HASH_MULTIPLIER
    return replaced


def _find_seen(training_keys: np.ndarray, scored_keys: np.ndarray, is_blank: np.ndarray, official: bool) -> np.ndarray:
    """Return a mask of the questions for which any of the `scored_keys` [variants, questions] occurs in training.

    Args:
        is_blank: Marks the scored questions whose image has no content. Their image ids must match too.
        official: Both are from one complete benchmark. Its own repeats, which have other question ids, do not count.
    """
    if official:
        return _match_keys(training_keys, scored_keys, ["content", "image_id", "question_id"]).any(0)
    same_id = _match_keys(training_keys, scored_keys, ["content", "image_id"])
    return np.where(is_blank, same_id, _match_keys(training_keys, scored_keys, ["content"])).any(0)


def _find_blank(questions: Questions, regions: Regions) -> np.ndarray:
    return ~has_content(regions, find_image_indices(questions, regions))


def _require_none_seen(is_seen: np.ndarray, questions: Questions, run_name: str, split: str) -> None:
    if is_seen.any():
        seen_ids = format_list(questions.ids[row] for row in np.flatnonzero(is_seen))
        raise InputError(
            f"{questions.source}: {run_name} was trained on {is_seen.sum():,} of these {len(questions):,} {split} "
            "questions, in the same words and about the same image. Train again with this split in the data, which "
            f"leaves them out of training. Question ids: {seen_ids}"
        )


@dataclass
class AncestorDigests:
    """What a run's parent, or a more distant ancestor, was trained on."""

    questions: np.ndarray
    images: np.ndarray
    same_benchmark: np.ndarray | bool  # the ancestor and the run share a benchmark
    annotated: np.ndarray  # digests of the training images of its relation classifier
    marks_version: np.ndarray | int  # the `DigestAlgorithm` of `annotated`

    @classmethod
    def from_parent(cls, run: "TrainingDigests", same_benchmark: bool, classifier: RelationClassifier | None) -> Self:
        spec = None if classifier is None else classifier.spec
        annotated, algorithm = ([], 0) if spec is None else (spec.seen, int(spec.digest_algorithm))
        return cls(run.questions, run.images, same_benchmark, np.array(annotated, str), algorithm)

    @classmethod
    def from_image_ids(cls, questions: Questions) -> Self:
        """Describe an imported model, whose training features may be unavailable. Image ids replace their digests."""
        ids = hash_strings(questions.images.table)
        images = np.zeros(len(ids), _IMAGE_DIGEST)
        images["id"] = images["regions"] = np.sort(ids)
        return cls(_build_training_keys(questions, ids), images, True, np.array([], str), 0)

    def find_seen(self, questions: Questions, regions: Regions, official: bool) -> np.ndarray:
        """Return a mask of `questions`. Image ids match too, since the ancestor may have had other features."""
        official = official and bool(self.same_benchmark)
        is_blank = _find_blank(questions, regions)
        keys = _build_scored_keys(questions, regions)
        images = np.sort(_hash_images(questions.images.table, regions), order="id")
        by_id = _replace_content_with_id(self.questions, self.images), _replace_content_with_id(keys, images)
        return _find_seen(self.questions, keys, is_blank, official) | _find_seen(*by_id, is_blank, official)

    def find_annotated_images(self, image_ids: list[str], regions: Regions) -> list[str]:
        """Return the `image_ids` on whose annotations the ancestor's relation classifier was trained."""
        if not len(self.annotated) or not regions.has_boxes:
            return []
        image_ids = [key for key in image_ids if key in regions.index]
        indices = np.array([regions.index[key] for key in image_ids], int)
        digests = hash_annotated_images(regions, indices, DigestAlgorithm(int(self.marks_version)))
        return np.array(image_ids)[np.isin(digests, self.annotated) & has_content(regions, indices)].tolist()


@dataclass
class TrainingDigests:
    """The questions that a run was trained on, and the images that it was trained or scored on."""

    questions: np.ndarray
    images: np.ndarray
    ancestors: list[AncestorDigests] = field(default_factory=list)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros(0, QUESTION_KEY), np.zeros(0, _IMAGE_DIGEST))

    @classmethod
    def from_questions(cls, trained: Iterable[Questions], scored: Iterable[Questions], regions: Regions) -> Self:
        trained = list(trained)
        training_ids = {key for questions in trained for key in questions.images.table}
        image_ids = sorted(training_ids.union(*(questions.images.table for questions in scored)))
        images = _hash_images(image_ids, regions)
        images["trained"] = [key in training_ids for key in image_ids]
        rows = np.concatenate(
            [_build_training_keys(questions, _hash_content(questions, regions)) for questions in trained]
        )
        return cls(rows, images[np.argsort(images["id"])])

    @classmethod
    def load(cls, path: Path) -> Self:
        with wrap_read_errors(path), np.load(path) as arrays:
            digests = cls(arrays["questions"].astype(QUESTION_KEY), arrays["images"].astype(_IMAGE_DIGEST))
            while f"{len(digests.ancestors)}.questions" in arrays:
                parts = {part.name: arrays[f"{len(digests.ancestors)}.{part.name}"] for part in fields(AncestorDigests)}
                digests.ancestors.append(AncestorDigests(**parts))
        return digests

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"questions": self.questions, "images": self.images}
        for index, ancestor in enumerate(self.ancestors):
            arrays |= {f"{index}.{name}": value for name, value in vars(ancestor).items()}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_bytes(path, buffer.getvalue())

    def require_unseen(self, questions: Questions, regions: Regions, official: bool, run_name: str, split: str) -> int:
        """Reject `questions` that occur in training. Return the number that an `official` split repeats.

        Args:
            official: The run was trained on the training split of the complete benchmark that holds `questions`.
        """
        keys = _build_scored_keys(questions, regions)
        is_blank = _find_blank(questions, regions)
        _require_none_seen(_find_seen(self.questions, keys, is_blank, official), questions, run_name, split)
        is_repeat = _find_seen(self.questions, keys, is_blank, official=False)
        if is_repeat.all():
            _require_none_seen(is_repeat, questions, run_name, split)
        return int(is_repeat.sum())

    def require_unseen_by_ancestors(
        self, questions: Questions, regions: Regions, dataset: DatasetSplits, official: bool, run_name: str, split: str
    ) -> None:
        """Reject `questions` that an ancestor was trained on. `run_name` names the run's parent in the error."""
        for ancestor in self.ancestors:
            _require_none_seen(ancestor.find_seen(questions, regions, official), questions, run_name, split)
            if images := ancestor.find_annotated_images(questions.images.table, dataset.regions):
                raise InputError(
                    f"{questions.source}: {run_name} had a relation classifier that was trained on the annotations of "
                    f"{len(images):,} of these {split} images ({format_list(images)})"
                )

    def has_same_features(self, regions: Regions) -> bool | None:
        """Compare `regions` with the recorded digests, on a sample of the image ids that both have.

        Returns None if no id is shared, or if the boxes differ too, as they would for different images.
        """
        if not (image_ids := _sample_shared_ids(regions, self.images, _IMAGE_SAMPLE_SIZE)):
            return None
        current = _hash_images(image_ids, regions)
        stored = self.images[np.searchsorted(self.images["id"], current["id"])]
        is_equal = stored["regions"] == current["regions"]
        is_same_image = is_equal | _match_boxes(stored, current)
        return bool(is_equal[is_same_image].mean() > 0.5) if is_same_image.any() else None

    def require_same_features(
        self, image_ids: list[str], regions: Regions, same_data: bool, run_name: str, sample: int = _IMAGE_SAMPLE_SIZE
    ) -> None:
        """Reject `regions` whose features differ from those recorded for `image_ids` and `sample` training images.

        Unless `regions` are from the run's dataset (`same_data`), an id may denote another image: boxes must match too.
        """
        if sample:
            training_ids = _sample_shared_ids(regions, self.images[self.images["trained"]], sample)
            image_ids = list(dict.fromkeys([*image_ids, *training_ids]))
        current = _hash_images(image_ids, regions)
        stored = self.images[np.searchsorted(self.images["id"], current["id"]).clip(max=len(self.images) - 1)]
        is_known = (stored["id"] == current["id"]) & (same_data | _match_boxes(stored, current))
        is_changed = is_known & (stored["regions"] != current["regions"])
        # A few corrected evaluation images do not imply another extractor. They only add a caveat to the result.
        is_only_scored = is_known & ~stored["trained"]
        if (is_changed & stored["trained"]).any() or is_changed.sum() > is_only_scored.sum() / 2:
            changed_ids = format_list(image_ids[row] for row in np.flatnonzero(is_changed))
            raise InputError(
                f"{regions.origin}: these are other features than {run_name} was made with; images {changed_ids} "
                "differ. Use the run's own features, or train again on these"
            )


def describe_repeats(count: int, split: str) -> list[str]:
    """Return the caveat for `count` questions of a complete benchmark's `split` that its training split repeats."""
    note = f"The benchmark's official training split, which is kept whole, repeats {count:,} {split} questions."
    return [note] if count else []
