"""The regions of all images of a dataset, joined across files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from relvqa.data.image_ids import DIGEST_PREFIX, ImageResolver, StoredImage, assign_image_ids
from relvqa.data.parquet import load_embedded_photo
from relvqa.data.regions.classes import CLASS_EXTRACTOR
from relvqa.data.regions.geometry import require_plausible_boxes, scale_boxes_to_pixels
from relvqa.data.regions.padding import strip_padding
from relvqa.data.regions.terms import TermIndex
from relvqa.data.regions.validation import require_compatible, validate_file
from relvqa.data.sparse_features import MultiHotFeatures
from relvqa.data.store import RegionFile, to_mirrored_id, to_original_id
from relvqa.data.text_side import is_same_extractor, text_side_of
from relvqa.utils.boxes import box_center
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats, hash_values
from relvqa.utils.ragged import compute_offsets, concat_ranges

_IMAGE_SAMPLE_SIZE = 256


class Regions:
    """An image index is a position in `ids`. An image without regions is read as one region with zero features.

    Args:
        files: Region files with features of one kind.
        preprocess: Remove padding, scale the boxes to pixels and validate them. False for files derived from `Regions`.
    """

    def __init__(self, files: Sequence[RegionFile], preprocess: bool = True) -> None:
        for file in files:
            require_compatible(file, files[0])
            validate_file(file)
        self.files = [_preprocess_file(file) if preprocess else file for file in files]
        first = self.files[0]
        self.channels = int(first.features.shape[1])
        self.extractor = first.extractor
        # None unless texts can be compared with the features. A grid's cells lack the regions' text columns.
        self.text_side = text_side_of(first.extractor) if first.kind == "regions" else None
        self.kind = first.kind
        self.annotated = any(file.annotated for file in self.files)  # ground-truth objects, not a detector's
        self.has_boxes = first.boxes is not None
        self.has_names = all(file.names is not None for file in self.files)
        self.has_attributes = any(file.terms is not None for file in self.files)  # terms other than the name
        self._is_class_encoding = (first.extractor or "").startswith(CLASS_EXTRACTOR)
        is_name_encoding = self._is_class_encoding and self.annotated and self.has_names
        self.features_encode_terms = is_name_encoding or all(file.features_encode_terms for file in self.files)
        shapes = {None if file.grid is None else file.grid.shape[1:] for file in self.files}
        self.grid_shape = shapes.pop() if len(shapes) == 1 else None  # of the grids stored with the regions
        self.origin = ", ".join(dict.fromkeys(file.origin for file in self.files))

        self.ids = [image_id for file in self.files for image_id in file.ids]
        self._file_indices = np.repeat(np.arange(len(self.files)), [len(file.ids) for file in self.files])
        self._first_images = compute_offsets([len(file.ids) for file in self.files])
        self.starts = np.concatenate([file.starts for file in self.files]).astype(np.int64)
        self.stored_counts = np.concatenate([file.counts for file in self.files]).astype(np.int64)
        self.counts = self.stored_counts.clip(min=1)
        self.sizes = np.concatenate([file.sizes for file in self.files]).astype(np.float32)
        self._is_validated = np.array([file.is_validated for file in self.files])[self._file_indices]
        self._rename_conflicting_photos()
        self.index = self._index_by_id()
        self._add_aliases()

    def _rename_conflicting_photos(self) -> None:
        """Where two files use one id for different photos, the later photo gets its relative path as its id."""
        if len(self.files) == 1 or not all(file.photos for file in self.files):
            return
        stored = list(self._list_stored_images())
        first_indices: dict[str, int] = {}
        paths: dict[int, str] = {}
        for index, image in enumerate(stored):
            first = first_indices.setdefault(image.id, index)
            is_mirrored = to_original_id(image.id) != image.id
            if not is_mirrored and stored[first].photo != image.photo and not self._have_same_regions(first, index):
                paths[index] = os.path.relpath(image.photo, os.path.commonpath([stored[first].photo, image.photo]))
        new_ids = assign_image_ids(paths.values(), self.ids)
        renames = {}
        for index, path in paths.items():
            renames[self._file_indices[index], self.ids[index]] = new_ids[path]
            renames[self._file_indices[index], to_mirrored_id(self.ids[index])] = to_mirrored_id(new_ids[path])
        for index, file in enumerate(self.files):
            self.files[index] = replace(file, ids=[renames.get((index, image_id), image_id) for image_id in file.ids])
        self.ids = [image_id for file in self.files for image_id in file.ids]

    def _list_stored_images(self) -> Iterator[StoredImage]:
        for file in self.files:
            directory = file.path.resolve().parent
            photos = [photo and os.path.normpath(directory / photo) for photo in file.photos]
            columns = (column or [""] * len(file.ids) for column in (file.aliases, photos, file.photo_digests))
            yield from map(StoredImage, file.ids, *columns)

    @cached_property
    def resolver(self) -> ImageResolver:
        """Turns the image references of questions into keys of `index`."""
        return ImageResolver(self._list_stored_images(), self.origin, self._are_copies)

    def _are_copies(self, first_id: str, second_id: str) -> bool:
        return self._have_same_regions(self.index[first_id], self.index[second_id])

    def _index_by_id(self) -> dict[str, int]:
        index: dict[str, int] = {}
        for image, image_id in enumerate(self.ids):
            first = index.setdefault(image_id, image)
            if first != image and not self._have_same_regions(first, image):
                raise InputError(
                    f"image {image_id} has different regions in {self._get_file(first).origin} and in "
                    f"{self._get_file(image).origin}; choose between them with --regions"
                )
        return index

    def _add_aliases(self) -> None:
        """Index the aliases that identify one image. `resolver` refuses a reference to any other."""
        ids_by_alias: dict[str, set[str]] = {}
        for file in self.files:
            for image_id, alias in zip(file.ids, file.aliases, strict=False):
                if alias and alias not in self.index:
                    ids_by_alias.setdefault(alias, set()).add(image_id)
        self.index |= {alias: self.index[min(ids)] for alias, ids in ids_by_alias.items() if len(ids) == 1}

    def __len__(self) -> int:
        return len(self.ids)

    def _get_file(self, image: int) -> RegionFile:
        return self.files[self._file_indices[image]]

    def _locate_image(self, image: int) -> tuple[RegionFile, int]:
        """The file of `image`, and its index in that file."""
        return self._get_file(image), int(image - self._first_images[self._file_indices[image]])

    def find_image(self, name: object) -> int:
        image_id = self.resolver.resolve(name, self.origin)
        if image_id not in self.index:
            raise InputError(f"{self.origin}: holds no image {name}; its ids are like {format_list(self.index, 3)}")
        return self.index[image_id]

    def select_images(self, images: np.ndarray, keep_grids: bool = True) -> "Regions":
        """The regions of `images` only, in stored order. It copies no features, except the grids if they are kept."""
        files = []
        for file, first_image in zip(self.files, self._first_images, strict=False):
            indices = np.intersect1d(images - first_image, np.arange(len(file.ids)))
            if len(indices):
                files.append((file if keep_grids else replace(file, grid=None)).select_images(indices))
        return Regions(files, preprocess=False)

    def get_names(self, image: int) -> list[str] | None:
        file, local_index = self._locate_image(image)
        return file.get_names(local_index) or None

    @cached_property
    def _term_index(self) -> TermIndex:
        return TermIndex(self.files)

    @property
    def term_table(self) -> list[str]:
        """The distinct terms of all regions. Entry 0 is the empty string."""
        return self._term_index.table

    @property
    def max_term_count(self) -> int:
        """The most terms that a region has, and at least 1."""
        return self._term_index.max_count

    def read_terms(self, images: np.ndarray) -> np.ndarray:
        """[regions, slots] indices into `term_table`, padded with 0. Slot 0 is the name; the rest are attributes."""
        return self._term_index.read_indices(images)

    def get_terms(self, image: int) -> list[list[str]] | None:
        if self._get_file(image).names is None or not self.stored_counts[image]:
            return None
        table = self.term_table
        return [[table[code] for code in row if code] for row in self.read_terms(np.array([image])).tolist()]

    def get_text_attributes(self, image: int) -> dict[str, Any]:
        """The `names` and `terms` of a `Data`. `terms` is None unless the regions have more than a name."""
        return {"names": self.get_names(image), "terms": self.get_terms(image) if self.has_attributes else None}

    def find_photo(self, image: int) -> Path | None:
        """The photo that `image` was extracted from, if it still exists. An embedded photo is copied to the cache."""
        file, local_index = self._locate_image(image)
        is_mirrored = to_original_id(self.ids[image]) != self.ids[image]
        if not file.photos or is_mirrored:
            return None
        path = file.path.resolve().parent / file.photos[local_index]
        photo_digest = file.photo_digests[local_index]
        if not photo_digest.startswith(DIGEST_PREFIX):
            return path if path.is_file() else None
        if not (content := load_embedded_photo(path, photo_digest)):
            return None
        return get_or_build_cache_entry("embedded-photo", photo_digest, lambda target: target.write_bytes(content))

    def _have_same_regions(self, first: int, second: int) -> bool:
        if self.has_boxes and not np.array_equal(*map(self.read_boxes, np.array([[first], [second]]))):
            return False
        return np.array_equal(self._read_image_features(first), self._read_image_features(second))

    def _get_rows(self, image: int) -> slice:
        return slice(self.starts[image], self.starts[image] + self.stored_counts[image])

    def _read_image_features(self, image: int) -> np.ndarray:
        if self.stored_counts[image] == 0:
            return np.zeros((1, self.channels), np.float32)
        features = self._get_file(image).features[self._get_rows(image)]
        if not self._is_validated[image]:
            if not np.isfinite(features).all():
                origin = self._get_file(image).origin
                raise InputError(f"{origin}, image {self.ids[image]}: features hold NaN or infinity")
            self._is_validated[image] = True
        return features

    @cached_property
    def _box_table(self) -> tuple[np.ndarray, np.ndarray]:
        """All boxes, and the first row of each image. An image without regions has one box that covers it."""
        file_boxes = [file.boxes for file in self.files if file.boxes is not None]
        file_offsets = compute_offsets([len(boxes) for boxes in file_boxes])
        starts = self.starts + file_offsets[self._file_indices]
        empty_images = np.flatnonzero(self.stored_counts == 0)
        starts[empty_images] = file_offsets[-1] + np.arange(len(empty_images))
        image_boxes = np.pad(self.sizes[empty_images], ((0, 0), (2, 0)))
        return np.concatenate([*file_boxes, image_boxes], dtype=np.float32), starts

    def read_features(self, images: np.ndarray) -> np.ndarray:
        """The packed float32 features of `images`. Each image is validated when it is first read."""
        if len(self.files) == 1 and isinstance(features := self.files[0].features, MultiHotFeatures):
            starts = np.where(self.stored_counts[images], self.starts[images], len(features))
            return features[concat_ranges(starts, self.counts[images])]
        return np.concatenate([self._read_image_features(image) for image in images.tolist()], dtype=np.float32)

    def read_boxes(self, images: np.ndarray) -> np.ndarray:
        boxes, starts = self._box_table
        return boxes.take(concat_ranges(starts[images], self.counts[images]), axis=0)

    def to_batch(self, images: np.ndarray) -> Data:
        """`images` as one PyG batch, without edges."""
        batch = torch.from_numpy(np.repeat(np.arange(len(images)), self.counts[images]))
        return Batch(batch=batch, **self._build_attributes(images))

    def graph(self, image: int) -> Data:
        """One image as a builder receives it."""
        return Data(**self._build_attributes(np.array([image])))

    def _build_attributes(self, images: np.ndarray) -> dict[str, Any]:
        attributes = {"x": torch.from_numpy(self.read_features(images))}
        if self.has_boxes:
            box = torch.from_numpy(self.read_boxes(images))
            attributes.update(box=box, pos=box_center(box), image_size=torch.from_numpy(self.sizes[images]))
        if self.grid_shape is not None:
            grids = [file.grid[row] for file, row in map(self._locate_image, images.tolist()) if file.grid is not None]
            attributes["grid"] = torch.from_numpy(np.stack(grids, dtype=np.float32))
        return attributes

    def split_chunks(self, images: np.ndarray | None = None, max_pairs: int = 2**17) -> list[np.ndarray]:
        """Split `images` into consecutive chunks of about `max_pairs` region pairs, to bound memory use."""
        images = np.arange(len(self)) if images is None else images
        cost = compute_offsets(self.counts[images] * np.maximum(self.counts[images], 32))[:-1] // max_pairs
        return np.split(images, np.flatnonzero(np.diff(cost)) + 1)

    def validate_features(self, max_bytes: float = np.inf) -> None:
        """Validate the features that have not been read yet, unless they exceed `max_bytes`."""
        unchecked = np.flatnonzero(~self._is_validated)
        if self.counts[unchecked].sum() * self.channels * 4 <= max_bytes:
            for image in track_progress(unchecked.tolist(), "Checking features"):
                self._read_image_features(image)

    def require_boxes(self, consumer: str) -> None:
        if not self.has_boxes:
            raise InputError(f"{consumer} needs boxes, and the features in {self.origin} come without them")

    def require_features(self, consumer: str, channels: int, extractor: str | None) -> None:
        """Refuse features whose width or extractor differs from those that `consumer` was trained on."""
        if channels != self.channels:
            raise InputError(f"{self.origin}: features are {self.channels} wide, and {consumer} takes {channels}")
        if not is_same_extractor(extractor, self.extractor):
            raise InputError(
                f"{self.origin}: features come from {self.extractor or 'an unrecorded extractor'}, "
                f"and {consumer} was trained on those of {extractor or 'an unrecorded one'}"
            )

    def sample_features(self, images: np.ndarray) -> np.ndarray:
        return self.read_features(images[:: max(1, len(images) // _IMAGE_SAMPLE_SIZE)])

    def needs_unit_scale(self, size: str | None) -> bool:
        """A paper's recipe expects entries of about 1, as a detector gives. One-hot features are far smaller."""
        return size == "small" or self._is_class_encoding or self.features_encode_terms

    def compute_unit_scale(self, images: np.ndarray) -> float:
        """The factor that gives the features of `images` a root mean square of about 1."""
        return float(f"{1 / (np.sqrt(np.square(self.sample_features(images), dtype=np.float64).mean()) or 1):.3g}")

    def get_cache_key(self) -> str:
        """A hash that changes with the files, or with their preprocessing."""
        return self._cache_key

    @cached_property
    def _cache_key(self) -> str:
        boxes = [file.boxes for file in self.files if file.boxes is not None]
        file_stats = hash_file_stats(file.path for file in self.files)
        return hash_values(file_stats, self.ids, self.starts, self.counts, self.sizes, *boxes)


def _preprocess_file(file: RegionFile) -> RegionFile:
    file = scale_boxes_to_pixels(strip_padding(file))
    require_plausible_boxes(file)
    return file
