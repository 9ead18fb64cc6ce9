"""Creating splits: from a split column, by holding out a validation split, and with changing answer priors."""

import hashlib
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from relvqa.data.questions.questions import SPLIT, Questions
from relvqa.utils.errors import InputError, format_list

_MAX_HELD_OUT_QUESTIONS = 8000
_TEST_FRACTION = 1 / 3
FILE_SPLIT_NAMES = {  # recognized in file names and in split columns
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_NAMES = FILE_SPLIT_NAMES | {"restval": "train", "eval": "val", "minival": "val", "testdev": "test"}


def parse_split_name(value: str) -> str | None:
    """The split that a split column's `value` names: "train", "val", "test" or None."""
    return SPLIT_NAMES.get(re.sub(r"[\s_-]", "", value.lower()))


def partition_by_split_column(questions: Questions) -> dict[str, Questions]:
    """The questions of each split in the split column. Without that column, all are training questions."""
    if SPLIT not in questions.tags:
        return {"train": questions}
    if unknown := [repr(value) for value in questions.tags[SPLIT].table if parse_split_name(value) is None]:
        raise InputError(f"{questions.source}: a split must be train, val or test, not {format_list(unknown)}")
    splits = questions.tags[SPLIT].map_strings(lambda value: parse_split_name(value) or value)
    untagged = replace(questions, tags={name: tag for name, tag in questions.tags.items() if name != SPLIT})
    return {name: untagged.select_rows(splits.codes == code) for code, name in enumerate(splits.table)}


def require_separate_images(captions: Mapping[str, Questions]) -> None:
    """Refuse an image in two splits of `captions`: the image is a caption's target, so this would leak it."""
    split_counts = Counter(image_id for split in captions.values() for image_id in split.images.table)
    if shared := [image_id for image_id, count in split_counts.items() if count > 1]:
        source = next(iter(captions.values())).source
        raise InputError(f"{source}: {len(shared)} images are in more than one split: {format_list(shared)}")


def hold_out_validation(questions: Questions, image_hashes: np.ndarray) -> tuple[Questions, Questions]:
    """Split `questions` into train and val by image, deterministically. Val gets up to a tenth, and at most 8,000.

    `image_hashes` has the content digest of each id in `questions.images.table`, so that copies stay in one split.
    """
    images = questions.images
    if len(np.unique(image_hashes)) < 2:
        raise InputError(f"{questions.source}: needs at least two images with different content, to hold one out")
    order = np.lexsort((images.table, [zlib.crc32(image_id.encode()) for image_id in images.table]))
    _, first_positions, groups = np.unique(image_hashes[order], return_index=True, return_inverse=True)
    image_ranks = np.empty(len(order), np.int64)
    image_ranks[order] = first_positions.argsort().argsort()[groups]
    question_ranks = image_ranks[images.codes]
    target_count = min(_MAX_HELD_OUT_QUESTIONS, len(questions) // 10)
    group_count = max(1, int(np.searchsorted(np.bincount(question_ranks).cumsum(), target_count, side="right")))
    is_held_out = question_ranks < group_count
    return questions.select_rows(~is_held_out), questions.select_rows(is_held_out)


def resplit_by_priors(questions: Questions, seed: int) -> tuple[Questions, Questions]:
    """Train and test, such that a question type's answers are distributed differently in the two.

    Questions are grouped by type and majority answer. In a seeded order, a group is assigned to test if that
    brings test closer to a third of the type. A question goes to its group's split with probability 0.9.
    """
    question_types = questions.get_types().to_list()
    majorities = [find_majority_answer(sorted(answers)) for answers in questions.answers.to_rows()]
    pairs = zip(questions.images.to_list(), questions.words.to_rows(), strict=True)
    contents = [" ".join([image, *words]) for image, words in pairs]
    # Rows with the same image and words share a group and a random number, and so a split.
    groups: dict[str, tuple[str, str]] = {}
    for content, group in zip(contents, zip(question_types, majorities, strict=True), strict=True):
        groups[content] = min(group, groups.get(content, group))
    uniforms = np.array([_hash_to_uniform(f"{seed} {content}") for content in contents])
    in_test = _assign_to_test([groups[content] for content in contents], np.random.default_rng(seed), uniforms)
    if in_test.all() or not in_test.any():
        raise InputError(f"{questions.source}: has too few questions to re-split")
    return questions.select_rows(~in_test), questions.select_rows(in_test)


def find_majority_answer(answers: list[str]) -> str:
    return Counter(answers).most_common(1)[0][0]


def _hash_to_uniform(text: str) -> float:
    """A pseudorandom number in [0, 1) that depends only on `text`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def _assign_to_test(groups: Sequence[tuple[str, str]], rng: np.random.Generator, uniforms: np.ndarray) -> np.ndarray:
    """A mask of the test rows. `groups` has each row's question type and majority answer."""
    rows_by_type: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (question_type, answer) in enumerate(groups):
        rows_by_type[question_type][answer].append(row)
    in_test = np.zeros(len(groups), bool)
    for question_type in sorted(rows_by_type):
        answer_groups = [rows for _, rows in sorted(rows_by_type[question_type].items())]
        remaining_count = _TEST_FRACTION * sum(map(len, answer_groups))
        for index in rng.permutation(len(answer_groups)):
            rows = answer_groups[index]
            is_test_group = len(rows) < 2 * remaining_count
            if is_test_group:
                remaining_count -= len(rows)
            in_test[rows] = uniforms[rows] < (0.9 if is_test_group else 0.1)
    return in_test
