"""Deciding whether a run's plug-ins may be imported.

Without `--trust`, only the original files are imported, and only if this user has trained with the same content.
Opening an untrusted run therefore executes no code.
"""

from pathlib import Path

from relvqa.plugins.import_records import list_changed_imports, read_manifest
from relvqa.plugins.imports import block_import
from relvqa.plugins.source import PluginSource
from relvqa.plugins.specs import PluginSpec, make_absolute, relocate_spec
from relvqa.utils.errors import InputError
from relvqa.utils.files import get_cache_directory, hash_values

_MARKER_VERSION = 2  # independent of the cache's version, so that trust survives a change of that


def _get_marker_path(spec: str, source: PluginSource | None) -> Path:
    """Return the file whose existence marks this code as trusted. `source` is None if the run recorded none."""
    file = PluginSpec.parse(spec).file
    content = [file.read_bytes() if file is not None and file.is_file() else b""]
    if source is not None:
        content.append(source.digest.encode())
    return get_cache_directory() / f"{hash_values(_MARKER_VERSION, hash_values(make_absolute(spec), *content))}-trusted"


def mark_trusted(spec: str, source: PluginSource | None) -> None:
    marker = _get_marker_path(spec, source)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise InputError(f"{marker.parent}: cannot be written: {error.strerror}; set RELVQA_CACHE") from error


def resolve_trusted_spec(spec: str, source: PluginSource | None, copy: Path, run: Path, trust: bool) -> str:
    """Return the spec to import for a plug-in of `run`: the original or, with `trust`, the run's `copy`."""
    if source is None or (source.is_intact() and not list_changed_imports(spec, source, copy)):
        if trust:
            mark_trusted(spec, source)
        if _get_marker_path(spec, source).exists():
            return spec
        raise InputError(
            f"{run}: needs the code in {spec}, which has changed or was not used for training on this machine; "
            "read it, then pass --trust (in Python, trust=True)"
        )
    manifest = read_manifest(copy)
    if not (source.is_intact(copy) and all(file.matches_file(copy / name) for name, file in manifest.items())):
        raise InputError(f"{run}: needs the code in {spec} as it was in training; it has changed, and so has {copy}")
    if not trust:
        raise InputError(
            f"{run}: needs the code in {spec}, which is missing or has changed since training, or a module that it "
            f"imports has. Read the run's own copy, in {copy}, then pass --trust (in Python, trust=True) to run that"
        )
    for name, file in manifest.items():  # the copy may name an original by its absolute path
        path = Path(file.path)
        message = f"{run}: its code imports {path}, which has changed since training; restore it from {copy / name}"
        block_import(copy.resolve(), path, None if file.matches_file(path) else message)
    return relocate_spec(spec, copy.resolve())
