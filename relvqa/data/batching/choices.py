"""The encoded choices of multiple-choice questions."""

import re

import numpy as np
import torch

from relvqa.data.batching.batch import Choices
from relvqa.data.questions.answers import format_answer, get_answer_key, trim_answer
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.utils.packing import Segments, Sequences
from relvqa.utils.ragged import compute_offsets, concat_ranges

_BOX = re.compile(r"\[(-?\d+), (-?\d+), (-?\d+), (-?\d+)\]")


def parse_choice_boxes(choices: TextColumn) -> np.ndarray | None:
    """Return the boxes [texts, 4] if every choice has the form "[x1, y1, x2, y2]", and otherwise None."""
    matches = [_BOX.fullmatch(text) for text in choices.table]
    return np.array([box.groups() for box in matches if box], np.float32) if all(matches) else None


class ChoiceTable:
    """The tokens, boxes, answer indices and vote counts of each question's choices."""

    def __init__(self, questions: Questions, vocabulary: Vocabulary) -> None:
        assert questions.choices is not None
        self.column = column = questions.choices
        self.starts = compute_offsets(column.counts)[:-1]
        self.boxes = parse_choice_boxes(column)
        self.tokens, self.lengths = vocabulary.encode_words(vocabulary.tokenize_texts(column.table))
        self.token_starts = compute_offsets(self.lengths)[:-1]
        answer_indices = {key: index for index, key in enumerate(vocabulary.answer_keys)}

        def find_answer_index(text: str) -> int:
            spellings = format_answer(text, literal=True), format_answer(text), text
            keys = (get_answer_key(spelling, vocabulary.metric) for spelling in spellings)
            return next((answer_indices[key] for key in keys if key in answer_indices), len(answer_indices))

        self.answer = column.map_to_array(find_answer_index)

        texts = TextColumn.concat([column, questions.answers])
        keys = texts.map_strings(lambda text: get_answer_key(text, vocabulary.metric))
        cells = (keys.get_row_indices() % len(questions)) * len(keys.table) + keys.codes
        choice_cells = cells[: len(column.codes)]
        vote_cells = np.sort(cells[len(column.codes) :])
        self.votes = np.searchsorted(vote_cells, choice_cells, "right") - np.searchsorted(vote_cells, choice_cells)

    @property
    def digest_values(self) -> tuple[object, ...]:
        """The values from which a digest of the choices is computed."""
        return self.column.table, self.column.codes, self.votes

    def gather_choices(self, rows: np.ndarray) -> tuple[Choices, torch.Tensor]:
        """Return the choices of the questions `rows`, and their vote counts [rows, max choices]."""
        column = self.column
        counts = column.counts[rows]
        indices = concat_ranges(self.starts[rows], counts)
        texts = column.codes[indices]
        segments = Segments.from_counts(counts, [np.arange(len(rows))])
        lengths = self.lengths[texts]
        choices = Choices(
            segments,
            answer=torch.from_numpy(self.answer[indices]).long(),
            tokens=torch.from_numpy(self.tokens[concat_ranges(self.token_starts[texts], lengths)]),
            sequences=Sequences.from_segments(Segments.from_counts(lengths, [np.arange(len(texts))])),
            box=None if self.boxes is None else torch.from_numpy(self.boxes[texts]),
            text=[column.table[code] for code in texts.tolist()],
        )
        return choices, segments.to_dense(torch.from_numpy(self.votes[indices]).float())


def decode_answers(columns: np.ndarray, questions: Questions, answers: list[str]) -> list[str]:
    """Return the text of `columns`, which index the choices of `questions` if it has any, and otherwise `answers`."""
    if (choices := questions.choices) is None:
        return [answers[index] for index in columns.tolist()]
    codes = choices.codes[compute_offsets(choices.counts)[:-1] + columns]
    return [trim_answer(choices.table[code]) for code in codes.tolist()]
