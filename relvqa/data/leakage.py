"""The leak rule: a training question that a held-out split also holds is excluded from training.

Two questions are the same if they have the same words, about the same image content, and the same choices if both have
any. Ids, paths and file formats are ignored, except that an image without content is identified by its id: one without
regions, or one in a store whose images all have the same placeholder features. `runs.training_digests` checks a
trained run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np
from xxhash import xxh3_64_intdigest

from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.questions.words import WORD_PATTERN, tokenize_text
from relvqa.data.regions.digests import get_image_digests
from relvqa.data.regions.regions import Regions
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import compute_offsets

# Runs store these keys in seen.npz. The content is `image digest * HASH_MULTIPLIER + text hash`, modulo 2^64.
QUESTION_KEY = np.dtype([("content", "u8"), ("image_id", "u8"), ("question_id", "u8")])
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

ComparedText = Literal["words and choices", "words", "none"]  # what must be equal, in addition to the image


@dataclass
class TrainingSet:
    parts: list[Questions]  # the questions to train on, for each training split
    excluded_count: int = 0  # the number of questions that the leak rule excluded


def exclude_leaked_questions(
    parts: list[Questions], held_out: Mapping[str, Questions], stores: Sequence[Regions], compared: ComparedText
) -> TrainingSet:
    """`parts` without the questions of the `held_out` splits. A split that `parts` contains entirely is refused."""
    training = Questions.concat(parts)
    is_repeat = np.zeros(len(training), bool)
    hash_training = cache(lambda hash_texts: hash_texts(training))
    for name, questions in held_out.items():
        hash_texts = _select_text_hash(training, questions, compared)
        texts = hash_training(hash_texts), hash_texts(questions)
        training_mask, held_out_mask = _find_repeats(training, questions, texts, stores)
        is_repeat |= training_mask
        if held_out_mask.all():
            raise InputError(
                f"{questions.source}: the training questions include all {len(questions):,} {name} questions, in "
                f"the same words and about images with the same content; expected a separate {name} split"
            )
    if len(training) and is_repeat.all():
        raise InputError(f"{training.source}: every training question is also in {' or '.join(held_out)}")
    masks = np.split(is_repeat, np.cumsum([len(part) for part in parts])[:-1])
    parts = [part.select_rows(~mask) if mask.any() else part for part, mask in zip(parts, masks, strict=True)]
    return TrainingSet([part for part in parts if len(part)], int(is_repeat.sum()))


def describe_exclusions(count: int) -> list[str]:
    """The caveat for `count` training questions that the leak rule excluded."""
    note = f"{count:,} training questions were left out, because val or test also holds them."
    return [note] if count else []


def hash_strings(values: Iterable[object]) -> np.ndarray:
    return np.array([xxh3_64_intdigest(str(value).encode(errors="replace")) for value in values], np.uint64)


def combine_hashes(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    for other in others:
        first = first * HASH_MULTIPLIER + other
    return first


def hash_words(questions: Questions) -> np.ndarray:
    """[questions] hashes of the words. Case, spacing and punctuation are ignored."""
    _, first_rows, inverse = np.unique(questions.texts.codes, return_index=True, return_inverse=True)
    distinct_words = questions.retokenize(WORD_PATTERN).words.select_rows(first_rows).to_rows()
    return hash_strings("".join(words).casefold() for words in distinct_words)[inverse]


def hash_choice_sets(choices: TextColumn, normalize: Callable[[str], str]) -> np.ndarray:
    """[questions] hashes of the normalized choices, in any order."""
    hashes = hash_strings(map(normalize, choices.table))[choices.codes]
    return np.add.reduceat(hashes, compute_offsets(choices.counts)[:-1])


def hash_text(questions: Questions) -> np.ndarray:
    """[questions] hashes of the words and of any choices."""
    hashes = hash_words(questions)
    if questions.choices is not None:
        hashes += hash_choice_sets(questions.choices, lambda choice: " ".join(tokenize_text(choice)))
    return hashes


def has_content(regions: Regions, images: np.ndarray) -> np.ndarray:
    """A mask of the `images` that their features identify."""
    digests = (get_image_digests(regions, np.array([image]))["regions"][0] for image in range(len(regions)))
    is_placeholder = len(regions) > 1 and all(first == second for first, second in pairwise(digests))
    return (regions.stored_counts[images] > 0) & (not is_placeholder)


def hash_images(image_ids: Sequence[str], regions: Regions) -> np.ndarray:
    """[images] digests of the content. The id is hashed instead for an image that is absent or has no content."""
    hashes = hash_strings(image_ids)
    images = np.array([regions.index.get(image_id, -1) for image_id in image_ids], np.int64)
    mask = (images >= 0) & has_content(regions, images)
    hashes[mask] = get_image_digests(regions, images[mask])["regions"]
    return hashes


def build_question_keys(questions: Questions, image_hashes: np.ndarray, text_hashes: np.ndarray) -> np.ndarray:
    """A `QUESTION_KEY` for each question. `image_hashes` has an entry for each id in `questions.images.table`."""
    keys = np.zeros(len(questions), QUESTION_KEY)
    keys["content"] = combine_hashes(image_hashes[questions.images.codes], text_hashes)
    keys["image_id"] = hash_strings(questions.images.table)[questions.images.codes]
    keys["question_id"] = hash_strings(questions.ids)
    return keys


def _hash_no_text(questions: Questions) -> np.ndarray:
    return np.zeros(len(questions), np.uint64)


def _select_text_hash(first: Questions, second: Questions, compared: ComparedText) -> Callable[[Questions], np.ndarray]:
    if compared == "none":
        return _hash_no_text
    return hash_words if compared == "words" or first.choices is None or second.choices is None else hash_text


def _find_repeats(
    first: Questions, second: Questions, texts: tuple[np.ndarray, np.ndarray], stores: Sequence[Regions]
) -> tuple[np.ndarray, np.ndarray]:
    """For `first` and `second`, a mask of the questions that the other also holds, by content in any of `stores`.

    Features are read only for the questions whose hash in `texts` occurs in both.
    """
    candidates = np.isin(texts[0], texts[1]), np.isin(texts[1], texts[0])
    masks = np.zeros(len(first), bool), np.zeros(len(second), bool)
    for regions in stores:
        contents = []
        for questions, text_hashes, is_candidate in zip((first, second), texts, candidates, strict=True):
            images = questions.images.select_rows(np.flatnonzero(is_candidate))
            contents.append(combine_hashes(hash_images(images.table, regions)[images.codes], text_hashes[is_candidate]))
        masks[0][candidates[0]] |= np.isin(contents[0], contents[1])
        masks[1][candidates[1]] |= np.isin(contents[1], contents[0])
    return masks
