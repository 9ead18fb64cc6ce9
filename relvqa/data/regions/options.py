"""The `dataset.yaml` keys that resolve ambiguous region files."""

import json
import os
from pathlib import Path

from relvqa.data.manifest import Manifest
from relvqa.utils.errors import InputError

REGION_KEYS = "coco_catalog", "class_names", "yolo_format", "image_key"


def get_declared_path(manifest: Manifest, key: str, region_path: Path) -> Path | None:
    """The file that `key` declares for `region_path`. In a mapping, the entry of its closest parent applies."""
    value = getattr(manifest.settings, key)
    if isinstance(value, dict):
        entries = {manifest.resolve_path(name).resolve(): path for name, path in value.items()}
        for path in entries:
            if not path.exists():
                raise InputError(f"{manifest.path}: `{key}` has an entry for {path}, which does not exist")
        region_path = region_path.resolve()
        value = next((entries[path] for path in (region_path, *region_path.parents) if path in entries), None)
    return None if value is None else manifest.resolve_path(value)


def get_relative_path(manifest: Manifest, path: Path) -> str:
    return Path(os.path.relpath(path, manifest.path.parent)).as_posix()


def format_path_line(manifest: Manifest, key: str, region_path: Path, value: Path) -> str:
    """The line that declares `value` for `region_path`, and keeps the other entries of `key`."""
    entries = getattr(manifest.settings, key) or {}  # a single path would have left nothing ambiguous
    entries = entries | {get_relative_path(manifest, region_path): get_relative_path(manifest, value)}
    return f"{key}: {json.dumps(entries, ensure_ascii=False)}"


def create_ambiguity_error(manifest: Manifest, problem: str, lines: list[str]) -> InputError:
    """`lines` are the alternative declarations."""
    choices = "".join(f"\n  {line}" for line in lines)
    return InputError(f"{problem}. Set one of these lines in {manifest.path}:{choices}")
