"""GQA's features: the published shards, and the single file that MAC's merge.py builds from them."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np

from relvqa.data.formats.grids import convert_grid
from relvqa.data.questions.text_column import normalize_image_id
from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import FeatureKind, Image, RegionFile, map_dataset, open_hdf5
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_json

_KINDS: dict[str, FeatureKind] = {"gqa_objects": "regions", "gqa_spatial": "grid"}


class _Entry(msgspec.Struct, rename="camel", gc=False):
    file: int = 0
    idx: int | None = None  # the row in a shard
    index: int | None = None  # the row in the merged file
    objects_num: int | None = None
    width: float = 0
    height: float = 0


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    for prefix, kind in _KINDS.items():
        for directory, shards in search.group_files(rf"{prefix}_\d+\.h5").items():
            index_path = directory / f"{prefix}_info.json"
            yield search.convert_images(index_path, [index_path, *shards], _read_images(index_path, kind), kind)
            merged_paths = [path for path in search.list_files(rf"{prefix}\.h5") if path.parent == directory]
            search.skip_files(merged_paths, "a merged copy of the shards")
        for path in search.list_files(rf"{prefix}\.h5"):
            index_path = path.with_name(f"{prefix}_merged_info.json")
            if not index_path.exists():
                raise InputError(f"{path}: expected its index, {index_path.name}, in the same directory")
            search.claim_files([path, index_path])
            mapped = _map_merged_file(path, index_path) if kind == "regions" else None
            yield mapped or search.convert_images(path, [path, index_path], _read_images(index_path, kind, path), kind)


def _read_index(path: Path, row_field: str) -> list[tuple[str, int, _Entry]]:
    """Each image's id, row and entry, sorted by shard and row."""
    items = []
    for image_id, entry in read_json(path, dict[str, _Entry]).items():
        if (row := getattr(entry, row_field)) is None:
            raise InputError(f"{path}, image {image_id}: `{row_field}` is missing")
        items.append((normalize_image_id(image_id), row, entry))
    return sorted(items, key=lambda item: (item[2].file, item[1]))


def _read_images(index_path: Path, kind: FeatureKind, merged_path: Path | None = None) -> Iterator[Image]:
    """Read from `merged_path`, or else from the shards next to `index_path`."""
    items = _read_index(index_path, "index" if merged_path else "idx")
    for shard, shard_items in groupby(items, lambda item: item[2].file):
        path = merged_path or index_path.with_name(index_path.name.replace("info.json", f"{shard}.h5"))
        with open_hdf5(path) as file:
            features = file["features"]
            boxes = None if kind == "grid" else file["bboxes"]
            for image_id, row, entry in shard_items:
                with wrap_read_errors(f"{path}, image {image_id}"):
                    if boxes is None:
                        yield convert_grid(image_id, features[row], str(path))
                    else:
                        valid = row, slice(entry.objects_num)
                        yield Image(image_id, features[valid], boxes[valid], (entry.width, entry.height), str(path))


def _map_merged_file(path: Path, index_path: Path) -> RegionFile | None:
    """Memory-map the features in `path`. Returns None if they are chunked or compressed."""
    with open_hdf5(path) as file:
        if (features := map_dataset(path, file["features"])) is None:
            return None
        capacity = file["features"].shape[1]
        boxes = file["bboxes"][:].reshape(-1, 4).astype(np.float32)
    items = _read_index(index_path, "index")
    for image_id, _, entry in items:
        if min(entry.width, entry.height) <= 0 or (entry.objects_num or 0) > capacity:
            raise InputError(
                f"{index_path}, image {image_id}: expected a positive size and at most {capacity} objects; "
                f"got {entry.width:g} x {entry.height:g} and {entry.objects_num}"
            )
    return RegionFile(
        path,
        ids=[image_id for image_id, _, _ in items],
        starts=np.array([row * capacity for _, row, _ in items]),
        counts=np.array([capacity if entry.objects_num is None else entry.objects_num for _, _, entry in items]),
        features=features,
        boxes=boxes,
        sizes=np.array([(entry.width, entry.height) for _, _, entry in items], np.float32),
        origin=str(path),
    )
