"""GQA and CLEVR, which ship with scene graphs. Their readers load torch, so they are imported on use."""

from relvqa.config import DataConfig
from relvqa.data.benchmarks.base import Benchmark, make_lazy_splits
from relvqa.data.file_index import FileIndex
from relvqa.data.formats.gqa_annotations import SCORING_FILE_PATTERN
from relvqa.data.manifest import SPLITS
from relvqa.data.questions.questions import Questions

_GQA_FILES = {
    **{split: f"{split}_balanced_questions" for split in ("train", "val", "testdev", "test", "challenge")},
    "submission": "submission_all_questions",
    **{
        f"ood-{split}-{part}": f"ood_{split}_{part}(_questions)?"
        for split in ("val", "testdev")
        for part in ("head", "tail", "all")
    },
}
_CLEVR_ANSWERS = {
    *("yes", "no", *map(str, range(11))),
    *("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    *("cube", "sphere", "cylinder", "small", "large", "metal", "rubber"),
}


def find_gqa(file_index: FileIndex, config: DataConfig) -> Benchmark:
    from relvqa.data.formats import gqa
    from relvqa.data.regions.scenes import SceneFiles

    # MMF's .npy copy of a split is used where GQA's own file is absent.
    files = {
        split: file_index.find_one(rf"{name}\.json") or file_index.find_one(rf"{name}\.npy")
        for split, name in _GQA_FILES.items()
    }
    scenes = file_index.find_all(r"(.*_)?sceneGraphs\.json")
    return Benchmark(
        "gqa",
        make_lazy_splits(gqa.read_questions, files),
        "exact",
        title="GQA",
        format_name="GQA",
        family="gqa",
        counts={"train": 943_000, "val": 132_062, "testdev": 12_578},
        results_format="gqa",
        submission_split="submission",
        gqa_files=[*filter(None, files.values()), *file_index.find_all(SCORING_FILE_PATTERN), *scenes],
        scenes=SceneFiles(scenes, gqa.read_scenes) if scenes else None,
    )


def _has_only_clevr_answers(questions: Questions) -> bool:
    return _CLEVR_ANSWERS.issuperset(questions.answers.table)


def find_clevr(file_index: FileIndex, config: DataConfig) -> Benchmark:
    from relvqa.data.formats import clevr
    from relvqa.data.regions.scenes import SceneFiles

    files = {split: file_index.find_one(rf"CLEVR_{split}_questions\.json") for split in SPLITS}
    scenes = file_index.find_all(r"CLEVR_(train|val|test)_scenes\.json")
    return Benchmark(
        "clevr",
        make_lazy_splits(clevr.read_questions, files),
        "exact",
        title="CLEVR",
        format_name="CLEVR",
        invariant=_has_only_clevr_answers,
        family="clevr",
        counts={"train": 699_989, "val": 149_991, "test": 149_988},
        results_format="lines",
        submission_split="test",
        scenes=SceneFiles(scenes, clevr.read_scenes) if scenes else None,
    )
