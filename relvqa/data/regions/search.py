"""The interface through which a region format finds and converts its files."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from relvqa.data.file_index import FileIndex, FileSet
from relvqa.data.manifest import Manifest, ManifestSettings, find_manifest, read_manifest
from relvqa.data.regions.label_store import read_notes
from relvqa.data.regions.options import REGION_KEYS
from relvqa.data.store import FeatureKind, Image, RegionFile, open_store, write_store
from relvqa.utils.console import log_message, track_progress
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats, read_text

_READERS_VERSION = 3  # increment it when a reader's output changes, to invalidate the cache


@dataclass
class RegionSearch:
    """A search of one directory, in which each region format in turn claims the files that it can read."""

    region_index: FileIndex  # the directory that is searched
    data_index: FileIndex  # the data directory, which may hold id lists and photos; it records which files are used
    all_region_indices: Sequence[FileIndex] = ()  # every directory that is searched for this dataset's regions
    region_files: list[RegionFile] = field(default_factory=list)  # the files that the formats have opened so far
    fallbacks: list[Callable[[], RegionFile]] = field(default_factory=list)  # each opens a lower-priority file
    _claimed: FileSet = field(default_factory=FileSet)

    @property
    def is_explicit(self) -> bool:
        """Whether the user named this directory as a source of regions."""
        return self.region_index is not self.data_index

    @cached_property
    def manifest(self) -> Manifest:
        """The dataset's `dataset.yaml`, or an empty one. Region files without questions use the nearest one."""
        root = self.data_index.root
        if manifest := find_manifest(self.data_index):
            return manifest
        parents = root.absolute().parents if root == self.region_index.root else ()
        # Ultralytics' class lists are often named dataset.yaml too, and have no `regions` key.
        for path in (path for parent in parents for path in parent.glob("dataset.y*ml")):
            if re.search(r"^regions\s*:", read_text(path), re.IGNORECASE | re.MULTILINE):
                return read_manifest(path)
        return Manifest((root if root.is_dir() else root.parent) / "dataset.yaml", ManifestSettings())

    def list_all_files(self, pattern: str) -> list[Path]:
        """The matching files of all splits, which may be named separately."""
        return [path for directory in self.all_region_indices for path in directory.list_matches(pattern)]

    def list_files(self, pattern: str) -> list[Path]:
        """The unclaimed files whose whole name matches the regular expression `pattern`."""
        return self.region_index.list_matches(pattern, excluded=self._claimed)

    def group_files(self, pattern: str) -> dict[Path, list[Path]]:
        return group_by_directory(self.list_files(pattern))

    def claim_files(self, paths: Sequence[Path]) -> None:
        self._claimed.add(paths)
        self.data_index.used_files.add(paths)

    def skip_files(self, paths: Sequence[Path], reason: str) -> None:
        """Claim `paths` without reading them. `relvqa check` reports `reason`."""
        self._claimed.add(paths)
        self.data_index.skip_reasons.update(dict.fromkeys(paths, reason))

    def convert_images(
        self, origin: Path, inputs: Sequence[Path], images: Iterable[Image], kind: FeatureKind = "regions"
    ) -> RegionFile:
        """Claim `inputs`, and open `images` as a store. Pass a generator, which then runs only on a cache miss."""
        return self.get_or_build_store(
            origin, inputs, lambda target: write_store(target, track_progress(images, "Images"), kind=kind)
        )

    def convert_labels(self, origin: Path, inputs: Sequence[Path], write: Callable[[Path], None]) -> RegionFile:
        """As `get_or_build_store`, for label files, whose store also depends on the options in `dataset.yaml`."""
        options = self.manifest.path.absolute(), [getattr(self.manifest.settings, key) for key in REGION_KEYS]
        file = self.get_or_build_store(origin, inputs, write, options)
        for note in read_notes(file):
            log_message(f"{origin}: {note}")
        return file

    def get_or_build_store(
        self, origin: Path, inputs: Sequence[Path], write: Callable[[Path], None], options: object = None
    ) -> RegionFile:
        """Claim `inputs`, and open the store that `write(path)` creates on a cache miss.

        The cache key covers `inputs` and the JSON values in `options`. `origin` names the files in messages.
        """

        def build_store(target: Path) -> None:
            log_message(f"Converting {origin}, once, into {target.parent}")
            write(target)

        self.claim_files(inputs)
        cache_key = _READERS_VERSION, options, hash_file_stats(inputs)
        return open_store(get_or_build_cache_entry("regions.h5", cache_key, build_store), origin)


def group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(path.parent, []).append(path)
    return groups


def find_nearest_path(candidates: Iterable[Path], target: Path) -> Path:
    """The candidate that shares the most leading directories with `target`."""
    return max(candidates, key=lambda path: len(os.path.commonpath([path.absolute(), target.absolute()])))
