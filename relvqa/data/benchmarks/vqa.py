"""The datasets in VQA's file format: VQA v1 and v2, VQA-CP v1 and v2, and OK-VQA."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from relvqa.config import DataConfig
from relvqa.data.benchmarks.base import Benchmark, SplitReaders, make_loaded_splits
from relvqa.data.file_index import FileIndex
from relvqa.data.formats import vqa
from relvqa.data.questions.questions import Questions, read_cached
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list, wrap_read_errors

_YEARS = {"train": 2014, "val": 2014, "test": 2015, "test-dev": 2015}
_V1_COUNTS = {"train": 248_349, "val": 121_512, "test": 244_302}
_V2_COUNTS = {"train": 443_757, "val": 214_354, "test": 447_793, "test-dev": 107_394}
_V2_ANNOTATIONS = "v2_mscoco_train2014_annotations.json", "v2_mscoco_val2014_annotations.json"
_PAIRS_PATTERN = r"v2_mscoco_(train|val)2014_complementary_pairs\.json"


def _has_ten_answers_each(questions: Questions) -> bool:
    """TDIUC, for example, reuses VQA's file names with one answer for each question. Test questions have none."""
    return set(questions.answers.counts.tolist()) <= {0, 10}


_create_benchmark = partial(
    Benchmark,
    metric="vqa",
    family="vqa",
    max_words=14,
    has_coco_ids=True,
    format_name="VQA",
    invariant=_has_ten_answers_each,
)


def _find_annotations(file_index: FileIndex, path: Path, name: str) -> Path | None:
    """The file `name`, preferably in the directory of the question file `path`."""
    sibling = path.with_name(name)
    return sibling if sibling.is_file() else file_index.find_one(re.escape(name))


def _read_split(
    file_index: FileIndex,
    path: Path,
    annotations_name: str,
    needs_answers: bool = True,
    fallback_names: Sequence[str] = (),
) -> Questions:
    """If the file `annotations_name` is missing, the answers are read from all the files in `fallback_names`."""
    fallback_paths = (_find_annotations(file_index, path, name) for name in fallback_names)
    if annotations := _find_annotations(file_index, path, annotations_name):
        annotation_paths = [annotations]
    elif annotation_paths := list(filter(None, fallback_paths)):
        sources = " and ".join(map(str, annotation_paths))
        log_message(f"{annotations_name} is missing, so the answers to {path.name} are read from {sources}")
    elif needs_answers:
        alternative = f", nor are {' and '.join(fallback_names)}, which also hold them" if fallback_names else ""
        raise InputError(f"{path}: its answers, {annotations_name}, are not in {file_index.root}{alternative}")
    file_index.used_files.add(annotation_paths)
    return read_cached(vqa.read_questions, path, *annotation_paths)


def _find_splits(file_index: FileIndex, task: str, version: str = "") -> SplitReaders:
    splits: SplitReaders = {}
    for split, year in _YEARS.items():
        if path := file_index.find_one(rf"{version}{task}_mscoco_{split}{year}_questions\.json"):
            annotations_name = f"{version}mscoco_{split}{year}_annotations.json"
            splits[split] = cache(partial(_read_split, file_index, path, annotations_name, needs_answers=year == 2014))
    return splits


def _find_vqacp_splits(file_index: FileIndex, version: str, fallback_names: Sequence[str] = ()) -> SplitReaders:
    splits: SplitReaders = {}
    for split in ("train", "test"):
        if path := file_index.find_one(rf"vqacp_{version}_{split}_questions\.json"):
            name = f"vqacp_{version}_{split}_annotations.json"
            splits[split] = cache(partial(_read_split, file_index, path, name, fallback_names=fallback_names))
    return splits


def find_vqa2(file_index: FileIndex, config: DataConfig) -> Benchmark:
    splits = _find_splits(file_index, "OpenEnded", "v2_")
    pairs = file_index.find_all(_PAIRS_PATTERN)
    return _create_benchmark("vqa2", splits, title="VQA v2", counts=_V2_COUNTS, submission_split="test", pairs=pairs)


def find_multiple_choice(file_index: FileIndex, config: DataConfig) -> Benchmark:
    splits = _find_splits(file_index, "MultipleChoice")
    return _create_benchmark(
        "vqamc", splits, title="VQA v1 multiple choice", counts=_V1_COUNTS, submission_split="test"
    )


def _holds_okvqa(file_index: FileIndex) -> bool:
    """OK-VQA's files have the names of VQA v1's."""
    return any(map(vqa.is_okvqa, file_index.find_all(r"OpenEnded_mscoco_(train|val)2014_questions\.json")))


def find_vqa1(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    if _holds_okvqa(file_index):
        return None
    splits = _find_splits(file_index, "OpenEnded")
    return _create_benchmark("vqa1", splits, title="VQA v1", counts=_V1_COUNTS, submission_split="test")


def find_okvqa(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    """Its val2014 files are the test split that papers report."""
    if config.dataset != "okvqa" and not _holds_okvqa(file_index):
        return None
    file_splits = _find_splits(file_index, "OpenEnded")
    splits = {
        split: file_splits[file_split]
        for split, file_split in (("train", "train"), ("test", "val"))
        if file_split in file_splits
    }
    counts = {"train": 9_009, "test": 5_046}
    return _create_benchmark("okvqa", splits, title="OK-VQA", family="okvqa", counts=counts, max_words=64)


def find_vqacp1(file_index: FileIndex, config: DataConfig) -> Benchmark:
    title = "the questions in VQA-CP v1's files"
    return _create_benchmark("vqacp1", _find_vqacp_splits(file_index, "v1"), title=title, has_shifted_test=True)


def find_vqacp2(file_index: FileIndex, config: DataConfig) -> Benchmark:
    if config.test_ids:
        splits = _rebuild_vqacp2(_find_splits(file_index, "OpenEnded", "v2_"), Path(config.test_ids))
    else:
        splits = _find_vqacp_splits(file_index, "v2", _V2_ANNOTATIONS)  # ReGAT's download lacks the test annotations
    counts = {"train": 438_183, "test": 219_928}
    pairs = file_index.find_all(_PAIRS_PATTERN)
    return _create_benchmark("vqacp2", splits, title="VQA-CP v2", counts=counts, has_shifted_test=True, pairs=pairs)


def _rebuild_vqacp2(vqa2_splits: SplitReaders, id_file: Path) -> SplitReaders:
    """VQA-CP v2 reassigns the questions of VQA v2's train and val, so its test ids determine it."""
    if not {"train", "val"} <= set(vqa2_splits):
        raise InputError(f"{id_file}: rebuilding VQA-CP needs VQA v2's train and val files in --data")
    pool = Questions.concat([vqa2_splits["train"](), vqa2_splits["val"]()])
    with wrap_read_errors(id_file):
        test_ids = set(map(int, vqa.read_question_ids(id_file)))
    if unknown := sorted(test_ids.difference(pool.ids)):
        raise InputError(f"{id_file}: {len(unknown)} ids are not in VQA v2's train or val: {format_list(unknown)}")
    if not 0 < len(test_ids) < len(pool):
        raise InputError(f"{id_file}: must list some of the questions, but not all")
    if test_ids == set(vqa2_splits["val"]().ids):  # as in qid2type_v2.json
        raise InputError(f"{id_file}: lists VQA v2's val split, not VQA-CP's test split; give qid2type_cpv2.json")
    in_test = np.array([id_ in test_ids for id_ in pool.ids])
    return make_loaded_splits({"train": pool.select_rows(~in_test), "test": pool.select_rows(in_test)})
