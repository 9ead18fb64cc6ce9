"""`relvqa.predict`: the answers, logits and joint embeddings of many questions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa.data.batching.choices import decode_answers
from relvqa.data.dataset import DatasetSplits
from relvqa.data.image_ids import ImageResolver
from relvqa.data.questions.questions import Question, Questions
from relvqa.evaluation.base import InferenceSession, Predictor, describe_unknown_choices
from relvqa.evaluation.ensemble import Ensemble
from relvqa.evaluation.evaluate import load_validated_split
from relvqa.evaluation.inference import map_batches, plan_evaluation, select_best_answers
from relvqa.evaluation.trained_model import load
from relvqa.utils.devices import enable_fast_settings
from relvqa.utils.errors import InputError

QuestionTuple = tuple[int | str, str] | tuple[int | str, str, Sequence[str]]


@dataclass(repr=False)
class Predictions:
    """One row for each question, in the order of the split or the list. The tensors are float32, on the CPU."""

    question_ids: list[int | str]  # for a list, the indices into it
    image_ids: list[str]
    questions: list[str]
    answers: list[str]
    confidence: Tensor  # [Q] the score of each answer, in [0, 1]
    logits: Tensor | None  # [Q, columns]; for an ensemble, the log of its scores
    joint: Tensor  # [Q, joint_channels] the classifier's input; for an ensemble, that of its first member
    columns: list[str] | None  # the answer of each column of `logits`, unless the questions have choices
    choices: list[list[str]] | None  # the columns of each row, if the questions have choices; padding is -inf
    caveats: list[str]

    def __len__(self) -> int:
        return len(self.answers)


def predict(
    run: str | Path | Predictor,
    split: str | Iterable[QuestionTuple] = "val",
    logits: bool = True,
    trust: bool = False,
    **data: Any,
) -> Predictions:
    """Answer a whole split, or a list of questions.

    Args:
        split: a split's name, or a list of `(image id, question)` or of `(image id, question, choices)`.
        logits: False omits the logits, which take questions x answers x 4 bytes.
        trust: as for `load`, if `run` is a path.
        data: `data`, `dataset` and `regions` override the run's training options. For a list, `data` may
            also be region files without questions.
    """
    predictor = run if isinstance(run, Predictor) else load(run, trust=trust)
    task = predictor.runs[0].record.task
    if not task.answers_questions:
        raise InputError(f"the run {task.description}, and answers no questions; use embed_images or embed_sentences")
    with enable_fast_settings():
        if isinstance(split, str):
            session, caveats = load_validated_split(predictor, predictor.open_dataset(**data), split)
            return _collect_predictions(session, logits, caveats)
        only_images = data.keys() == {"data"} and data["data"] is not None
        dataset = predictor.open_images(data["data"]) if only_images else predictor.open_dataset(**data)
        session = _create_list_session(predictor, dataset, split)
        predictions = _collect_predictions(session, logits, list(predictor.caveats))
    for index, choices in enumerate(predictions.choices or ()):
        if predictions.confidence[index] == 0:  # a choice outside the answer vocabulary scores 0
            raise InputError(f"the list, entry {index}: {describe_unknown_choices(choices)}")
    return predictions


def _create_list_session(
    predictor: Predictor, dataset: DatasetSplits, entries: Iterable[QuestionTuple]
) -> InferenceSession:
    resolver = dataset.regions.resolver
    records = (_parse_entry(index, entry, resolver) for index, entry in enumerate(entries))
    questions = Questions.from_records(records, "the list").retokenize(predictor.runs[0].vocabulary.word_pattern)
    if len(empty_rows := np.flatnonzero(questions.words.counts == 0)):
        raise InputError(f"the list, entry {empty_rows[0]}: its question has no words")
    session = predictor.create_session(dataset, questions)
    for run in predictor.runs:
        run.require_matching_features(dataset, *questions.images.table)
    return session


def _parse_entry(index: int, entry: object, resolver: ImageResolver) -> Question:
    location = f"the list, entry {index}"
    match entry:
        case (image, str(text)):
            return Question(index, resolver.resolve(image, location), text)
        case (image, str(text), [*choices]):
            return Question(index, resolver.resolve(image, location), text, choices=list(map(str, choices)))
    raise InputError(f"{location}: expected (image id, question) or (image id, question, choices), got {entry!r}")


def _iterate_outputs(session: InferenceSession, plan: Sequence[np.ndarray]) -> Iterator[Sequence[Tensor]]:
    """Yield the scores, logits and joint embeddings of each batch of `plan`."""
    predictor = session.predictor
    first_run = predictor.runs[0]
    first_outputs = map_batches(first_run.network.eval().predict_outputs, session.loaders[0], first_run.precision, plan)
    if not isinstance(predictor, Ensemble):
        return first_outputs
    combined = predictor.predict_scores(iter(session.loaders), plan)
    return ((scores, scores.log(), joint) for scores, (_, _, joint) in zip(combined, first_outputs, strict=True))


def _collect_predictions(session: InferenceSession, keep_logits: bool, caveats: list[str]) -> Predictions:
    questions = session.questions
    answers = session.predictor.answers
    choices = questions.choices
    column_count = len(answers) if choices is None else int(choices.counts.max())
    # Filled in place: concatenating and then reordering the batches would take three times the memory.
    logits = torch.empty(len(questions), column_count) if keep_logits else None
    joint = torch.empty(0)
    plan = plan_evaluation(session.loaders[0])

    def record_batches() -> Iterator[Tensor]:
        for rows, (batch_scores, batch_logits, batch_joint) in zip(plan, _iterate_outputs(session, plan), strict=True):
            joint.resize_(len(questions), batch_joint.shape[1])[rows] = batch_joint.float().cpu()
            if logits is not None:
                logits[rows, : batch_logits.shape[1]] = batch_logits.float().cpu()
            yield batch_scores

    answer_indices, confidence = select_best_answers(record_batches(), plan, session.loaders[0])
    if logits is not None and choices is not None:
        logits.masked_fill_(torch.arange(column_count) >= torch.tensor(choices.counts)[:, None], -torch.inf)
    return Predictions(
        question_ids=list(questions.ids),
        image_ids=questions.images.to_list(),
        questions=questions.texts.to_list(),
        answers=decode_answers(answer_indices, questions, answers),
        confidence=torch.from_numpy(confidence),
        logits=logits,
        joint=joint,
        columns=list(answers) if choices is None else None,
        choices=None if choices is None else choices.to_rows(),
        caveats=caveats,
    )
