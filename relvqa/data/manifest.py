"""`dataset.yaml`: what a data directory declares about its files."""

import glob
import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from relvqa.data.file_index import FileIndex
from relvqa.data.questions.columns import FIELDS, Columns, normalize_field_name
from relvqa.utils.errors import InputError, require_choice, wrap_read_errors
from relvqa.utils.files import read_text
from relvqa.utils.options import convert_value

MANIFEST_PATTERN = r"dataset\.ya?ml"
SPLITS = "train", "val", "test"
_SYNONYMS = {"dev": "val", "valid": "val", "validate": "val", "validation": "val", "answers": "answer"}

Paths = str | list[str] | None
Values = list[str | int | bool] | str | int | bool


class SplitColumn(msgspec.Struct, forbid_unknown_fields=True):
    """The column that assigns rows to splits, and its values for each split. Rows under `ignore` are not read."""

    name: str
    train: Values = []
    val: Values = []
    test: Values = []
    ignore: Values = []


class ManifestSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of `dataset.yaml`. All are optional."""

    # Questions
    train: Paths = None
    val: Paths = None
    test: Paths = None
    name: str | int | None = None
    metric: Literal["vqa", "votes", "exact"] | None = None
    columns: dict[str, str | list[str] | None] | None = None
    split_column: SplitColumn | None = None
    where: dict[str, Values] | None = None

    # Regions
    regions: Paths = None
    coco_catalog: str | dict[str, str] | None = None  # one file, or one for each results file
    class_names: str | dict[str, str] | None = None  # one file, or one for each region path
    yolo_format: str | None = None
    image_key: Literal["file_name", "id"] | None = None

    @property
    def has_question_settings(self) -> bool:
        """Whether any key is set that applies only to the question files of a custom dataset."""
        return any((self.metric, self.columns, self.split_column, self.where))


class Manifest(msgspec.Struct):
    """The `settings` of the `dataset.yaml` at `path`."""

    path: Path
    settings: ManifestSettings

    def resolve_path(self, name: str) -> Path:
        """`name` is relative to the manifest's directory."""
        return self.path.parent / Path(name.replace("\\", "/")).expanduser()

    @property
    def region_paths(self) -> list[Path]:
        return [self.resolve_path(name) for name in as_list(self.settings.regions)]

    @property
    def columns(self) -> Columns:
        return {field: as_list(names) for field, names in (self.settings.columns or {}).items()}

    @property
    def has_question_files(self) -> bool:
        return any(getattr(self.settings, split) for split in SPLITS)

    def list_question_files(self) -> dict[str, list[Path]]:
        """The files of each declared split, with globs expanded in sorted order."""
        files = {}
        for split in SPLITS:
            patterns = as_list(getattr(self.settings, split))
            if paths := [path for pattern in patterns for path in self._expand_glob(split, pattern)]:
                files[split] = list(dict.fromkeys(paths))
        return files

    def _expand_glob(self, split: str, pattern: str) -> list[Path]:
        path = self.resolve_path(pattern)
        if path.exists() or not re.search(r"[*?[]", pattern):
            return [path]
        relative_pattern = Path(pattern.replace("\\", "/")).expanduser()
        names = glob.glob(str(relative_pattern), root_dir=self.path.parent, recursive=True)  # noqa: PTH207
        if paths := sorted(filter(Path.is_file, map(self.resolve_path, names))):
            return paths
        raise InputError(f"{self.path}: `{split}: {pattern}` matches no file in {self.path.parent}")


def as_list[T](value: T | list[T] | None) -> list[T]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


class _ManifestLoader(yaml.SafeLoader):
    """A key may be repeated only by a mapping with every key of the previous one, as error messages print it."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        values: dict[str, Any] = {}
        for key, value in node.value:
            if key.value in values and not _is_extension(value, values[key.value]):
                raise InputError(f"{self.name}: line {key.start_mark.line + 1} repeats the key {key.value!r}; keep one")
            values[key.value] = value
        return super().construct_mapping(node, deep)


def _is_extension(node: Any, previous: Any) -> bool:
    keys = [{_normalize_key(key.value) for key, _ in item.value} for item in (node, previous) if item.id == "mapping"]
    return len(keys) == 2 and keys[0] >= keys[1]


def read_manifest(path: Path) -> Manifest:
    with wrap_read_errors(path):
        loader = _ManifestLoader(read_text(path))
        loader.name = str(path)
        content = _normalize_keys(loader.get_single_data() or {}, path)
    if isinstance(content, dict):
        for key in {"columns", "split_column"} & content.keys():
            content[key] = _normalize_keys(content[key], path)
        if isinstance(content.get("metric"), str):
            content["metric"] = content["metric"].lower()
    manifest = Manifest(path, convert_value(content, ManifestSettings, str(path)))
    for field in manifest.columns:
        require_choice(f"field under `columns` in {path}:", field, FIELDS)
    return manifest


def find_manifest(file_index: FileIndex) -> Manifest | None:
    """The `dataset.yaml` at the top of `file_index`, or else the only one below it."""
    path = file_index.find_one(MANIFEST_PATTERN)
    return None if path is None else read_manifest(path)


def _normalize_key(key: object) -> str:
    return _SYNONYMS.get(normalize_field_name(key), normalize_field_name(key))


def _normalize_keys(content: object, path: Path) -> object:
    if not isinstance(content, dict):
        return content
    normalized = {}
    for key, value in content.items():
        name = _normalize_key(key)
        if name in normalized:
            raise InputError(f"{path}: has the key {name} twice")
        normalized[name] = value
    return normalized
