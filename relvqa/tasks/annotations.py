"""The ground truth for `relvqa score`, from a data directory or one annotation file."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from relvqa.config import DataConfig
from relvqa.data.benchmarks import find_benchmarks
from relvqa.data.benchmarks.base import Reader, SplitReaders, make_loaded_splits
from relvqa.data.benchmarks.custom import load_declared_file, load_file_splits
from relvqa.data.formats import aokvqa, daquar, textvqa, visual7w, vqa
from relvqa.data.questions.answers import Metric, format_answer
from relvqa.data.questions.columns import find_columns
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.splits import partition_by_split_column
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_text

_RECORD_KEYS = "annotations", "questions", "data", "images"
_MANIFEST_NAMES = "dataset.yaml", "dataset.yml"
_VQA2_VAL_ANNOTATIONS = "v2_mscoco_val2014_annotations.json"


@dataclass
class AnswerKey:
    """The splits that a results file may answer.

    Args:
        normalize: Applied to each predicted answer.
        has_global_ids: No two splits share an id, so the results may also answer other questions.
        sibling_splits: The dataset's other evaluation splits, if the user named one of its files.
        read_held_out: Reads the val split that training holds out, if the dataset has none.
        gqa_files: On GQA, the files that its own metrics may read.
    """

    splits: SplitReaders
    metric: Metric
    normalize: Callable[[str], str] = str
    has_global_ids: bool = False
    sibling_splits: SplitReaders = field(default_factory=dict)
    read_held_out: Callable[[], Questions] | None = None
    gqa_files: list[Path] = field(default_factory=list)


def open_annotations(path: Path, dataset: str | None) -> AnswerKey:
    """`dataset` is a name from `relvqa list`. For a single file, only A-OKVQA's two tasks need it."""
    if path.is_dir() or path.name in _MANIFEST_NAMES:
        return _open_directory(DataConfig(data=str(path), dataset=dataset))
    if dataset == "aokvqa":
        return AnswerKey(_read_splits(aokvqa.read_multiple_choice_questions, path), "exact", has_global_ids=True)
    if dataset == "aokvqa-direct":
        return AnswerKey(_read_splits(aokvqa.read_direct_answer_questions, path), "aokvqa", has_global_ids=True)
    if dataset is not None:
        raise InputError(f"--dataset {dataset} selects a dataset in a directory, but {path} is a file")
    return _open_declared_file(path) or _open_file(path)


def _open_directory(config: DataConfig) -> AnswerKey:
    """Open a data directory. The region files are read only for a held-out val split."""
    from relvqa.data.dataset import index_data_directory, open_dataset  # deferred: it imports torch

    benchmark, *others = find_benchmarks(index_data_directory(config), config)
    if others:
        names = " and ".join(item.name for item in (benchmark, *others))
        raise InputError(f"{config.data}: holds {names}; choose one with --dataset")
    if benchmark.results_format == "visual7w":
        return _open_file(Path(next(iter(benchmark.splits.values()))().source))
    normalize = str if benchmark.is_published else format_answer
    has_global_ids = benchmark.is_published and benchmark.results_format != "lines"
    answer_key = AnswerKey(dict(benchmark.splits), benchmark.metric, normalize, has_global_ids)
    answer_key.gqa_files = benchmark.gqa_files
    if "train" in benchmark.splits and "val" not in benchmark.splits:
        answer_key.read_held_out = cache(lambda: open_dataset(config).get_split("val"))
    return answer_key


def _open_declared_file(path: Path) -> AnswerKey | None:
    """Open `path` as a `dataset.yaml` in one of its two nearest parent directories declares it, or return None."""
    if (declared := load_declared_file(path)) is None:
        return None
    splits, benchmark = declared
    siblings = {name: read for name, read in benchmark.splits.items() if name not in (*splits, "train")}
    return AnswerKey(make_loaded_splits(splits), benchmark.metric, format_answer, sibling_splits=siblings)


def _open_file(path: Path) -> AnswerKey:
    read = partial(_read_splits, path=path)
    if re.fullmatch(r"qa\..*\.txt", path.name):
        return AnswerKey(read(daquar.read_questions), "exact")
    record_key, fields = _read_layout(path)
    if {"direct_answers", "difficult_direct_answer"} <= fields:
        raise InputError(f"{path}: A-OKVQA has two tasks; choose one with --dataset aokvqa or --dataset aokvqa-direct")
    if record_key == "images" and "qa_pairs" in fields:
        return AnswerKey(read(visual7w.read_annotations), "exact", str.lower)
    if record_key == "data" and path.name.lower().startswith("textvqa"):
        return AnswerKey(read(textvqa.read_questions), "textvqa", has_global_ids=True)
    has_vqa_fields = {"question_id", "answers"} <= fields and not find_columns(fields, {})["question"]
    if record_key in (None, "annotations") and has_vqa_fields:
        return AnswerKey(read(vqa.read_annotations), "vqa", has_global_ids=True)
    if "question_index" in fields:
        from relvqa.data.formats import clevr  # deferred, like `gqa`: it imports torch

        return AnswerKey(read(clevr.read_questions), "exact")
    if record_key not in (None, *_RECORD_KEYS) and "imageId" in fields:
        from relvqa.data.formats import gqa

        siblings = sorted(path.parent.iterdir())
        return AnswerKey(read(gqa.read_questions), "exact", has_global_ids=True, gqa_files=siblings)
    splits, metric = load_file_splits(path)
    return AnswerKey(make_loaded_splits(splits), metric, format_answer)


def _read_splits(reader: Reader, path: Path) -> SplitReaders:
    with wrap_read_errors(path):
        questions = Questions.from_records(reader(path), path)
    return make_loaded_splits(partition_by_split_column(questions))


def find_annotations_for_id_list(path: Path) -> Path | None:
    """VQA v2's val annotations, if `path` is a bare JSON list of ids, as VQA-CE's subsets of that split are."""
    if path.suffix.lower() != ".json" or not re.fullmatch(r"\s*\[[\d\s,\"]*\d[\s\"]*\]\s*", read_text(path)):
        return None
    annotations = path.with_name(_VQA2_VAL_ANNOTATIONS)
    if not annotations.is_file():
        raise InputError(
            f"{path}: lists question ids without answers, and {annotations.name} is not beside it; "
            f"name the annotations, and add --ids {path}"
        )
    return annotations


def _read_layout(path: Path) -> tuple[str | None, set[str]]:
    """The key that holds a JSON file's records, and the fields of the first. GQA's key is its first id."""
    if path.suffix.lower() != ".json":
        return None, set()
    with wrap_read_errors(path):
        decoder = json.JSONDecoder(object_pairs_hook=_drop_later_records)
        content, _ = decoder.raw_decode(read_text(path).lstrip())  # for JSON Lines, only the first record
    record_key = None
    if isinstance(content, dict):
        record_key = next((name for name in _RECORD_KEYS if name in content), next(iter(content), None))
        content = content.get(record_key)
    first_record = content[0] if isinstance(content, list) and content else content
    return record_key, set(first_record) if isinstance(first_record, Mapping) else set()


def _drop_later_records(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Truncate each list to its first item, to limit the memory that a large file needs."""
    return {key: value[:1] if isinstance(value, list) else value for key, value in pairs}
