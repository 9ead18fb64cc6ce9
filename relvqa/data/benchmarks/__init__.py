"""Recognizing the question files in a directory: which dataset they are, and how it is scored."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from relvqa.config import DataConfig
from relvqa.data.benchmarks import captions, custom, others, scenes, vqa
from relvqa.data.benchmarks.base import Benchmark
from relvqa.data.file_index import FileIndex
from relvqa.data.manifest import MANIFEST_PATTERN, read_manifest
from relvqa.utils.errors import InputError, format_list, require_choice

__all__ = ["BENCHMARKS", "Benchmark", "find_benchmarks"]

Finder = Callable[[FileIndex, DataConfig], Benchmark | None]

_PRIMARY: dict[str, Finder] = {
    "vqa2": vqa.find_vqa2,
    "vqacp2": vqa.find_vqacp2,
    "vqamc": vqa.find_multiple_choice,
    "gqa": scenes.find_gqa,
    "clevr": scenes.find_clevr,
    "telling": partial(others.find_visual7w, "telling"),
    "pointing": partial(others.find_visual7w, "pointing"),
}
# Beside a primary dataset, or a dataset.yaml that names question files, only --dataset selects these.
_SECONDARY: dict[str, Finder] = {
    "vqa1": vqa.find_vqa1,
    "vqacp1": vqa.find_vqacp1,
    "okvqa": vqa.find_okvqa,
    "aokvqa": others.find_aokvqa,
    "aokvqa-direct": others.find_aokvqa_direct,
    "textvqa": others.find_textvqa,
    "daquar": others.find_daquar,
}
_CAPTIONS: dict[str, Finder] = {
    "captions": captions.find_captions,
    **{name: partial(captions.find_karpathy, name) for name in captions.KARPATHY_FILES},
}
BENCHMARKS = _PRIMARY | {"own": custom.find_custom_dataset} | _SECONDARY | _CAPTIONS


def find_benchmarks(
    file_index: FileIndex, config: DataConfig, required: bool = True, matching: bool = False
) -> list[Benchmark]:
    """The dataset that `config` names, or else those in `file_index`. With `matching`, captions take precedence."""
    name = config.dataset or ("vqacp2" if config.test_ids else None)
    if config.test_ids and name != "vqacp2":
        raise InputError(f"--test-ids rebuilds vqacp2, and does not go with --dataset {name}")
    if name is not None:
        require_choice("--dataset", name, BENCHMARKS)
        preferences = [[BENCHMARKS[name]]]
    else:
        primary = list(_PRIMARY.values())
        secondary = list(_SECONDARY.values())
        if matching:
            preferences = [[custom.find_declared_dataset], [captions.find_captions], primary, secondary]
        else:
            preferences = [[*primary, custom.find_declared_dataset], secondary, [captions.find_captions]]
        preferences.append([custom.find_custom_dataset if required else custom.find_optional_dataset])
    for finders in preferences:
        candidates = [find_benchmark(file_index, config) for find_benchmark in finders]
        if benchmarks := [benchmark for benchmark in candidates if benchmark and benchmark.splits]:
            return [_apply_manifest(benchmark, file_index) for benchmark in benchmarks]
    if not required:
        return []
    message = f"{file_index.root}: holds no questions{f' of {name}' if name else ''}"
    if archives := file_index.find_all(r".*\.(zip|tar|tgz|tar\.(gz|xz|bz2))"):
        raise InputError(f"{message}; unzip or unpack {format_list(path.name for path in archives)} first")
    raise InputError(
        f"{message}; expected files named after their splits, such as train.csv or data/train-00000-of-00001.parquet, "
        "the standard files of a dataset in `relvqa list`, or a dataset.yaml with a line such as `train: FILE`"
    )


def _apply_manifest(benchmark: Benchmark, file_index: FileIndex) -> Benchmark:
    """A `dataset.yaml` that names no question files describes the benchmark beside it."""
    paths = file_index.list_matches(MANIFEST_PATTERN)
    paths = [path for path in paths if path.parent == file_index.root] or paths
    if benchmark.name == "own" or len(paths) != 1:
        return benchmark
    manifest = read_manifest(paths[0])
    if manifest.has_question_files:
        return benchmark
    file_index.used_files.add(paths)
    if benchmark.is_published and manifest.settings.has_question_settings:
        raise InputError(
            f"{manifest.path}: `metric`, `columns`, `split_column` and `where` do not apply to {benchmark.name}; "
            "delete them, or name your own question files with `train: FILE`"
        )
    return replace(benchmark, regions=manifest.region_paths or benchmark.regions)
