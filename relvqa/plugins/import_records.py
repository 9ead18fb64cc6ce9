"""A run's record of the files that a plug-in imported at run time: `imports.json`, in the copy of its source.

They are not in `run.json`, since a plug-in may import a file long after that was written.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from relvqa.plugins.imports import find_runtime_imports
from relvqa.plugins.source import PluginSource
from relvqa.plugins.specs import PluginSpec
from relvqa.utils.files import hash_values, read_json, write_bytes, write_json

_FILE_NAME = "imports.json"


@dataclass
class ImportedFile:
    path: str  # of the original
    digest: str

    def matches_file(self, path: Path) -> bool:
        return path.is_file() and hash_values(path.read_bytes()) == self.digest


def read_manifest(copy_directory: Path) -> dict[str, ImportedFile]:
    """Return the recorded files, by their paths relative to `copy_directory`."""
    path = copy_directory / _FILE_NAME
    return read_json(path, dict[str, ImportedFile]) if path.exists() else {}


def update_manifest(spec: str, source: PluginSource, copy_directory: Path) -> None:
    """Record and copy the files that the plug-in has imported so far."""
    manifest = read_manifest(copy_directory)
    recorded_count = len(manifest)
    for path, content in find_runtime_imports(map(Path, source.files.values())).items():
        name = _get_copy_name(path, _get_root(spec, source))
        if name in manifest and manifest[name].digest != hash_values(content) and manifest[name].path != str(path):
            name = f"{hash_values(str(path.parent))}/{name}"  # another file has the same module name
        if name not in manifest:
            manifest[name] = ImportedFile(str(path), hash_values(content))
            write_bytes(copy_directory / name, content)
    if len(manifest) > recorded_count:
        write_json(copy_directory / _FILE_NAME, {name: asdict(file) for name, file in manifest.items()})


def compute_code_digest(spec: str) -> str:
    """Hash a loaded plug-in's source and the files that it has imported so far, for a cache key."""
    source = PluginSource.from_spec(spec)
    return hash_values(source.digest, *sorted(find_runtime_imports(map(Path, source.files.values())).values()))


def list_changed_imports(spec: str, source: PluginSource, copy_directory: Path) -> list[Path]:
    """List the recorded files that are missing or have changed. They may have moved together with the plug-in."""
    root = _get_root(spec, source)
    manifest = read_manifest(copy_directory)
    paths = {name: root / name if (root / name).exists() else Path(file.path) for name, file in manifest.items()}
    return [path for name, path in paths.items() if not manifest[name].matches_file(path)]


def _get_root(spec: str, source: PluginSource) -> Path:
    """Return the directory to which the paths in the copy are relative."""
    if (file := PluginSpec.parse(spec).file) is not None:
        return file.resolve().parent
    roots = (Path(path).parents[name.count("/")] for name, path in source.files.items())
    return next(roots, Path.cwd())


def _get_copy_name(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, or, outside `root`, the path that its module name implies."""
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    import_root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    name = path.relative_to(import_root).as_posix()
    return f"{hash_values(str(import_root))}/{name}" if (root / name).exists() else name
