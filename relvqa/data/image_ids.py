"""Image identity: the id under which an image is stored, and the image that a question's reference names.

An image's id is its file name without the suffix, or its relative path where that name is ambiguous. A reference is
an id, `DIRECTORY/./PATH` for a path written in a file in that directory, or `NAME#sha256:DIGEST` for an embedded photo.
"""

import filecmp
import operator
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from relvqa.data.questions.text_column import PHOTO_SUFFIX, normalize_image_id
from relvqa.utils.errors import InputError, format_list

DIGEST_PREFIX = "sha256:"  # marks the digest of an embedded photo
_PATH = re.compile(rf"[/\\]|{PHOTO_SUFFIX}$", re.IGNORECASE)


@dataclass(frozen=True)
class EmbeddedPhoto:
    """A table cell that holds a photo's bytes. `path` is the name recorded with them, and may be empty."""

    path: str
    digest: str


class StoredImage(NamedTuple):
    """The identifiers of a stored image. `photo` is an absolute path; all but `id` may be empty."""

    id: str
    alias: str = ""
    photo: str = ""
    digest: str = ""


def split_path(path: str) -> list[str]:
    """The components of a POSIX or Windows path."""
    normalized = os.path.normpath(unicodedata.normalize("NFC", path).strip().replace("\\", "/"))
    return [part for part in re.split(r"[/\\]", normalized) if part not in ("", "..")] or [""]


def get_image_name(path: str) -> str:
    """The id that the file name in `path` gives: "42" for "train/0042.jpg"."""
    return normalize_image_id(split_path(path)[-1])


def assign_image_ids(paths: Iterable[str], reserved_ids: Collection[str] = ()) -> dict[str, str]:
    """A distinct id for each distinct relative path, none of which is in `reserved_ids`.

    The id is the first of these that is unambiguous: "1", "train/0001", "./train/0001.jpg".
    """
    pending = {path: "/".join(split_path(path)) for path in paths}
    ids: dict[str, str] = {}
    reserved_names = {get_image_name(image_id) for image_id in reserved_ids}
    for build_id, reserved in ((get_image_name, reserved_names), (normalize_image_id, set(reserved_ids))):
        proposals = {path: build_id(normalized) for path, normalized in pending.items()}
        counts = Counter(proposals.values())
        ids |= {path: id_ for path, id_ in proposals.items() if counts[id_] == 1 and id_ not in reserved}
        pending = {path: normalized for path, normalized in pending.items() if path not in ids}
    return ids | {path: f"./{normalized}" for path, normalized in pending.items()}


def build_image_reference(value: object, question_file: Path, row: Iterable[object] = ()) -> object:
    """The reference for the image cell `value` of a row of `question_file`, which `ImageResolver` turns into an id.

    `row` has the row's cells: a photo embedded in one of them identifies the image, also beside an id column.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):  # Hugging Face's image column, without bytes
        value = value.get("path")
    if isinstance(value, EmbeddedPhoto):
        return f"{value.path}#{value.digest}"
    photos = [cell for cell in row if isinstance(cell, EmbeddedPhoto)]
    if len(photos) == 1:
        return f"{photos[0].path if value is None else value}#{photos[0].digest}"
    if isinstance(value, str) and _PATH.search(value.strip()):
        return f"{question_file.parent.resolve()}/./{value.strip()}"
    return value


class _Reference(NamedTuple):
    directory: str
    path: str  # or an id, as the user wrote it
    digest: str

    @classmethod
    def parse(cls, reference: str) -> "_Reference":
        path, marker, digest = reference.partition(f"#{DIGEST_PREFIX}")
        directory, separator, written_path = path.partition("/./")
        return cls(*((directory, written_path) if separator else ("", path)), marker[1:] + digest)

    @property
    def file(self) -> Path:
        return Path(self.directory, self.path.replace("\\", "/"))


def normalize_path(path: str) -> tuple[str, ...]:
    """The components of `path`, with the file name as an id."""
    *directories, name = split_path(path)
    return *directories, normalize_image_id(name)


def list_suffixes(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [parts[start:] for start in range(len(parts))]


def _count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, reversed(first), reversed(second))))


def is_suffix_match(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether one path is the end of the other."""
    return _count_common_suffix(first, second) == min(len(first), len(second))


def _get_name(image: StoredImage) -> str:
    return get_image_name(image.id) if _PATH.search(image.id) else image.id


def _list_paths(image: StoredImage) -> list[str]:
    """The paths that `image` is known by. An id that is only its photo's name adds nothing to the photo's path."""
    if get_image_name(image.photo) != _get_name(image):  # absent, embedded, or the target of a symlink
        return [image.id]
    return [image.photo, image.id] if _PATH.search(image.id) else [image.photo]


class _PathIndex:
    """Images that share a name, indexed so that a lookup does not scan them all."""

    def __init__(self, images: list[StoredImage]) -> None:
        self._by_path = defaultdict(list)
        self._by_suffix = defaultdict(list)
        for image in images:
            for parts in map(normalize_path, _list_paths(image)):
                self._by_path[parts].append(image)
                for suffix in list_suffixes(parts):
                    self._by_suffix[suffix].append(image)

    def find_images(self, path: str) -> list[StoredImage]:
        """The images with a path that ends in `path`, or in which `path` ends."""
        parts = normalize_path(path)
        shorter = [image for suffix in list_suffixes(parts) for image in self._by_path.get(suffix, ())]
        return [*self._by_suffix.get(parts, ()), *shorter]


def _rank_match(reference: _Reference, image: StoredImage) -> tuple[int, bool, bool]:
    """How specifically `reference` names `image`: by common path components, then whole id, then file suffix."""
    written = normalize_path(reference.path)
    ranks = [
        (
            _count_common_suffix(normalize_path(str(reference.file)), parts),
            parts == written,
            bool(_PATH.search(reference.path)) and split_path(path)[-1] == split_path(reference.path)[-1],
        )
        for path in _list_paths(image)
        if is_suffix_match(written, parts := normalize_path(path))
    ]
    return max(ranks)


class ImageResolver:
    """Finds the stored image that a reference names.

    Args:
        images: The stored images.
        origin: The region files, for messages.
        are_copies: Whether the images with two ids have identical regions, and so are interchangeable.
    """

    def __init__(self, images: Iterable[StoredImage], origin: str, are_copies: Callable[[str, str], bool]) -> None:
        self._origin = origin
        self._are_copies = are_copies
        self._by_name: dict[str, list[StoredImage]] = defaultdict(list)
        self._by_alias: dict[str, list[StoredImage]] = defaultdict(list)
        self._by_digest: dict[str, list[StoredImage]] = defaultdict(list)
        self._path_indices: dict[str, _PathIndex] = {}
        for image in dict.fromkeys(images):
            self._by_name[_get_name(image)].append(image)
            if image.alias and image.alias != image.id:
                self._by_alias[image.alias].append(image)
            if image.digest.startswith(DIGEST_PREFIX):
                self._by_digest[image.digest].append(image)

    def resolve(self, reference: object, source: object) -> str:
        """The id or alias that `reference` names, or else an id that no image has. `source` is for error messages."""
        parsed = _Reference.parse(str(reference))
        is_path = bool(_PATH.search(parsed.path))
        name = get_image_name(parsed.path) if is_path else normalize_image_id(parsed.path)
        candidates = self._by_name.get(name, [])
        if parsed.digest:
            copies = self._by_digest.get(parsed.digest, [])
            if copies:
                return next((image for image in copies if _get_name(image) == name), copies[0]).id
            if not name or any(image.digest.startswith(DIGEST_PREFIX) for image in candidates):
                return str(reference)

        matches = self._select_matches(parsed, name, candidates)
        aliased = self._by_alias.get(name, []) if not (is_path and candidates) else []
        if not matches and len({image.id for image in aliased}) == 1:
            return name
        matches += [image for image in aliased if image not in matches]
        if not all(self._are_copies(matches[0].id, image.id) for image in matches[1:]):
            labels = dict.fromkeys(_describe_image(image, name) for image in matches)
            setting = ", or set `image_key: id` or `image_key: file_name` in dataset.yaml" if aliased else ""
            raise InputError(
                f"{source}: the image {parsed.path!r} is ambiguous: in {self._origin} it fits {format_list(labels)}; "
                f"expected one image. Name it by its relative path, with the file suffix{setting}"
            )
        if matches:
            return matches[0].id
        return "/".join(split_path(parsed.path)) if candidates else name

    def _select_matches(self, reference: _Reference, name: str, candidates: list[StoredImage]) -> list[StoredImage]:
        if all(image.id == name for image in candidates):  # the name is unambiguous, so directories are ignored
            return list(candidates)
        if name not in self._path_indices:
            self._path_indices[name] = _PathIndex(candidates)
        ranks = {image: _rank_match(reference, image) for image in self._path_indices[name].find_images(reference.path)}
        best_rank = max(ranks.values(), default=None)
        return [image for image, rank in ranks.items() if rank == best_rank]

    def resolve_all(self, sources: Mapping[str, object]) -> dict[str, str]:
        """The id for each reference in `sources`, which gives the file that holds it.

        Raises:
            InputError: A reference fits two images, or two references to different photos fit one image.
        """
        ids = {reference: self.resolve(reference, source) for reference, source in sources.items()}
        longest: dict[str, _Reference] = {}
        for reference, image_id in ids.items():
            parsed = _Reference.parse(reference)
            previous = longest.setdefault(image_id, parsed)
            if previous != parsed and _are_different_photos(previous, parsed):
                raise InputError(
                    f"{sources[reference]}: {previous.file} and {parsed.file} would be one image, {image_id}, in "
                    f"{self._origin}; expected regions for each. Run `relvqa extract` on the directory that holds both"
                )
            longest[image_id] = max(previous, parsed, key=lambda item: len(split_path(item.path)))
        return ids


def _describe_image(image: StoredImage, name: str) -> str:
    label = image.id if image.digest.startswith(DIGEST_PREFIX) else image.photo or image.id
    return f"the image with id {name} (file {label})" if image.alias == name else label


def _are_different_photos(first: _Reference, second: _Reference) -> bool:
    if first.digest and second.digest:
        return first.digest != second.digest
    if first.file.is_file() and second.file.is_file():
        return not filecmp.cmp(first.file, second.file, shallow=False)
    return not is_suffix_match(split_path(first.path)[:-1], split_path(second.path)[:-1])
