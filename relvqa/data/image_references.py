"""Replacing the image references of a benchmark's questions with the image ids of its regions."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from relvqa.data.benchmarks.base import Benchmark, make_loaded_splits
from relvqa.data.questions.questions import Questions
from relvqa.data.regions.regions import Regions
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError


def resolve_image_references(benchmark: Benchmark, regions: Regions) -> Benchmark:
    """Replace each question's image reference with its id in `regions`. A published benchmark is resolved lazily."""
    image_ids: dict[str, str] = {}
    if not benchmark.is_published:
        splits = _select_image_column({name: read() for name, read in benchmark.splits.items()}, regions)
        benchmark = replace(benchmark, splits=make_loaded_splits(splits))
        sources = {reference: split.source for split in splits.values() for reference in split.images.table}
        image_ids = regions.resolver.resolve_all(sources)

    def read_resolved(name: str) -> Questions:
        questions = benchmark.splits[name]()
        images = questions.images.map_strings(
            lambda reference: image_ids.get(reference) or regions.resolver.resolve(reference, questions.source)
        )
        indices = [regions.index.get(image_id) for image_id in images.table]
        if None not in indices and not regions.stored_counts[np.array(indices, int)].any():
            log_message(f"Warning: every image of the {name} split has zero regions in {regions.origin}")
        return replace(questions, images=images)

    return replace(benchmark, splits={name: cache(partial(read_resolved, name)) for name in benchmark.splits})


def _select_image_column(splits: dict[str, Questions], regions: Regions) -> dict[str, Questions]:
    """Use a second image column, such as SLAKE's `img_name`, if it joins more questions to `regions` than the first."""
    if all(questions.alternate_images is None for questions in splits.values()):
        return splits
    alternates = {name: replace(split, images=split.alternate_images or split.images) for name, split in splits.items()}
    joined_count = sum(_count_joined(questions, regions) for questions in splits.values())
    if joined_count == sum(map(len, splits.values())):
        return splits
    return alternates if sum(_count_joined(split, regions) for split in alternates.values()) > joined_count else splits


def _count_joined(questions: Questions, regions: Regions) -> int:
    def has_regions(reference: str) -> bool:
        try:
            return regions.resolver.resolve(reference, questions.source) in regions.index
        except InputError:  # an ambiguous reference; it is reported if its column is selected
            return False

    return int(questions.match_images(has_regions).sum())
