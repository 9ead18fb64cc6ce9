"""A custom dataset: the question files that `dataset.yaml` names, or that are named after their splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from relvqa.config import DataConfig
from relvqa.data.benchmarks.base import Benchmark, make_loaded_splits
from relvqa.data.benchmarks.layouts import find_question_files
from relvqa.data.file_index import FileIndex
from relvqa.data.formats import custom_questions
from relvqa.data.formats.tables import MissingColumnsError
from relvqa.data.manifest import Manifest, ManifestSettings, find_manifest, read_manifest
from relvqa.data.questions.answers import MIN_VOTER_COUNT, UNLISTED, Metric, normalize_vqa_answer
from relvqa.data.questions.columns import format_columns_setting
from relvqa.data.questions.questions import SPLIT, UNSCORED, Questions, read_cached
from relvqa.data.questions.splits import find_majority_answer, partition_by_split_column, require_separate_images
from relvqa.data.questions.text_column import TextColumn, normalize_image_id
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list

_SIGNED_ANSWER = re.compile(r"[-+]\d+(\.\d+)?|\w+[-+]+")  # such as -5 and ab+


@dataclass
class QuestionFiles:
    """The `files` of each split, read under the settings of `manifest`."""

    manifest: Manifest
    files: dict[str, list[Path]]

    def read_split(self, split: str) -> Questions:
        """The training files must have every declared column. The others may lack some."""
        settings = self.manifest.settings
        return read_cached(
            custom_questions.read_questions,
            *self.files[split],
            columns=self.manifest.columns,
            complete=self.files[split] == self.files.get("train"),
            split="train" if self.files[split] == self.files.get("train") else split,
            split_column=settings.split_column,
            where=settings.where,
        )

    def read_splits(self) -> dict[str, Questions]:
        """Assign each row to the split in its split column, or else to the split of its file."""
        splits: dict[str, Questions] = {}
        additions: list[tuple[str, Questions]] = []
        for file_split, paths in self.files.items():
            questions = self.read_split(file_split)
            if SPLIT not in questions.tags:
                splits[file_split] = questions
                continue
            parts = partition_by_split_column(questions)
            self._validate_split_column(file_split, parts, questions.source)
            if not questions.answers.counts.any():
                require_separate_images(parts)
            splits[file_split] = parts[file_split]
            additions += [(split, rows) for split, rows in parts.items() if self.files.get(split) != paths]
        for split, rows in additions:
            splits[split] = _merge_questions(splits[split], rows) if split in splits else rows
        return splits

    def _validate_split_column(self, file_split: str, parts: dict[str, Questions], source: str) -> None:
        if file_split not in parts:
            cause = f"marks no question as {file_split}"
        elif "train" in parts and self.files[file_split] != self.files.get("train"):
            cause = "marks questions as train"
        else:
            return
        advice = format_columns_setting(self.manifest.columns, split=None)
        if self.manifest.settings.split_column:
            advice = f"delete `split_column` and {advice}"
        raise InputError(f"{source}: {cause}, but is the {file_split} split's file. To ignore that column, {advice}")

    def build_benchmark(self) -> Benchmark:
        settings = self.manifest.settings
        splits = {name: _exclude_unanswered(name, questions) for name, questions in self.read_splits().items()}
        if skipped := list_skipped_records(splits.values()):
            log_message(f"Records left out: {len(skipped):,} ({format_list(skipped, 3)})")
        return Benchmark(
            "own",
            make_loaded_splits(splits),
            settings.metric or choose_metric(splits.values()),
            title=str(settings.name or self.manifest.path.parent.resolve().name),
            family="own",
            is_published=False,
            regions=self.manifest.region_paths,
        )


def list_skipped_records(splits: Iterable[Questions]) -> list[str]:
    return list(dict.fromkeys(record for questions in splits for record in questions.skipped_records))


def _merge_questions(existing: Questions, additional: Questions) -> Questions:
    """`existing`, followed by the questions of `additional` that it does not already hold."""
    existing_pairs = set(_list_images_and_texts(existing))
    is_new = [pair not in existing_pairs for pair in _list_images_and_texts(additional)]
    if not any(is_new):
        return existing
    added = additional.select_rows(np.array(is_new))
    if set(added.ids) & set(existing.ids):
        added = replace(added, ids=[f"{Path(added.source).name}-{id_}" for id_ in added.ids])
    return Questions.concat([existing, added])


def _list_images_and_texts(questions: Questions) -> list[tuple[str, str]]:
    """Images are compared as they are written, without the directory of their question file."""
    images = questions.images.map_strings(lambda reference: normalize_image_id(reference.rpartition("/./")[2]))
    return list(zip(images.to_list(), questions.texts.to_list(), strict=True))


def _exclude_unanswered(split: str, questions: Questions) -> Questions:
    """Drop the questions without an answer from a split that has answers. In test they are predicted, not scored."""
    is_unanswered = _find_unanswered(questions)
    if not is_unanswered.any():
        return questions
    records = [f"{questions.source}, question {id_}: has no answer" for id_ in compress(questions.ids, is_unanswered)]
    questions = replace(questions, skipped_records=[*questions.skipped_records, *records])
    return _tag_unanswered(questions) if split == "test" else questions.select_rows(~is_unanswered)


def _find_unanswered(questions: Questions) -> np.ndarray:
    """A mask of the questions without an answer, which is all False if no question has one."""
    return (questions.answers.counts == 0) & questions.answers.counts.any()


def _tag_unanswered(questions: Questions) -> Questions:
    reasons = TextColumn.from_values("no answer" if flag else "" for flag in _find_unanswered(questions).tolist())
    return replace(questions, tags=questions.tags | {UNSCORED: reasons}) if any(reasons.table) else questions


def choose_metric(splits: Iterable[Questions]) -> Metric:
    """`vqa` if the answers are votes, which is when a question lists one answer twice; otherwise `exact`."""
    splits_with_votes = [questions for questions in splits if _has_votes(questions.answers)]
    for questions in splits_with_votes:
        _require_unsigned_answers(questions)
    return "vqa" if splits_with_votes else "exact"


def _has_votes(answers: TextColumn) -> bool:
    """Below `MIN_VOTER_COUNT` answers, votes earn the same credit as a list of accepted answers."""
    rows = answers.get_row_indices()
    pairs = (rows * len(answers.table) + answers.codes)[answers.counts[rows] >= MIN_VOTER_COUNT]
    return len(np.unique(pairs)) < len(pairs)


def _require_unsigned_answers(questions: Questions) -> None:
    """Refuse majority answers that VQA's normalization would merge by deleting a sign, except in VQA's own files."""
    is_vqa = "multiple_choice_answer" in questions.unused_fields or UNLISTED in questions.answers.table
    if is_vqa or not any(map(_SIGNED_ANSWER.fullmatch, questions.answers.table)):
        return
    majority_answers = sorted({find_majority_answer(row) for row in questions.answers.to_rows() if row})
    for signed in filter(_SIGNED_ANSWER.fullmatch, majority_answers):
        for other in majority_answers:
            if other != signed and normalize_vqa_answer(other) == normalize_vqa_answer(signed):
                raise InputError(
                    f"{questions.source}: the answers are votes, and VQA's metric takes {signed!r} and {other!r} for "
                    "one answer. To keep them apart, put this line in dataset.yaml:\n  metric: votes\n"
                    "To use VQA's metric:\n  metric: vqa"
                )


def find_manifest_or_default(file_index: FileIndex) -> Manifest:
    """The `dataset.yaml` in `file_index`, or an empty one."""
    root = file_index.root if file_index.root.is_dir() else file_index.root.parent
    return find_manifest(file_index) or Manifest(root / "dataset.yaml", ManifestSettings())


def _open_question_files(file_index: FileIndex, manifest: Manifest, files: dict[str, list[Path]]) -> Benchmark | None:
    benchmark = QuestionFiles(manifest, files).build_benchmark() if files else None
    file_index.used_files.add(path for paths in files.values() for path in paths)
    return benchmark


def find_declared_dataset(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    """The dataset whose question files `dataset.yaml` names."""
    manifest = find_manifest(file_index)
    return None if manifest is None else _open_question_files(file_index, manifest, manifest.list_question_files())


def find_custom_dataset(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    """The declared dataset, or else the one whose files are named after their splits."""
    manifest = find_manifest_or_default(file_index)
    return _open_question_files(file_index, manifest, manifest.list_question_files() or find_question_files(file_index))


def find_optional_dataset(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    """As `find_custom_dataset`, for a directory that need not hold questions: `train.json` may hold COCO boxes."""
    try:
        return find_custom_dataset(file_index, config)
    except MissingColumnsError:
        return None


def load_declared_file(path: Path) -> tuple[dict[str, Questions], Benchmark] | None:
    """The splits in `path` and their dataset, if a `dataset.yaml` in the two directories above describes `path`."""
    path = path.resolve()
    candidates = [parent / name for parent in path.parents[:2] for name in ("dataset.yaml", "dataset.yml")]
    for manifest in map(read_manifest, filter(Path.is_file, candidates)):
        files = manifest.list_question_files()
        if not files and manifest.settings.has_question_settings:
            files = find_question_files(FileIndex(manifest.path.parent))
        question_files = QuestionFiles(manifest, files)
        for file_split, paths in files.items():
            if path in map(Path.resolve, paths):
                questions = question_files.read_split(file_split)
                splits = partition_by_split_column(questions) if SPLIT in questions.tags else {file_split: questions}
                return {name: _tag_unanswered(item) for name, item in splits.items()}, question_files.build_benchmark()
    return None


def load_file_splits(path: Path) -> tuple[dict[str, Questions], Metric]:
    """The splits to score in a question file that no `dataset.yaml` describes."""
    splits = partition_by_split_column(read_cached(custom_questions.read_questions, path))
    return {name: _tag_unanswered(questions) for name, questions in splits.items()}, choose_metric(splits.values())
