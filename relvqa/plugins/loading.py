"""Importing the object that a spec names."""

import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from relvqa.plugins import imports
from relvqa.plugins.source import hash_source_files, list_source_files, plugin_path_entries
from relvqa.plugins.specs import PluginSpec, is_plugin
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_values

_imported_content: dict[Path, bytes] = {}  # of each local file, when it was last imported


def find_class[T](spec: str, base: type[T], role: str, builtin: Mapping[str, type[T]]) -> type[T]:
    """Return the class `spec` in `builtin`, or import it as a subclass of `base`. `role` is used in error messages."""
    if spec in builtin:
        return builtin[spec]
    if not is_plugin(spec):
        raise InputError(f"unknown {role} {spec!r}; choose from {', '.join(builtin)}, or give file.py")
    target = load_object(spec)
    if isinstance(target, types.ModuleType):
        return require_single(list_defined_classes(target, base), spec, f"{role} (a subclass of {base.__name__})")
    if not (inspect.isclass(target) and issubclass(target, base)):
        raise InputError(f"{spec}: a {role} must be a subclass of {base.__name__}")
    return target


def list_defined_classes(module: types.ModuleType, base: type) -> dict[str, Any]:
    """Return the subclasses of `base` that are defined in `module`, by name."""
    classes = {name: item for name, item in vars(module).items() if inspect.isclass(item)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, base) and cls.__module__ == module.__name__}


def require_single[T](candidates: dict[str, T], spec: str, role: str) -> T:
    if len(set(map(id, candidates.values()))) != 1:
        raise InputError(f"{spec}: expected one {role}, found {', '.join(candidates) or 'none'}; use {spec}:Name")
    return next(iter(candidates.values()))


def load_object(spec: str) -> Any:
    """Import the current version of the object that `spec` names. For a file without a name, return its module."""
    parsed = PluginSpec.parse(spec)
    files = list_source_files(spec)
    imports.add_audit_hook(imports.record_import)
    _unload_stale_imports({path.resolve() for path in files.values()})
    try:
        if parsed.file is None:
            with _prepare_import(files, parsed.root):
                return pkgutil.resolve_name(parsed.name)
        helper_files = {name: path for name, path in files.items() if name != parsed.file.name}
        with _prepare_import(helper_files, parsed.file.resolve().parent):
            module = _execute_file(parsed.file.resolve(), hash_source_files(files))
        return getattr(module, parsed.name) if parsed.name else module
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{spec}: cannot be imported: {type(error).__name__}: {error}") from error


def _unload_stale_imports(files: set[Path]) -> None:
    """Unload the run-time imports of `files` if one has changed. Before a new plug-in, unload those of all others."""
    contents = imports.find_runtime_imports(files)
    if any(not path.is_file() or path.read_bytes() != content for path, content in contents.items()):
        imports.unload_modules(files | contents.keys())
    loaded_content = {path.resolve(): content for path, content in _imported_content.items()}
    if any(loaded_content.get(path) != path.read_bytes() for path in files):
        imports.unload_modules(list_runtime_imports())


def list_runtime_imports() -> set[Path]:
    """List the local files that the loaded plug-ins have imported, other than those of their `PluginSource`."""
    source_paths = {path.resolve() for path in _imported_content}
    return imports.list_hooked_imports(source_paths) - source_paths


def _execute_file(file: Path, version: str) -> types.ModuleType:
    name = f"relvqa_plugin_{hash_values(str(file), version)}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _prepare_import(files: dict[str, Path], root: Path | None) -> Iterator[None]:
    """Make imports resolve to `files`, even if modules of the same names, or older versions, are already imported."""
    modules = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): p for name, p in files.items()}
    if any(_is_outdated(name, path) for name, path in modules.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] in modules or name in modules]:
            del sys.modules[name]
    _imported_content.update({path: path.read_bytes() for path in files.values()})
    importlib.invalidate_caches()

    original_path = set(sys.path)
    search_path = [] if root is None else [str(root)]
    sys.path[:0] = search_path  # as for a script, the plug-in's directory comes first
    original_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python's bytecode cache misses an edit made within the same second
    try:
        yield
    finally:
        sys.dont_write_bytecode = original_flag
        for entry in search_path:
            sys.path.remove(entry)
            if files and entry not in sys.path:
                sys.path.append(entry)  # for the imports inside its functions
        plugin_path_entries.update(set(sys.path) - original_path)


def _is_outdated(name: str, path: Path) -> bool:
    if name not in sys.modules:
        return False
    imported_from = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    content = path.read_bytes()
    return imported_from != path.resolve() or _imported_content.get(path, content) != content
