"""The description of a dataset: its splits, its metric and its results format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from relvqa.data.questions.answers import Metric
from relvqa.data.questions.questions import Question, Questions, read_cached

if TYPE_CHECKING:  # it loads torch, which takes longer than `relvqa score` does
    from relvqa.data.regions.scenes import SceneFiles

SplitReaders = dict[str, Callable[[], Questions]]
Reader = Callable[..., Iterable[Question]]
ResultsFormat = Literal["vqa", "gqa", "lines", "visual7w", "aokvqa", "aokvqa-direct"]
OriginalChoices = Mapping[int | str, Mapping[str, int | str]]


@dataclass
class Benchmark:
    """A dataset's question files by split, which are read on demand."""

    name: str  # as recorded in a run
    splits: SplitReaders
    metric: Metric
    title: str = ""  # the name that scores are reported under
    family: str = ""  # the datasets of one family partition the same questions
    is_published: bool = True  # False for a custom dataset, and for caption files
    counts: dict[str, int] = field(default_factory=dict)  # the official number of questions in each split
    scored_on: str = ""  # a description of the scored questions, unless all are scored
    max_words: int = 64  # questions are truncated to this length
    has_shifted_test: bool = False  # the test split has answers, with other priors than the training split
    has_captions: bool = False  # the texts describe the images, and have no answers
    has_coco_ids: bool = False  # the image ids are COCO's
    results_format: ResultsFormat = "vqa"  # the format that the official evaluator reads
    submission_split: str | None = None  # the split that the evaluation server expects, if there is one
    read_original_choices: Callable[[], OriginalChoices] | None = (
        None  # reads the choices in the evaluator's form, if that differs
    )
    scenes: "SceneFiles | None" = None
    regions: list[Path] = field(default_factory=list)  # the region files that `dataset.yaml` names
    pairs: list[Path] = field(default_factory=list)  # the files of complementary pairs
    gqa_files: list[Path] = field(default_factory=list)  # the files that GQA's own metrics may read
    format_name: str = ""  # the name of the file format, if other datasets reuse it and its file names
    invariant: Callable[[Questions], bool] = lambda questions: True  # holds for every subset of this dataset

    @property
    def is_complete(self) -> bool:
        """Whether this is a named benchmark, with the official number of questions in each split that is present."""
        sizes = (len(self.splits[name]()) == count for name, count in self.counts.items() if name in self.splits)
        return bool(self.counts) and all(sizes)

    def format_title(self, split: str) -> str:
        """The name to report scores on `split` under. Files without the official counts never get the official one."""
        if self.format_name and not all(map(self._can_be_subset, {split, "train"} & {*self.counts} & {*self.splits})):
            return f"an unnamed set in {self.format_name}'s file format"
        if not self.counts or self._has_official_counts(split):
            title = self.title
        elif self.has_shifted_test:
            title = f"a subset or re-split in VQA-CP's format (not {self.title})"
        else:
            title = f"a subset of {self.title}"
        return f"{title} ({self.scored_on})" if self.scored_on else title

    def _can_be_subset(self, split: str) -> bool:
        questions = self.splits[split]()
        is_too_large = len(questions) > self.counts[split] and not self.has_shifted_test  # a re-split has other sizes
        return not is_too_large and self.invariant(questions)

    def _has_official_counts(self, split: str) -> bool:
        names = ["train", "test"] if self.has_shifted_test else [split if split in self.counts else "train"]
        return all(name in self.splits and len(self.splits[name]()) == self.counts[name] for name in names)


def make_lazy_splits(reader: Reader, files: Mapping[str, Path | None]) -> SplitReaders:
    """A cached reader for each split in `files` that has a path."""
    return {split: cache(partial(read_cached, reader, path)) for split, path in files.items() if path}


def make_loaded_splits(parts: Mapping[str, Questions]) -> SplitReaders:
    return {split: partial(parts.__getitem__, split) for split in parts}
