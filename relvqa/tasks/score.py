"""`relvqa score`: the accuracy of a results file from any program."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from relvqa.data.formats.gqa_annotations import QuestionRecord, ScoringFiles
from relvqa.data.formats.vqa import read_question_ids
from relvqa.data.questions.answers import format_answer, get_answer_key
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.tasks.annotations import AnswerKey, find_annotations_for_id_list, open_annotations
from relvqa.tasks.gqa_metrics import GQAScorer
from relvqa.tasks.metrics import summarize_scores
from relvqa.tasks.results import AOKVQA_KEYS, has_row_numbers_as_ids
from relvqa.tasks.results_reader import EntryFormat, ResultEntry, read_results
from relvqa.utils.errors import InputError, format_list, require_choice


def score_results(
    results: str | Path,
    annotations: str | Path,
    split: str | None = None,
    dataset: str | None = None,
    ids: str | Path | None = None,
) -> dict[str, Any]:
    """Score a results file against a benchmark's annotation file, a custom dataset's file, or a data directory.

    A-OKVQA results that answer both tasks get one score under `multiple_choice` and one under `direct_answer`.

    Args:
        split: The split that the results answer. By default, their ids select it.
        dataset: The dataset, if the directory holds several, or A-OKVQA's task.
        ids: A file of question ids. Only those questions are scored.
    """
    path = Path(annotations)
    if ids is None and (listed_annotations := find_annotations_for_id_list(path)):
        ids, path = path, listed_annotations
    entries_by_format = read_results(Path(results))
    if dataset in entries_by_format:
        entries_by_format = {key: entries for key, entries in entries_by_format.items() if key == dataset}
    summaries = {}
    for entry_format, entries in entries_by_format.items():
        task = entry_format if entry_format in AOKVQA_KEYS else None
        if task and dataset not in (None, task):
            raise InputError(f"{results}: holds results of {task}, not of --dataset {dataset}")
        scorer = _ResultsScorer(Path(results), open_annotations(path, task or dataset), entry_format, entries)
        summaries[entry_format] = scorer.compute_summary(split, ids)
    if len(summaries) == 1:
        return next(iter(summaries.values()))
    return {key: summaries[task] for task, key in AOKVQA_KEYS.items()}  # type: ignore[index]


@dataclass
class _ResultsScorer:
    """Joins the entries of one results file to one split of the annotations."""

    path: Path
    answer_key: AnswerKey
    format: EntryFormat
    entries: list[ResultEntry]

    def compute_summary(self, split: str | None, id_file: str | Path | None) -> dict[str, Any]:
        questions = self._select_split(split)
        if mismatches := self._find_mismatches(questions):
            raise InputError(
                f"{self.path}: answers another split than {questions.source}: the question or the image_id differs "
                f"for {len(mismatches)} ids: {format_list(mismatches)}"
            )
        answers = self._index_answers(questions)
        keys = self._get_keys(questions)
        extra_ids = answers.keys() - set(keys)
        if self.format == "lines":
            extra_ids = {key for key in extra_ids if answers[key]}  # trailing blank lines are no answers
        if extra_ids and (self.format == "lines" or not (self.answer_key.has_global_ids or id_file)):
            raise InputError(
                f"{self.path}: answers {len(extra_ids)} questions that {questions.source} lacks: "
                f"{format_list(sorted(extra_ids))}. To score a subset of a split, list its ids with --ids"
            )
        if id_file is not None:
            rows = _find_rows(questions, Path(id_file))
            questions, keys = questions.select_rows(rows), [keys[row] for row in rows]
        if not questions.has_answers:
            raise InputError(f"{questions.source}: has questions without answers")
        pairs = zip(keys, questions.scored_mask, strict=True)
        if missing := [key for key, is_scored in pairs if is_scored and key not in answers]:
            raise InputError(
                f"{self.path}: lacks {len(missing)} of the questions in {questions.source}: {format_list(missing)}"
            )
        predictions = [answers.get(key, "") for key in keys]
        self._require_choice_texts(predictions, questions)
        summary = self._summarize_predictions(predictions, questions)
        if self.answer_key.gqa_files:
            gqa_scores, entailed_ids = self._compute_gqa_scores(answers, keys, questions)
            summary |= gqa_scores
            extra_ids -= entailed_ids
        if extra_ids:
            summary["caveats"].append(f"{len(extra_ids):,} answers to questions outside the annotations were ignored.")
        return summary

    def _compute_gqa_scores(
        self, answers: dict[str, str], keys: list[str], questions: Questions
    ) -> tuple[dict[str, Any], set[str]]:
        """GQA's own metrics, and the ids of the unscored questions that consistency used."""
        normalize = _normalize_generated_text if self.format == "generated" else str
        entailed_ids: set[str] = set()

        def get_entailed_answers(records: Mapping[str, QuestionRecord]) -> dict[str, str]:
            entailed_ids.update(records)
            return {id_: normalize(answers[id_]) for id_ in records if id_ in answers and self.format != "lines"}

        files = ScoringFiles.from_paths(Path(questions.source).name, self.answer_key.gqa_files)
        predictions = {str(id_): normalize(answers[key]) for id_, key in zip(questions.ids, keys, strict=True)}
        scores = GQAScorer(files, predictions, get_entailed_answers).compute_scores()
        return scores, entailed_ids if "consistency" in scores else set()

    def _require_choice_texts(self, predictions: list[str], questions: Questions) -> None:
        """`questions` does not record the order of its choices, so a letter cannot be resolved."""
        rows = questions.choices.to_rows() if questions.choices else []
        for id_, text, choices in zip(questions.ids, predictions, rows, strict=False):
            is_choice = _strip_text(text) in map(_strip_text, choices)
            if re.fullmatch(r"\(?[A-J]([).].*)?", text.strip()) and not is_choice:
                raise InputError(f"{self.path}: the answer to {id_} is a letter, {text!r}; expected the choice's text")

    def _summarize_predictions(self, predictions: list[str], questions: Questions) -> dict[str, Any]:
        metric = applied_metric = self.answer_key.metric
        caveats = []
        if self.format == "generated" and metric in ("vqa", "textvqa"):
            predictions = [get_answer_key(text, "textvqa") for text in predictions]
            caveats.append("The generated answers were normalized by VQA's rules first, as in LLaVA's evaluation.")
            if self.answer_key.normalize is format_answer:  # custom annotations are not normalized in advance
                applied_metric = "textvqa"
        elif self.format == "generated":
            predictions = list(map(_normalize_generated_text, predictions))
            questions = replace(questions, answers=questions.answers.map_strings(_normalize_generated_text))
            caveats.append("The generated answers were compared without letter case and final periods.")
        summary = summarize_scores(list(map(self.answer_key.normalize, predictions)), questions, applied_metric)
        return summary | {"metric": metric, "caveats": caveats}

    def _get_keys(self, questions: Questions) -> list[str]:
        """The id that the results file has for each question."""
        return list(map(str, range(len(questions)) if self.format == "lines" else questions.ids))

    def _index_answers(self, questions: Questions) -> dict[str, str]:
        entries = self.entries
        if self.format == "generated" and self.answer_key.metric == "textvqa":
            entries = _replace_image_ids(entries, questions)
        answers: dict[str, str] = {}
        if conflicts := {entry.id for entry in entries if answers.setdefault(entry.id, entry.answer) != entry.answer}:
            raise InputError(f"{self.path}: gives different answers to one question: {format_list(sorted(conflicts))}")
        return answers

    def _select_split(self, split: str | None) -> Questions:
        """The named split, or else the one whose ids differ least from those of the results."""
        answer_key = self.answer_key
        splits = answer_key.splits
        if split == "val" and answer_key.read_held_out:
            return answer_key.read_held_out()
        if split is not None:
            if len(splits) == 1 and split not in splits:
                raise InputError(f"--split {split}: the annotations hold one split, without that name; omit --split")
            require_choice("--split", split, splits)
            return splits[split]()
        entry_ids = {entry.id for entry in self.entries}
        distances = {name: self._measure_distance(read(), entry_ids) for name, read in splits.items()}
        read_held_out = answer_key.read_held_out
        if read_held_out and min(distances.values()) > 0 and entry_ids < set(self._get_keys(splits["train"]())):
            splits = splits | {"val": read_held_out}
            distances["val"] = self._measure_distance(read_held_out(), entry_ids)
        nearest = [name for name, distance in distances.items() if distance == min(distances.values())]
        questions = splits[nearest[0]]()
        if has_row_numbers_as_ids(questions) and distances[nearest[0]] == 0:
            siblings = answer_key.sibling_splits.items()
            nearest += [name for name, read in siblings if self._measure_distance(read(), entry_ids) == 0]
        if len(nearest) > 1:
            raise InputError(
                f"{self.path}: its ids fit the splits {' and '.join(nearest)} equally; "
                f"name the split that it answers, as in --split {nearest[0]}"
            )
        return questions

    def _measure_distance(self, questions: Questions, entry_ids: set[str]) -> int:
        return len(entry_ids ^ set(self._get_keys(questions))) + len(self._find_mismatches(questions))

    def _find_mismatches(self, questions: Questions) -> list[str]:
        """If ids are row numbers, the ids of the entries whose question or image differs from that row's."""
        if not has_row_numbers_as_ids(questions):
            return []
        pairs = zip(questions.texts.to_list(), questions.images.to_list(), strict=True)
        rows = dict(zip(map(str, questions.ids), pairs, strict=True))
        return [entry.id for entry in self.entries if entry.id in rows and not _is_entry_for(entry, *rows[entry.id])]


def _is_entry_for(entry: ResultEntry, question: str, image: str) -> bool:
    is_same_question = entry.question is None or _strip_text(question) in _strip_text(entry.question)
    return is_same_question and (entry.image is None or _get_image_name(entry.image) == _get_image_name(image))


def _strip_text(text: str) -> str:
    return re.sub(r"\W", "", text.casefold())


def _get_image_name(image: str) -> str:
    """The image id without its directory, which may differ between the question file and the region store."""
    return normalize_image_id(PurePosixPath(image.replace("\\", "/")).name)


def _normalize_generated_text(text: str) -> str:
    return text.strip().rstrip(".").lower()


def _replace_image_ids(entries: list[ResultEntry], questions: Questions) -> list[ResultEntry]:
    """LLaVA's TextVQA results give the image's id as `question_id`, and the question only within the prompt."""
    by_image = defaultdict(list)
    for id_, image, text in zip(questions.ids, questions.images.to_list(), questions.texts.to_list(), strict=True):
        by_image[image].append((_strip_text(text), str(id_)))
    question_ids = set(map(str, questions.ids))
    replaced = []
    for entry in entries:
        candidates = [] if entry.id in question_ids else by_image[normalize_image_id(entry.id)]
        matches = [(text, id_) for text, id_ in candidates if text in _strip_text(entry.question or "")]
        longest = max((text for text, _ in matches), key=len, default=None)
        replaced += [entry._replace(id=id_) for text, id_ in matches if text == longest] or [entry]
    return replaced


def _find_rows(questions: Questions, id_file: Path) -> np.ndarray:
    listed_ids = read_question_ids(id_file)
    question_ids = list(map(str, questions.ids))
    if not listed_ids:
        raise InputError(f"{id_file}: lists no question ids")
    if unknown := listed_ids.difference(question_ids):
        raise InputError(f"{id_file}: {len(unknown)} ids are not in {questions.source}: {format_list(sorted(unknown))}")
    return np.flatnonzero([id_ in listed_ids for id_ in question_ids])
