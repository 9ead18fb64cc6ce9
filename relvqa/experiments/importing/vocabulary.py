"""The words and answers of an OpenVQA checkpoint. It stores neither, so they are rebuilt from the data."""

from collections import Counter
from pathlib import Path

import msgspec

from relvqa.data.dataset import DatasetSplits
from relvqa.data.formats.word_lists import read_answer_list
from relvqa.data.questions.answers import normalize_vqa_answer
from relvqa.data.questions.vocabulary import UNKNOWN, Vocabulary
from relvqa.data.questions.words import OPENVQA_RULE, tokenize_text
from relvqa.experiments.importing.weights import SPECIAL_TOKEN_COUNT, OpenVQACheckpoint
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError
from relvqa.utils.files import read_json

_MAX_WORDS = 14
_MIN_ANSWER_COUNT = 9
# In the order in which OpenVQA indexes their words.
_QUESTION_FILES = {
    "train": "v2_OpenEnded_mscoco_train2014_questions.json",
    "val": "v2_OpenEnded_mscoco_val2014_questions.json",
    "test": "v2_OpenEnded_mscoco_test2015_questions.json",
    "genome": "VG_questions.json",
}
_ANNOTATION_FILES = "v2_mscoco_train2014_annotations.json", "v2_mscoco_val2014_annotations.json"


class _Question(msgspec.Struct, gc=False):
    question: str


class _Questions(msgspec.Struct):
    questions: list[_Question]


class _Annotation(msgspec.Struct, gc=False):
    multiple_choice_answer: str


class _Annotations(msgspec.Struct):
    annotations: list[_Annotation]


def rebuild_vocabulary(checkpoint: OpenVQACheckpoint, dataset: DatasetSplits, answer_file: Path | None) -> Vocabulary:
    """The data must give as many words and answers as the checkpoint has, since nothing else can be checked."""
    words = _rebuild_words(checkpoint, dataset)
    answers = _rebuild_answers(checkpoint, dataset, answer_file or dataset.file_index.find_one(r"answer_dict\.json"))
    return Vocabulary([UNKNOWN, *words], answers, dataset.metric, _MAX_WORDS, OPENVQA_RULE)


def _rebuild_words(checkpoint: OpenVQACheckpoint, dataset: DatasetSplits) -> list[str]:
    """The words of the question files, in order of first occurrence."""
    words: dict[str, None] = {}
    counts = {}
    for split, name in _QUESTION_FILES.items():
        path = dataset.file_index.find_one(name)
        if path is not None:
            questions = read_json(path, _Questions).questions
            counts[split] = len(questions)
            words |= {word: None for item in questions for word in tokenize_text(item.question, OPENVQA_RULE)}

    word_count = SPECIAL_TOKEN_COUNT + len(words)
    if word_count == checkpoint.word_count:
        return list(words)
    # Words that occur only in Visual Genome come last, so the full VQA v2 determines the indices of all other words.
    full_counts = {split: dataset.benchmark.counts[split] for split in ("train", "val", "test")}
    if word_count < checkpoint.word_count and counts == full_counts:
        dropped_count = checkpoint.word_count - word_count
        log_message(f"Without {_QUESTION_FILES['genome']}, {dropped_count:,} words outside VQA v2 are dropped")
        return list(words)
    missing = [name for split, name in _QUESTION_FILES.items() if split not in counts]
    cause = f"it lacks {' and '.join(missing)}" if missing else "its question files are not those that OpenVQA read"
    raise InputError(
        f"{checkpoint.path}: has {checkpoint.word_count:,} words, and the questions in {dataset.file_index.root} "
        f"give {word_count:,}; {cause}"
    )


def _rebuild_answers(checkpoint: OpenVQACheckpoint, dataset: DatasetSplits, file: Path | None) -> list[str]:
    answers = _list_frequent_answers(dataset) if file is None else read_answer_list(file)
    if len(answers) != checkpoint.answer_count:
        source = file or f"the annotations in {dataset.file_index.root}"
        raise InputError(
            f"{checkpoint.path}: has {checkpoint.answer_count:,} answers, and there are {len(answers):,} in {source}; "
            "give --answers the answer_dict.json that it was trained with"
        )
    return answers


def _list_frequent_answers(dataset: DatasetSplits) -> list[str]:
    """The frequent majority answers, in order of first occurrence."""
    counts: Counter[str] = Counter()
    for path in filter(None, map(dataset.file_index.find_one, _ANNOTATION_FILES)):
        annotations = read_json(path, _Annotations).annotations
        counts.update(normalize_vqa_answer(item.multiple_choice_answer) for item in annotations)
    return [answer for answer, count in counts.items() if count >= _MIN_ANSWER_COUNT]
