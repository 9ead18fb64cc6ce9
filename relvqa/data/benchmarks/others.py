"""Visual7W, A-OKVQA, TextVQA and DAQUAR."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from relvqa.config import DataConfig
from relvqa.data.benchmarks.base import Benchmark, make_lazy_splits, make_loaded_splits
from relvqa.data.file_index import FileIndex
from relvqa.data.formats import aokvqa, daquar, textvqa, visual7w
from relvqa.data.manifest import SPLITS
from relvqa.data.questions.questions import read_cached
from relvqa.data.questions.splits import partition_by_split_column


def find_visual7w(task: str, file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    # The toolkit's download script renames the file, in a directory named for the task.
    paths = file_index.find_all(r"dataset\.json")
    renamed = (path for path in paths if path.absolute().parent.name == f"visual7w-{task}")
    path = file_index.find_one(rf"dataset_v7w_{task}\.json") or next(renamed, None)
    if path is None:
        return None
    return Benchmark(
        task,
        make_loaded_splits(partition_by_split_column(read_cached(visual7w.read_questions, path))),
        "exact",
        title=f"the Visual7W {task} questions in {path.name}",
        family=task,
        results_format="visual7w",
        read_original_choices=partial(visual7w.read_original_choices, path),
    )


def _find_aokvqa_files(file_index: FileIndex) -> dict[str, Path | None]:
    return {split: file_index.find_one(rf"aokvqa_v1p0_{split}\.json") for split in SPLITS}


def find_aokvqa(file_index: FileIndex, config: DataConfig) -> Benchmark:
    return Benchmark(
        "aokvqa",
        make_lazy_splits(aokvqa.read_multiple_choice_questions, _find_aokvqa_files(file_index)),
        "exact",
        title="A-OKVQA multiple choice",
        family="aokvqa",
        counts={"train": 17_056, "val": 1_145, "test": 6_702},
        has_coco_ids=True,
        results_format="aokvqa",
        submission_split="test",
    )


def find_aokvqa_direct(file_index: FileIndex, config: DataConfig) -> Benchmark:
    return replace(
        find_aokvqa(file_index, config),
        name="aokvqa-direct",
        splits=make_lazy_splits(aokvqa.read_direct_answer_questions, _find_aokvqa_files(file_index)),
        metric="aokvqa",
        title="A-OKVQA direct answers",
        scored_on="the questions not marked as difficult",
        results_format="aokvqa-direct",
    )


def find_textvqa(file_index: FileIndex, config: DataConfig) -> Benchmark:
    files = {split: file_index.find_one(rf"TextVQA_[\d.]+_{split}\.json") for split in SPLITS}
    return Benchmark(
        "textvqa",
        make_lazy_splits(textvqa.read_questions, files),
        "textvqa",
        title="TextVQA",
        family="textvqa",
        counts={"train": 34_602, "val": 5_000, "test": 5_734},
        submission_split="test",
    )


def find_daquar(file_index: FileIndex, config: DataConfig) -> Benchmark:
    files = {split: file_index.find_one(rf"qa\.894\.raw\.{split}\.txt") for split in ("train", "test")}
    return Benchmark(
        "daquar",
        make_lazy_splits(daquar.read_questions, files),
        "exact",
        title="DAQUAR",
        family="daquar",
        counts={"train": 6_795, "test": 5_673},
        scored_on="the questions with one answer",
        results_format="lines",
    )
