"""A dataset: questions by split, joined to the regions of their images."""

from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from relvqa.config import DataConfig
from relvqa.data.benchmarks import Benchmark, find_benchmarks
from relvqa.data.benchmarks.base import make_loaded_splits
from relvqa.data.demo import get_demo_directory
from relvqa.data.file_index import FileIndex
from relvqa.data.formats import vqa
from relvqa.data.formats.region_registry import open_regions
from relvqa.data.image_references import resolve_image_references
from relvqa.data.leakage import ComparedText, TrainingSet, exclude_leaked_questions, hash_images
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.splits import hold_out_validation, resplit_by_priors
from relvqa.data.regions.regions import Regions
from relvqa.data.store import FeatureKind
from relvqa.utils.errors import InputError, format_list


class DatasetSplits:
    """A benchmark's questions, under the splits that `config` derives, and the regions of their images."""

    def __init__(self, file_index: FileIndex, benchmark: Benchmark, config: DataConfig, matching: bool = False) -> None:
        self.regions, self.grid = open_regions(file_index, config, benchmark.regions, benchmark.scenes)
        benchmark = resolve_image_references(benchmark, self.regions)
        if config.resplit is not None:
            benchmark = _resplit_benchmark(benchmark, config.resplit)
        self.file_index = file_index
        self.benchmark = benchmark
        self.metric = benchmark.metric
        # A matching model reads no choices, and a caption's image is its target.
        self._compared_text: ComparedText = "words" if matching else "words and choices"
        if benchmark.has_captions:
            self._compared_text = "none"
        self._splits = dict(benchmark.splits)
        if "train" in self._splits and "val" not in self._splits:
            parts = cache(lambda: self._hold_out_validation(benchmark.splits["train"]()))
            others = {name: read for name, read in self._splits.items() if name != "train"}
            self._splits = {"train": lambda: parts()[0], "val": lambda: parts()[1]} | others
        self._training_sets: dict[str, TrainingSet] = {}

    def _hold_out_validation(self, questions: Questions) -> tuple[Questions, Questions]:
        return hold_out_validation(questions, hash_images(questions.images.table, self.regions))

    def get_regions(self, kind: FeatureKind) -> Regions:
        """The source of a model's nodes: the regions, or the cells of the grid."""
        regions = self.grid if kind == "grid" and self.grid is not None else self.regions
        if regions.kind != kind:
            raise InputError(f"{self.file_index.root}: holds no {kind} features, only {regions.kind} features")
        return regions

    @property
    def split_names(self) -> list[str]:
        return list(self._splits)

    @property
    def scored_splits(self) -> list[str]:
        """The splits that a finished run is scored on: val, and a test split with shifted answer priors."""
        return ["val", "test"] if self.benchmark.has_shifted_test and "test" in self._splits else ["val"]

    def get_split(self, name: str) -> Questions:
        """The questions of the split `name`. The leak rule is applied to "train"."""
        return self.select_training(name).parts[0] if name == "train" else self.read_unfiltered_split(name)

    def read_unfiltered_split(self, name: str) -> Questions:
        if name not in self._splits:
            raise InputError(f"{self.file_index.root}: has no {name} questions, only {', '.join(self._splits)}")
        return self._splits[name]()

    def select_training(self, train_on: str = "train") -> TrainingSet:
        """The questions of "train" or "train+val". A complete benchmark keeps its official training split."""
        if train_on not in self._training_sets:
            names = train_on.split("+")
            parts = [self.read_unfiltered_split(name) for name in names]
            held_out = [name for name in self._splits if name not in names]
            is_official = self.benchmark.is_complete
            self._training_sets[train_on] = TrainingSet(parts) if is_official else self.exclude_repeats(parts, held_out)
        return self._training_sets[train_on]

    def exclude_repeats(self, parts: list[Questions], held_out: list[str]) -> TrainingSet:
        """Apply the leak rule to `parts`, against the splits named in `held_out`."""
        stores = [self.regions] if self.grid is None else [self.regions, self.grid]
        splits = {name: self.read_unfiltered_split(name) for name in held_out}
        return exclude_leaked_questions(parts, splits, stores, self._compared_text)

    def get_answered_split(self, name: str) -> Questions:
        return require_answers(self.get_split(name))

    def get_image_ids(self, splits: list[str]) -> set[str]:
        return {image_id for name in splits for image_id in self.get_split(name).images.table}

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        return [pair for path in self.benchmark.pairs for pair in vqa.read_complementary_pairs(path)]

    def find_pair_rows(self, questions: Questions) -> np.ndarray:
        """[pairs, 2]: the complementary pairs with both members among `questions`."""
        rows = {question_id: row for row, question_id in enumerate(questions.ids)} if self.benchmark.pairs else {}
        pair_rows = [(rows[first], rows[second]) for first, second in self.pairs if first in rows and second in rows]
        return np.array(pair_rows, np.int64).reshape(-1, 2)


def require_answers(questions: Questions) -> Questions:
    """Refuse scored questions without an answer. If none is scored, one answer among `questions` is enough."""
    if not questions.has_answers:
        is_refused = questions.scored_mask & (questions.answers.counts == 0)
        ids = questions.select_rows(is_refused).ids or questions.ids
        raise InputError(f"{questions.source}: {len(ids)} questions have no answer: {format_list(ids)}")
    return questions


def find_image_indices(questions: Questions, regions: Regions) -> np.ndarray:
    """The index in `regions` of each question's image."""
    images = questions.images.map_to_array(lambda image_id: regions.index.get(image_id, -1))
    if (images < 0).any():
        unjoined = questions.select_rows(images < 0)
        raise InputError(
            f"{questions.source}: {len(unjoined)} of {len(questions)} questions ask about images that have no regions "
            f"in {regions.origin}. Images: {format_list(unjoined.images.table)}; questions: {format_list(unjoined.ids)}"
        )
    return images.astype(np.int64)


def _resplit_benchmark(benchmark: Benchmark, seed: int) -> Benchmark:
    names = [name for name in ("train", "test" if benchmark.has_shifted_test else "val") if name in benchmark.splits]
    parts = [benchmark.splits[name]() for name in names]
    if "train" not in names or not all(part.has_answers for part in parts):
        raise InputError("--resplit needs training questions, each with an answer")
    pool = Questions.concat(parts)
    if len(set(pool.ids)) < len(pool):  # CLEVR restarts its numbering in each split
        ids: list[int | str] = [f"{name}-{id_}" for name, part in zip(names, parts, strict=True) for id_ in part.ids]
        pool = replace(pool, ids=ids)
    train, test = resplit_by_priors(pool, seed)
    return replace(
        benchmark,
        name=f"{benchmark.name}-resplit-{seed}",
        title=f"a changing-priors re-split (seed {seed}) of {benchmark.format_title('train')}",
        splits=make_loaded_splits({"train": train, "test": test}),
        counts={},
        scored_on="",  # already part of the title
        has_shifted_test=True,
        results_format="vqa"
        if benchmark.results_format == "lines"
        else benchmark.results_format,  # lines follow a file's order
        submission_split=None,
    )


def index_data_directory(config: DataConfig) -> FileIndex:
    root = get_demo_directory() if config.data is None else Path(config.data)
    return FileIndex(root.parent if root.is_file() and root.stem == "dataset" else root)


def open_dataset(config: DataConfig, matching: bool = False) -> DatasetSplits:
    file_index = index_data_directory(config)
    benchmark, *others = find_benchmarks(file_index, config, matching=matching)
    if others:
        names = " and ".join(item.name for item in (benchmark, *others))
        raise InputError(f"{file_index.root}: holds {names}; choose one with --dataset")
    return DatasetSplits(file_index, benchmark, config, matching)


def open_images(path: str | Path) -> DatasetSplits:
    """Open the region files in `path`, without questions."""
    return DatasetSplits(FileIndex(Path(path)), Benchmark("images", {}, "exact"), DataConfig(regions=str(path)))
