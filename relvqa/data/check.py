"""`relvqa check`: a report on the questions, regions and problems of a data directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.config import DataConfig
from relvqa.data.benchmarks import Benchmark, find_benchmarks
from relvqa.data.benchmarks.custom import list_skipped_records
from relvqa.data.dataset import DatasetSplits, find_image_indices, index_data_directory
from relvqa.data.edges.scenes import count_scene_edges
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.region_registry import index_region_directories
from relvqa.data.formats.word_lists import find_glove_files
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.label_store import read_notes
from relvqa.data.regions.regions import Regions
from relvqa.data.unused_files import list_unused_files
from relvqa.graphs import SpatialGraph
from relvqa.utils.errors import InputError

_IMAGE_SAMPLE_SIZE = 1000
_MAX_LISTED_RECORDS = 20


class _ReportBuilder:
    """Builds the report. An `InputError` is recorded in `problems`, and ends only the section that raised it."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.file_index = index_data_directory(config)
        self.report: dict[str, Any] = {}
        self.problems: list[str] = []
        self.question_files = [Path(config.test_ids)] if config.test_ids else []
        self.region_indices: list[FileIndex] = []

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.append(str(error))

    def add_benchmark(self, benchmark: Benchmark) -> None:
        section = self.report[benchmark.name] = {"metric": benchmark.metric}
        for split, read in benchmark.splits.items():
            with self._record_errors():
                section[split] = {"questions": len(read())}
                self.question_files.append(Path(read().source))
        dataset = None
        with self._record_errors():
            self.region_indices += index_region_directories(self.file_index, self.config, benchmark.regions)
            dataset = DatasetSplits(self.file_index, benchmark, self.config)
        if dataset is None:
            return
        if "regions" not in self.report:
            self._add_regions(dataset)
        # This replaces the counts above, because the dataset's splits may differ from those of its files.
        section = self.report[benchmark.name] = self._describe_questions(dataset)
        if not benchmark.is_published and (
            skipped := list_skipped_records(read() for read in benchmark.splits.values())
        ):
            section["skipped_records"] = {"count": len(skipped), "first": skipped[:_MAX_LISTED_RECORDS]}
        if not self.problems and "train" in dataset.split_names and dataset.select_training().excluded_count:
            section["train"]["left_out_as_repeats"] = dataset.select_training().excluded_count

    def _add_regions(self, dataset: DatasetSplits) -> None:
        self.report["regions"] = _describe_regions(dataset.regions)
        with self._record_errors():
            dataset.regions.validate_features()
            self.report["graphs"] = _describe_graphs(dataset)
        if dataset.grid is not None:
            self.report["grid"] = _describe_regions(dataset.grid)
            with self._record_errors():
                dataset.grid.validate_features()

    def _describe_questions(self, dataset: DatasetSplits) -> dict[str, Any]:
        benchmark = dataset.benchmark
        section: dict[str, Any] = {"metric": benchmark.metric}
        vocabulary = None
        with self._record_errors():
            section["reported_as"] = benchmark.format_title("val")
            if not benchmark.has_captions and dataset.get_answered_split("train").choices is None:
                vocabulary = Vocabulary.from_questions(dataset.get_split("train"), dataset.metric, benchmark.max_words)
                section |= {"words": len(vocabulary.words), "answers": len(vocabulary.answers)}
        for split in dataset.split_names:
            with self._record_errors():
                _add_split(section.setdefault(split, {}), dataset, split, vocabulary)
        return section


def check_data(config: DataConfig) -> dict[str, Any]:
    """Report each dataset in `config.data`, the unused files and all problems. This reads every feature."""
    builder = _ReportBuilder(config)
    for benchmark in find_benchmarks(builder.file_index, config):
        builder.add_benchmark(benchmark)
    if glove_paths := find_glove_files(builder.file_index):
        builder.report["word_vectors"] = [str(path) for path in glove_paths]
    if unused_files := list_unused_files(builder.file_index, builder.region_indices, builder.question_files):
        builder.report["passed_over"] = unused_files
    return builder.report | {"problems": list(dict.fromkeys(builder.problems))}


def _describe_regions(regions: Regions) -> dict[str, Any]:
    counts = regions.stored_counts
    section = {
        "files": [file.origin for file in regions.files],
        "images": len(set(regions.ids)),
        "width": regions.channels,
        "boxes": regions.has_boxes,
        "extractor": regions.extractor or "not recorded",
        "per_image": f"{counts.min()} to {counts.max()}, {counts.mean():.1f} on average",
        "images_without_regions": int((counts == 0).sum()),
    }
    if notes := [note for file in regions.files if file.names is not None for note in read_notes(file)]:
        section["notes"] = notes
    if regions.annotated:
        section["annotated"] = "these regions are ground-truth objects, not a detector's"
    return section


def _add_split(section: dict[str, Any], dataset: DatasetSplits, split: str, vocabulary: Vocabulary | None) -> None:
    """Add the statistics of `split` to `section`, then validate its answers and images."""
    questions = dataset.get_split(split)
    section |= {
        "questions": len(questions),
        "images": len(questions.images.table),
        "joined": int(questions.match_images(dataset.regions.index.__contains__).sum()),
        "with_answers": int((questions.answers.counts > 0).sum()),
        "empty": int((questions.words.counts == 0).sum()),
        "cut_short": int((questions.words.counts > dataset.benchmark.max_words).sum()),
    }
    if questions.unused_fields:
        section["unused_fields"] = questions.unused_fields
    if dataset.grid is not None:
        section["joined_to_grid"] = int(questions.match_images(dataset.grid.index.__contains__).sum())
    if questions.choices is not None:
        section["choices"] = f"{questions.choices.counts.min()} to {questions.choices.counts.max()}"
    if vocabulary is not None and questions.has_answers:
        max_accuracy = vocabulary.encode_questions(questions).compute_max_accuracy(len(vocabulary.answers))
        section["ceiling"] = round(100 * max_accuracy, 2)
    if section["with_answers"] or (split in ("train", "val") and not dataset.benchmark.has_captions):
        dataset.get_answered_split(split)
    from_scenes = dataset.regions.annotated and dataset.benchmark.scenes is not None
    if from_scenes and split not in ("train", "val") and section["joined"] < len(questions):
        section["note"] = "scene graphs are published only for train and val, so this split needs detected regions"
    elif section["joined"] or section["with_answers"]:  # a test split's features are often not downloaded at all
        find_image_indices(questions, dataset.regions)


def _describe_graphs(dataset: DatasetSplits) -> dict[str, Any]:
    regions = dataset.regions
    graphs = {}
    sample = np.arange(len(regions))[:: max(1, len(regions) // _IMAGE_SAMPLE_SIZE)]
    pair_count = max(1, int((regions.counts * (regions.counts - 1))[sample].sum()))

    def describe_edges(edge_count: int, label_count: int) -> dict[str, Any]:
        return {
            "labels": label_count,
            "edges_per_image": round(edge_count / len(sample), 1),
            "edges_per_pair": round(edge_count / pair_count, 3),
        }

    if regions.has_boxes:
        builder = SpatialGraph()
        batches = (builder(regions.to_batch(chunk)) for chunk in regions.split_chunks(sample))
        edge_count = sum(int(batch.edge_type.count_nonzero()) for batch in batches)
        graphs["spatial"] = describe_edges(edge_count, builder.num_relations - 1)
    spec = SemanticEdgeSpec.from_dataset(dataset)
    if spec.source == "scenes" and dataset.benchmark.scenes is not None:
        counts = count_scene_edges(dataset.benchmark.scenes, regions, sample)
        graphs["semantic"] = {"source": spec.source, **describe_edges(*counts)}
    elif spec.source is not None:
        table = spec.open_edge_table(dataset, regions, None)
        edge_count = int(np.count_nonzero(table.gather_edges(sample, sample).triples[:, 2]))
        graphs["semantic"] = {"source": spec.source, **describe_edges(edge_count, len(table.labels) - 1)}
    return graphs
