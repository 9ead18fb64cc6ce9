"""Parsing and formatting plug-in specs."""

from dataclasses import dataclass
from pathlib import Path

PICKLE_SUFFIX = ".pickled"  # the file suffix of an instance that was passed from Python
_ROOT_SEPARATOR = "::"  # in `DIRECTORY::package.module.Class`


@dataclass(frozen=True)
class PluginSpec:
    file: Path | None  # None for an import path
    name: str  # the attribute of `file` (may be empty), or the whole import path
    root: Path | None = None  # the directory in which to resolve the import path

    @classmethod
    def parse(cls, spec: str) -> "PluginSpec":
        if spec.endswith((".py", PICKLE_SUFFIX)):
            return cls(Path(spec), "")
        file, _, name = spec.rpartition(":")
        if file.endswith(".py"):
            return cls(Path(file), name)
        root, _, name = spec.rpartition(_ROOT_SEPARATOR)
        return cls(None, name, Path(root) if root else None)

    def __str__(self) -> str:
        if self.file is None:
            return self.name if self.root is None else f"{self.root}{_ROOT_SEPARATOR}{self.name}"
        return f"{self.file}:{self.name}" if self.name else str(self.file)


def is_plugin(spec: str | None) -> bool:
    """A built-in name contains neither a dot nor a colon."""
    return spec is not None and ("." in spec or ":" in spec)


def make_absolute(spec: str) -> str:
    parsed = PluginSpec.parse(spec)
    return spec if parsed.file is None else str(PluginSpec(parsed.file.expanduser().resolve(), parsed.name))


def relocate_spec(spec: str, directory: Path) -> str:
    """Return the spec of the same object in `directory`, a copy of its source."""
    parsed = PluginSpec.parse(spec)
    if parsed.file is None:
        return str(PluginSpec(None, parsed.name, directory))
    return str(PluginSpec(directory / parsed.file.name, parsed.name))


def get_short_name(spec: str) -> str:
    """Return the class name in `spec`, or else the file's stem."""
    parsed = PluginSpec.parse(spec)
    if parsed.file is None or parsed.name:
        return parsed.name.replace(":", ".").rpartition(".")[2]
    if parsed.file.suffix == PICKLE_SUFFIX:
        return parsed.file.stem.partition("-")[2]
    return parsed.file.stem
