"""Selecting the questions whose attention is drawn, and encoding the pictures as data URLs."""

import base64
import io
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.questions import Questions
from relvqa.evaluation.base import Predictor
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError, format_list

_MAX_SIDE = 1600  # pixels


def find_rows(ids: Sequence[int | str], questions: Questions) -> list[int]:
    rows = {str(id_): row for row, id_ in enumerate(questions.ids)}
    if unknown := [id_ for id_ in ids if str(id_) not in rows]:
        raise InputError(f"--draw: no scored question in {questions.source} has the id {format_list(unknown)}")
    return [rows[str(id_)] for id_ in ids]


def sample_rows(scores: np.ndarray, count: int) -> list[int]:
    """Sample `count` rows: half where `scores` [runs, questions] differ, a quarter all wrong, a quarter all correct."""
    generator = np.random.default_rng(0)
    best = scores.max(0)
    differ = best > scores.min(0)
    masks = differ, best == 0, ~differ & (best > 0)
    differing, wrong, correct = (generator.permutation(np.flatnonzero(mask)).tolist() for mask in masks)
    interleaved = (row for rows in zip_longest(differing[::2], wrong, differing[1::2], correct) for row in rows)
    return list(islice((row for row in interleaved if row is not None), count))


def draw_pictures(
    predictor: Predictor, dataset: DatasetSplits, questions: Questions, rows: Sequence[int]
) -> tuple[dict[int, str], str | None]:
    """Each row's picture as a data URL, and the error of the first picture that could not be drawn."""
    pictures = {}
    first_error = None
    with TemporaryDirectory() as directory:
        path = Path(directory) / "picture.png"
        for row in track_progress(rows, "Drawing"):
            try:
                predictor.create_session(dataset, questions.select_rows(np.array([row]))).draw_answer(path)
            except InputError as error:  # such as regions without boxes; the rest of the page is still useful
                first_error = first_error or str(error)
            else:
                pictures[row] = _encode_data_url(path)
    return pictures, first_error


def _encode_data_url(path: Path) -> str:
    content = io.BytesIO()
    with Image.open(path) as picture:
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        picture.convert("RGB").save(content, "webp", quality=80, method=2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
