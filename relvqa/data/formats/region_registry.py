"""The registry of region formats, and the selection of a dataset's region files."""

import re
from pathlib import Path

from relvqa.config import DataConfig
from relvqa.data.file_index import ARCHIVE_PATTERN, FileIndex
from relvqa.data.formats import (
    arrays,
    ban_hdf5,
    bottom_up_tsv,
    coco,
    gqa_features,
    label_studio,
    lmdb_records,
    predicted_graphs,
    region_store,
    vinvl,
    voc,
    yolo,
)
from relvqa.data.regions.regions import Regions
from relvqa.data.regions.scenes import SceneFiles
from relvqa.data.regions.search import RegionSearch
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list, wrap_read_errors

# A format is a module whose `find_regions(search)` claims its files and yields them opened. They run in this order.
REGION_FORMATS = region_store, ban_hdf5, bottom_up_tsv, vinvl, arrays, lmdb_records, gqa_features
# These are tried only for a path that the user specified, as the label files in a download are its ground truth.
LABEL_FORMATS = predicted_graphs, label_studio, coco, yolo, voc

_UNRECOGNIZED = "may hold features, in a form that is not understood"
_TENSOR_FILE = r"(?!glove|tfidf).*\.(h5|hdf5?|np[yz]|l?mdb|pth?|safetensors|mat|t7|tfrecords?|zarr)"
_ANY_DATA_FILE = rf".*\.(pkl|pickle|bin|dat|json|jsonl|csv|parquet|arrow|msgpack)|{ARCHIVE_PATTERN}"
_FEATURE_WORDS = re.compile(r"feat(ure)?s?(?![a-z])|rcnn|vinvl|obj36|bottom.?up", re.IGNORECASE)


def index_region_directories(data_index: FileIndex, config: DataConfig, declared_paths: list[Path]) -> list[FileIndex]:
    """Index `config.regions` if it is set, or else the dataset's `declared_paths`, or else use `data_index`."""
    if config.regions == "scenes":
        return []
    paths = declared_paths if config.regions is None else [Path(config.regions)]
    return [FileIndex(path) for path in paths] or [data_index]


def open_regions(
    data_index: FileIndex, config: DataConfig, declared_paths: list[Path], scenes: SceneFiles | None
) -> tuple[Regions, Regions | None]:
    """Open the regions and the grid, if any. Without region files, the regions are `scenes`, or else the grid."""
    indexes = index_region_directories(data_index, config, declared_paths)
    searches = [RegionSearch(region_index, data_index, indexes) for region_index in indexes]
    unrecognized: list[Path] = []
    for search in searches:
        _open_region_files(search)
        paths = _list_feature_like_files(search)
        search.skip_files(paths, _UNRECOGNIZED)
        unrecognized += paths
        if search.is_explicit and not search.region_files:
            raise _create_no_regions_error(search.region_index, unrecognized)
    files = [file for search in searches for file in search.region_files]
    regions = [file for file in files if file.kind == "regions"]
    grids = [file for file in files if file.kind == "grid"]

    use_scenes = not regions and scenes is not None and not any(search.is_explicit for search in searches)
    if unrecognized and (use_scenes or any(file.annotated for file in regions)):
        has_archive = any(re.fullmatch(ARCHIVE_PATTERN, path.name) for path in unrecognized)
        hint = "; archives must be unzipped first" if has_archive else ""
        alternative = "pass --regions scenes" if use_scenes else "name their files with --regions"
        raise InputError(
            f"{format_list(unrecognized, 3)}: {_UNRECOGNIZED}{hint}. Convert it as docs/regions.md shows, "
            f"or to use the annotated objects instead, {alternative}"
        )
    if scenes is not None and use_scenes:
        regions = [scenes.to_regions()]
    if not regions and not grids:
        if searches:
            raise _create_no_regions_error(data_index, unrecognized)
        raise InputError(f"{data_index.root}: holds no scene graphs, which --regions scenes requires")
    if unrecognized:
        log_message(f"Skipped {format_list(unrecognized, 3)}, which {_UNRECOGNIZED}")
    return Regions(regions or grids), Regions(grids) if regions and grids else None


def _open_region_files(search: RegionSearch) -> None:
    for module in REGION_FORMATS:
        search.region_files += list(module.find_regions(search))
    for module in LABEL_FORMATS:
        if search.is_explicit and not search.region_files:
            search.region_files += list(module.find_regions(search))


def _list_feature_like_files(search: RegionSearch) -> list[Path]:
    """The unclaimed files whose name or content suggests features."""
    tables = filter(_contains_base64, search.list_files(r".*\.tsv(\.\d+)?"))
    paths = [*search.list_files(_TENSOR_FILE), *tables]
    if any(file.kind == "regions" and not file.annotated for file in search.region_files):
        return paths  # next to recognized features, other data files are usually their indexes and archives
    for path in search.list_files(_ANY_DATA_FILE):
        directory_name = "" if path.parent == search.data_index.root else path.parent.name
        is_question_file = path.name in search.data_index.used_files.get_names(path.parent)
        if _FEATURE_WORDS.search(f"{directory_name}/{path.name}") and not is_question_file:
            paths.append(path)
    return paths


def _contains_base64(path: Path) -> bool:
    with wrap_read_errors(path), path.open("rb") as file:
        return re.search(rb"[A-Za-z0-9+/]{80}", file.read(2**16)) is not None


def _create_no_regions_error(file_index: FileIndex, unrecognized: list[Path]) -> InputError:
    detail = f". {format_list(unrecognized, 3)} {_UNRECOGNIZED}" if unrecognized else ""
    return InputError(
        f"{file_index.root}: holds no region files; expected HDF5, TSV, .npz, .npy or LMDB features, or COCO, YOLO, "
        "Pascal VOC or Label Studio files named by --regions or by `regions: PATH` in dataset.yaml"
        f"{detail}{file_index.format_archive_hint()}"
    )
