"""Caption datasets, for matching images with sentences."""

from pathlib import Path

from relvqa.config import DataConfig
from relvqa.data.benchmarks.base import Benchmark, make_loaded_splits
from relvqa.data.benchmarks.custom import QuestionFiles, find_manifest_or_default
from relvqa.data.file_index import FileIndex
from relvqa.data.formats import captions
from relvqa.data.questions.questions import Questions, read_cached
from relvqa.data.questions.splits import partition_by_split_column, require_separate_images
from relvqa.utils.errors import InputError

KARPATHY_FILES = {
    "coco-captions": r"dataset_coco\.json",
    "flickr8k": r"dataset_flickr8k\.json",
    "flickr30k": r"dataset_flickr30k\.json",
}


def _create_benchmark(path: Path, sentences: Questions) -> Benchmark:
    parts = partition_by_split_column(sentences)
    require_separate_images(parts)
    title = f"the captions in {path.name}"
    return Benchmark(
        "captions", make_loaded_splits(parts), "exact", title, "captions", is_published=False, has_captions=True
    )


def find_karpathy(name: str, file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    path = file_index.find_one(KARPATHY_FILES[name])
    return None if path is None else _create_benchmark(path, read_cached(captions.read_karpathy, path))


def find_captions(file_index: FileIndex, config: DataConfig) -> Benchmark | None:
    names = [name for name, pattern in KARPATHY_FILES.items() if file_index.find_all(pattern)]
    if len(names) > 1:
        options = " or ".join(names)
        raise InputError(f"{file_index.root}: holds several caption datasets; choose one with --dataset {options}")
    if names:
        return find_karpathy(names[0], file_index, config)
    if path := file_index.find_one(r"Flickr8k\.token\.txt|results_\d+\.token"):
        split_lists = file_index.find_all(r"Flickr_8k\.(train|dev|test)Images\.txt")
        return _create_benchmark(path, read_cached(captions.read_token_file, path, *split_lists))
    if path := file_index.find_one(r"captions\.(json|jsonl|csv|tsv|txt|parquet)"):
        files = QuestionFiles(find_manifest_or_default(file_index), {"train": [path]})
        return _create_benchmark(path, files.read_split("train"))
    return None
