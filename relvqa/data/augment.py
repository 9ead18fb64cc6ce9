"""Data augmentation: extra training questions from other datasets, and questions about mirrored images."""

import re
from collections.abc import Container
from dataclasses import replace

import numpy as np

from relvqa.data.dataset import DatasetSplits
from relvqa.data.formats import visual_genome
from relvqa.data.questions.questions import Questions, read_cached
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.store import to_mirrored_id
from relvqa.utils.errors import InputError

MIRRORED = "mirrored"  # the tag of a question whose boxes the loader must flip
_LEFT_OR_RIGHT = re.compile(r"\b(left|right)\b", re.IGNORECASE)
_EXTRA_FILES = {"genome": [r"question_answers\.json", r"image_data\.json"], "visdial": [r"visdial_[\d.]+_train\.json"]}


def swap_left_right(text: str) -> str:
    return _LEFT_OR_RIGHT.sub(_get_opposite_side, text)


def _get_opposite_side(side: re.Match[str]) -> str:
    opposite = "right" if side[0].lower() == "left" else "left"
    if side[0].isupper():
        return opposite.upper()
    return opposite.title() if side[0].istitle() else opposite


def swap_question_sides(questions: Questions) -> Questions:
    """`questions` with "left" and "right" swapped in their texts, answers and choices."""
    return replace(
        questions,
        texts=questions.texts.map_strings(swap_left_right),
        words=questions.words.map_strings(swap_left_right),
        answers=questions.answers.map_strings(swap_left_right),
        choices=questions.choices and questions.choices.map_strings(swap_left_right),
    )


def find_side_mentions(questions: Questions) -> np.ndarray:
    """A mask of the questions with "left" or "right" in their words or answers."""
    mask = np.zeros(len(questions), bool)
    for column in (questions.words, questions.answers):
        is_changed = column.map_to_array(lambda text: swap_left_right(text) != text) > 0
        mask[column.get_row_indices()[is_changed]] = True
    return mask


def mirror_questions(questions: Questions, sees_position: bool, stored_ids: Container[str] = ()) -> Questions:
    """`questions` with "left" and "right" swapped, about the mirrored images if all of them are in `stored_ids`.

    Otherwise the loader flips the boxes and keeps the features. Without `sees_position`, only the questions that
    the swap does not change are returned: the others would give the model two contradictory answers for one input.
    """
    is_stored = all(to_mirrored_id(image_id) in stored_ids for image_id in questions.images.table)
    mirrored = replace(
        swap_question_sides(questions),
        ids=[f"{MIRRORED}-{question_id}" for question_id in questions.ids],
        images=questions.images.map_strings(to_mirrored_id) if is_stored else questions.images,
        tags=questions.tags | ({} if is_stored else {MIRRORED: TextColumn.from_values([MIRRORED] * len(questions))}),
    )
    return mirrored.select_rows(sees_position | ~find_side_mentions(questions))


def load_extra_questions(source: str, dataset: DatasetSplits, vocabulary: Vocabulary, held_out: set[str]) -> Questions:
    """The questions of `source` with an answer in `vocabulary` and an image that has regions and is not `held_out`."""
    patterns = _EXTRA_FILES[source]
    paths = [path for pattern in patterns if (path := dataset.file_index.find_one(pattern))]
    if len(paths) < len(patterns):
        names = "question_answers.json and image_data.json" if source == "genome" else "visdial_1.0_train.json"
        raise InputError(f"{dataset.file_index.root}: --extra {source} needs {names}")
    if not dataset.benchmark.has_coco_ids:
        raise InputError(f"--extra {source} joins on COCO's image ids, which {dataset.benchmark.title} does not use")
    questions = read_cached(visual_genome.read_questions if source == "genome" else visual_genome.read_dialogs, *paths)
    questions = questions.retokenize(vocabulary.word_pattern)
    has_image = questions.match_images(lambda image_id: image_id in dataset.regions.index and image_id not in held_out)
    has_known_answer = vocabulary.encode_questions(questions).votes[:, 0] < len(vocabulary.answers)
    return questions.select_rows(has_image & has_known_answer)
