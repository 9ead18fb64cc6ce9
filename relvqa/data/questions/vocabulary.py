"""The word and answer vocabularies of a model. Both are built from training questions only."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from relvqa.data.questions.answers import UNLISTED, Metric, compute_vote_score, get_answer_key, trim_answer
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.questions.words import WORD_PATTERN, tokenize_text
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import compute_offsets, concat_ranges

UNKNOWN = "<unknown>"
MAX_ANSWERS = 50_000
MAX_VOTES = 100  # annotator answers to one question
_MIN_COVERAGE = 0.2


@dataclass
class EncodedQuestions:
    """Questions as indices into a `Vocabulary`."""

    tokens: np.ndarray  # packed; every question has at least one
    lengths: np.ndarray  # [Q]
    votes: np.ndarray  # [Q, K] each annotator's answer index; the vocabulary size marks unknown answers and padding
    voters: np.ndarray  # [Q] the number of annotators, or 1 where any listed answer earns full credit

    @cached_property
    def starts(self) -> np.ndarray:
        return compute_offsets(self.lengths)[:-1]

    def compute_sparse_targets(self, answer_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Sparse soft targets: the question index, answer index, vote count and score of each voted answer."""
        cells = (np.arange(len(self.votes))[:, None] * answer_count + self.votes)[self.votes < answer_count]
        cells, votes = np.unique(cells, return_counts=True)
        question, answer = np.divmod(cells, answer_count)
        return question, answer, votes, compute_vote_score(votes, self.voters[question])

    def compute_max_accuracy(self, answer_count: int) -> float:
        """The accuracy, from 0 to 1, of always predicting the best answer in the vocabulary."""
        question, _, _, scores = self.compute_sparse_targets(answer_count)
        best_scores = np.zeros(len(self.votes))
        np.maximum.at(best_scores, question, scores)
        return float(best_scores.mean())


@dataclass
class Vocabulary:
    words: list[str]  # the first is the unknown word
    answers: list[str]  # each in its most frequent raw spelling
    metric: Metric
    max_words: int
    word_pattern: str = WORD_PATTERN  # the tokenization rule

    @classmethod
    def from_questions(
        cls,
        questions: Questions,
        metric: Metric,
        max_words: int,
        min_answer_count: int | None = None,
        answers: list[str] | None = None,
    ) -> Self:
        """Keep `answers`, or else each answer that is the majority answer of `min_answer_count` questions or more."""
        spellings: dict[str, str] = {}
        for raw, _ in _sort_by_frequency(questions.answers):
            spellings.setdefault(get_answer_key(raw, metric), trim_answer(raw))
        if answers is None:
            min_count = min_answer_count or min(9, max(1, len(questions) // 10_000))
            majority_answers = _find_majority_answers(questions.answers, metric)
            keys = [key for key, count in _sort_by_frequency(majority_answers) if count >= min_count]
        else:
            keys = list(dict.fromkeys(get_answer_key(answer, metric) for answer in answers))
        if not 0 < len(keys) <= MAX_ANSWERS:
            raise InputError(
                f"{questions.source}: gives {len(keys)} answers, where 1 to {MAX_ANSWERS:,} are possible; "
                "change --min-answer-count"
            )
        answers = [spellings.get(key, key) for key in keys]
        vocabulary = cls([UNKNOWN], answers, metric, max_words, questions.word_pattern)
        vocabulary.add_words(questions.words)
        return vocabulary

    def tokenize_text(self, text: str) -> list[str]:
        return tokenize_text(text, self.word_pattern)

    def tokenize_texts(self, texts: Iterable[str]) -> TextColumn:
        """A row of words for each text."""
        return TextColumn.from_rows([self.tokenize_text(text) for text in texts])

    def add_words(self, sentences: TextColumn) -> None:
        known = set(self.words)
        self.words += [word for word, _ in _sort_by_frequency(sentences) if word not in known]

    def add_answers(self, answers: Iterable[str]) -> None:
        """Append those `answers` that are new, up to `MAX_ANSWERS` in all."""
        spellings = dict(zip(self.answer_keys, self.answers, strict=True))
        for answer in filter(None, map(trim_answer, answers)):
            spellings.setdefault(get_answer_key(answer, self.metric), answer)
        self.answers = list(spellings.values())[:MAX_ANSWERS]

    @property
    def answer_keys(self) -> list[str]:
        return [get_answer_key(answer, self.metric) for answer in self.answers]

    def get_word_indices(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def get_answer_word_indices(self) -> list[int]:
        """The index of each answer's last word, or 0 if that word is not in `words`."""
        word_indices = self.get_word_indices()
        return [word_indices.get("".join(self.tokenize_text(answer)[-1:]), 0) for answer in self.answers]

    def encode_words(self, sentences: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """Packed word indices, and each sentence's length. An empty sentence is encoded as one unknown word."""
        word_indices = self.get_word_indices()
        all_tokens = sentences.map_to_array(lambda word: word_indices.get(word, 0))
        counts = sentences.counts.clip(max=self.max_words)
        lengths = counts.clip(min=1)
        source_positions = concat_ranges(compute_offsets(sentences.counts)[:-1], counts)
        tokens = np.zeros(lengths.sum(), np.int64)
        tokens[concat_ranges(compute_offsets(lengths)[:-1], counts)] = all_tokens[source_positions]
        return tokens, lengths

    def encode_questions(self, questions: Questions) -> EncodedQuestions:
        tokens, lengths = self.encode_words(questions.retokenize(self.word_pattern).words)
        answers = questions.answers
        unknown_index = len(self.answers)
        if answers.counts.max() > MAX_VOTES:
            question_id = questions.ids[answers.counts.argmax()]
            raise InputError(f"{questions.source}: question {question_id} has more than {MAX_VOTES} answers, the limit")
        answer_indices = {key: index for index, key in enumerate(self.answer_keys)}
        votes = np.full((len(questions), max(1, answers.counts.max())), unknown_index, np.int32)
        votes[answers.get_row_indices(), concat_ranges(0, answers.counts)] = answers.map_to_array(
            lambda answer: answer_indices.get(get_answer_key(answer, self.metric), unknown_index)
        )
        voters = np.ones_like(answers.counts) if self.metric == "exact" else answers.counts
        return EncodedQuestions(tokens, lengths, votes, voters)

    def require_coverage(self, encoded: EncodedQuestions, source: str) -> None:
        if (max_accuracy := encoded.compute_max_accuracy(len(self.answers))) < _MIN_COVERAGE:
            raise InputError(
                f"{source}: the answer list could score at most {max_accuracy:.0%} on these training questions; "
                "check --answers, or lower --min-answer-count"
            )


def _sort_by_frequency(column: TextColumn) -> list[tuple[str, int]]:
    counts = np.bincount(column.codes, minlength=len(column.table)).tolist()
    items = [(text, count) for text, count in zip(column.table, counts, strict=True) if count]
    return sorted(items, key=lambda item: (-item[1], item[0]))


def _find_majority_answers(answers: TextColumn, metric: Metric) -> TextColumn:
    """For each question, the answers with the most votes."""
    keys = answers.map_strings(lambda answer: get_answer_key(answer, metric))
    cells, votes = np.unique(keys.get_row_indices() * len(keys.table) + keys.codes, return_counts=True)
    question, code = np.divmod(cells, len(keys.table))
    if UNLISTED in keys.table:
        votes[code == keys.table.index(UNLISTED)] = -1
    max_votes = np.zeros(len(keys.counts), np.int64)
    np.maximum.at(max_votes, question, votes)
    is_majority = votes == max_votes[question]
    return TextColumn(keys.table, code[is_majority], np.bincount(question[is_majority], minlength=len(keys.counts)))
