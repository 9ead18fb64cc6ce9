"""Results files, as each benchmark's evaluator reads them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relvqa.data.benchmarks import Benchmark
from relvqa.data.benchmarks.base import ResultsFormat
from relvqa.data.questions.questions import Questions
from relvqa.utils.console import log_message
from relvqa.utils.files import write_bytes

AOKVQA_KEYS: dict[ResultsFormat, str] = {"aokvqa": "multiple_choice", "aokvqa-direct": "direct_answer"}


def write_results(
    path: Path, benchmark: Benchmark, split: str, questions: Questions, answers: Sequence[str]
) -> dict[str, Any]:
    """Write the file for the benchmark's evaluator. Returns `complete` if the file is for an evaluation server."""
    if benchmark.results_format == "lines" and path.suffix.lower() != ".json":
        write_bytes(path, "".join(f"{answer}\n" for answer in answers).encode())
    else:
        write_bytes(path, json.dumps(_build_json_results(benchmark, questions, answers)).encode())
        if benchmark.results_format == "lines":
            log_message(f"{path} was written as JSON; this dataset's evaluator reads lines, so name a .txt file for it")
    return _check_submission(benchmark, split, questions)


def _build_json_results(benchmark: Benchmark, questions: Questions, answers: Sequence[str]) -> object:
    pairs: list[tuple[Any, Any]] = list(zip(questions.ids, answers, strict=True))
    if benchmark.read_original_choices is not None:
        originals = benchmark.read_original_choices()
        pairs = [(id_, originals[id_][answer]) for id_, answer in pairs]
    match benchmark.results_format:
        case "gqa":
            return [{"questionId": str(id_), "prediction": answer} for id_, answer in pairs]
        case "visual7w":
            return [
                {"qa_id": id_, "question": text, "candidates": [{"answer": answer}]}
                for (id_, answer), text in zip(pairs, questions.texts.to_list(), strict=True)
            ]
        case "aokvqa" | "aokvqa-direct":
            return {id_: {AOKVQA_KEYS[benchmark.results_format]: answer} for id_, answer in pairs}
    records = [{"question_id": id_, "answer": answer} for id_, answer in pairs]
    if not benchmark.is_published and has_row_numbers_as_ids(questions):
        for record, image, text in zip(records, questions.images.to_list(), questions.texts.to_list(), strict=True):
            record |= {"image_id": image, "question": text}
    return records


def has_row_numbers_as_ids(questions: Questions) -> bool:
    """Such ids recur in every split, so they do not identify the questions."""
    return questions.ids == list(range(len(questions)))


def _check_submission(benchmark: Benchmark, split: str, questions: Questions) -> dict[str, Any]:
    """Whether the evaluation server would accept results for `questions`. Logs a warning if not."""
    submission_split = benchmark.submission_split
    if questions.has_answers or submission_split is None:
        return {}
    expected_count = benchmark.counts.get(submission_split)
    complete = split == submission_split and expected_count in (None, len(questions))
    if not complete:
        expected = f"all {expected_count:,} questions" if expected_count else f"all of {submission_split}_all"
        hint = "" if split == submission_split else f"; it needs --split {submission_split} even for a {split} score"
        log_message(f"The evaluation server expects {expected}, and this file answers {len(questions):,}{hint}")
    return {"complete": complete}
