"""Finding a plug-in's source files by parsing its import statements, without executing it."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from relvqa.plugins.specs import PICKLE_SUFFIX, PluginSpec
from relvqa.utils.errors import wrap_read_errors
from relvqa.utils.files import hash_values

# The `sys.path` entries that plug-ins added. A `PluginSource` must not depend on what was imported before it.
plugin_path_entries: set[str] = set()


@cache
def _list_library_directories() -> list[Path]:
    paths = sysconfig.get_paths()
    directories = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages()]
    return [Path(directory).resolve() for directory in directories]


def is_library_file(path: Path) -> bool:
    """Return whether `path` belongs to Python, an installed package or relvqa. Any other file is *local*."""
    return any(map(path.is_relative_to, [*_list_library_directories(), Path(__file__).parents[1]]))


@dataclass
class PluginSource:
    """A plug-in's local source files, as a run records them."""

    files: dict[str, str]  # each file's absolute path, by its relative path in an importable copy
    digest: str  # of their names and content

    @classmethod
    def from_spec(cls, spec: str) -> "PluginSource":
        files = list_source_files(spec)
        return cls({name: str(path) for name, path in files.items()}, hash_source_files(files))

    def is_intact(self, directory: Path | None = None) -> bool:
        """Return whether the original files, or their copies in `directory`, match `digest`."""
        files = {name: Path(path) if directory is None else directory / name for name, path in self.files.items()}
        return all(path.is_file() for path in files.values()) and hash_source_files(files) == self.digest


def hash_source_files(files: dict[str, Path]) -> str:
    """A pickle's bytes differ between processes, so only its name is hashed. That name holds its state's digest."""
    contents = [b"" if path.suffix == PICKLE_SUFFIX else path.read_bytes() for _, path in sorted(files.items())]
    return hash_values(sorted(files), *contents)


def list_source_files(spec: str) -> dict[str, Path]:
    """List the local files that `spec` names or imports, transitively, by their paths in an importable copy."""
    parsed = PluginSpec.parse(spec)
    roots = _list_search_roots(parsed)
    if parsed.file is None:
        pending = _find_module_files(parsed.name.replace(":", "."), roots)
    else:
        pending = [(parsed.file.name, parsed.file.resolve())]
    files: dict[str, Path] = {}
    while pending:
        name, path = pending.pop()
        if name not in files:
            files[name] = path
            for module in list_imported_modules(name, path):
                pending += _find_module_files(module, roots)
    return files


def _list_search_roots(parsed: PluginSpec) -> list[Path]:
    """List the directories that may hold local modules: the plug-in's own, then those on `sys.path`."""
    plugin_root = parsed.root if parsed.file is None else parsed.file.resolve().parent
    on_path = [Path(entry).resolve() for entry in sys.path if entry not in plugin_path_entries]
    return ([plugin_root] if plugin_root else []) + [path for path in on_path if not is_library_file(path)]


def list_imported_modules(name: str, path: Path) -> Iterator[str]:
    """List every dotted name that an import statement in `path` could refer to, including those inside functions."""
    with wrap_read_errors(path):
        content = path.read_bytes()
    try:
        tree = ast.parse(b"" if path.suffix == PICKLE_SUFFIX else content)
    except (SyntaxError, ValueError):  # importing the file reports these
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = Path(name).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def _find_module_files(module: str, roots: list[Path]) -> list[tuple[str, Path]]:
    """Return the local files that importing `module` executes."""
    names = module.split(".")
    if _is_installed(names[0]):
        return []
    stems = ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]
    candidates = [name for stem in stems for name in (f"{stem}/__init__.py", f"{stem}.py")]
    files_by_root = ([(name, root / name) for name in candidates if (root / name).is_file()] for root in roots)
    return next(filter(None, files_by_root), [])


@cache
def _is_installed(top_name: str) -> bool:
    if top_name == "relvqa" or top_name in sys.stdlib_module_names:
        return True
    return PathFinder.find_spec(top_name, [str(directory) for directory in _list_library_directories()]) is not None
