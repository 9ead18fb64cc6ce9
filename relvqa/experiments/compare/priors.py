"""Baselines that predict from the question type alone, without the image or the rest of the question."""

import numpy as np
from scipy.sparse import csr_array

from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.utils.errors import InputError

PRIORS = "type-prior", "inverted-prior"
# The fields of `Config` that a prior's scores depend on.
PRIOR_OPTIONS = (
    "data",
    "dataset",
    "test_ids",
    "resplit",
    "train_on",
    "answers",
    "min_answer_count",
)
_MIN_FREQUENCY = 0.01  # the inverted prior samples only answers with more than this fraction of a type's soft targets


def predict_from_prior(
    name: str, train: Questions, vocabulary: Vocabulary, questions: Questions, seed: int
) -> list[str]:
    """`type-prior` predicts the answer with the highest training score for each question's type.

    `inverted-prior` samples a type's answers in inverse proportion to their frequency, which gains on
    VQA-CP's yes/no questions. The idea is from Teney et al. (NeurIPS 2020); the sampling rule is ours.
    """
    if questions.choices is not None:
        raise InputError(f"{questions.source}: the priors answer open-ended questions only; use --models question-only")
    types = train.get_types()
    question, answer, _, soft_targets = vocabulary.encode_questions(train).compute_sparse_targets(
        len(vocabulary.answers)
    )
    shape = len(types.table), len(vocabulary.answers)
    scores_by_type = csr_array((soft_targets, (types.codes[question], answer)), shape)
    total_scores = scores_by_type.sum(0)  # for types that do not occur in `train`
    row_by_type = {question_type: row for row, question_type in enumerate(types.table)}
    type_rows = questions.get_types().map_to_array(lambda question_type: row_by_type.get(question_type, -1))

    generator = np.random.default_rng(seed)
    predictions = np.zeros(len(questions), np.int64)
    order = np.argsort(type_rows, kind="stable")
    present, starts = np.unique(type_rows[order], return_index=True)
    for row, indices in zip(present, np.split(order, starts[1:]), strict=True):
        scores = total_scores if row < 0 else scores_by_type[[row]].toarray()[0]
        frequent = np.flatnonzero(scores > _MIN_FREQUENCY * scores.sum())
        if name == "inverted-prior" and len(frequent):
            weights = 1 / scores[frequent]
            predictions[indices] = generator.choice(frequent, len(indices), p=weights / weights.sum())
        else:
            predictions[indices] = scores.argmax()
    return [vocabulary.answers[index] for index in predictions.tolist()]
