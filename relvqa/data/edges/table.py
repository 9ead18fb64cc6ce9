"""Edges stored in the cache and memory-mapped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from torch_geometric.data import Data

from relvqa.data.edges.base import EdgeArrays, EdgeSource
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.graphs import SELF_LOOP, GraphBuilder
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import get_or_build_cache_entry, hash_values, map_array, read_json, write_json
from relvqa.utils.ragged import compute_offsets, concat_ranges

CACHE_NAME = "edge-table-2"  # the number changes with the layout of the cached files
_ENTRY = np.dtype([("count", "i8"), ("between", "i8"), ("structure", "u8"), ("values", "u8")])

LabelFactory = Callable[[int], Sequence[str]]  # maximum edge type -> labels


@dataclass
class _TableMetadata:
    labels: list[str]
    edge_channels: int = 0
    weighted: bool = False


def write_table(directory: Path, graphs: Iterable[EdgeArrays], total: int, get_labels: LabelFactory) -> None:
    """Write `graphs`, which yields the edges of `total` entries, to `directory`."""
    metadata = _TableMetadata([])
    entries = []
    max_type = 0
    directory.mkdir(exist_ok=True)
    with (
        (directory / "triples").open("wb") as triples_file,
        (directory / "attr").open("wb") as attr_file,
        (directory / "weight").open("wb") as weight_file,
    ):
        for edges in track_progress(graphs, "Building graphs", total):
            triples = edges.triples.astype(np.int16)
            triples_file.write(triples.tobytes())
            if edges.attr is not None:
                attr_file.write(edges.attr.astype(np.float32).tobytes())
                metadata.edge_channels = edges.attr.shape[1]
            if edges.weight is not None:
                weight_file.write(edges.weight.astype(np.float32).tobytes())
                metadata.weighted = True
            non_loop_count = np.count_nonzero(triples[:, 0] != triples[:, 1])
            structure_hash = xxhash.xxh3_64_intdigest(triples.tobytes())
            entries.append((len(triples), non_loop_count, structure_hash, hash_arrays(edges.attr, edges.weight)))
            max_type = max(max_type, int(triples[:, 2].max(initial=0)))
    metadata.labels = list(get_labels(max_type))
    np.save(directory / "entries.npy", np.array(entries, _ENTRY))
    write_json(directory / "about.json", asdict(metadata))


def hash_arrays(*arrays: np.ndarray | None) -> int:
    """Return a 64-bit hash of the arrays' shapes and float32 values, or 0 if all of them are None."""
    if all(array is None for array in arrays):
        return 0
    hasher = xxhash.xxh3_64()
    for array in arrays:
        hasher.update(b"None" if array is None else repr(array.shape).encode() + array.astype(np.float32).tobytes())
    return hasher.intdigest()


class EdgeTable(EdgeSource):
    """The edges of each entry, in a directory that `write_table` wrote."""

    def __init__(self, directory: Path, regions: Regions) -> None:
        self.regions = regions
        self.required_from = ""  # if every image must have a graph: the location of the annotations
        self.derived = False  # whether the edges are determined by features and weights that a run records
        self.unchanged_mask: np.ndarray | None = None  # the entries that a control did not change
        self.open_directory(directory)

    def declare_edge_features(self, edge_channels: int, weighted: bool) -> None:
        """Declare the edge features of a table that has no edges from which to infer them."""
        if not self.counts.any():
            self.edge_channels = edge_channels
            self.weighted = weighted
            self.edges.attr = np.zeros((0, edge_channels), np.float32) if edge_channels else None
            self.edges.weight = np.zeros(0, np.float32) if weighted else None

    def open_directory(self, directory: Path) -> None:
        self.directory = directory
        metadata = read_json(directory / "about.json", _TableMetadata)
        self.labels = metadata.labels
        self.edge_channels = metadata.edge_channels
        self.weighted = metadata.weighted
        self.entries = np.load(directory / "entries.npy")
        self.counts = self.entries["count"].copy()
        self.starts = compute_offsets(self.counts)[:-1]
        self.edges = EdgeArrays(map_array(directory / "triples", np.int16, 3))
        if self.edge_channels:
            self.edges.attr = map_array(directory / "attr", np.float32, self.edge_channels)
        if self.weighted:
            self.edges.weight = map_array(directory / "weight", np.float32, 1)[:, 0]

    @classmethod
    def get_or_build(cls, regions: Regions, key: object, graphs: Iterator[EdgeArrays], labels: LabelFactory) -> Self:
        """Return the table for `key`. The generator `graphs`, one per image, is consumed only on a cache miss."""
        write_entry = partial(write_table, graphs=graphs, total=len(regions), get_labels=labels)
        return cls(get_or_build_cache_entry(CACHE_NAME, (regions.get_cache_key(), key), write_entry), regions)

    @classmethod
    def from_builder(
        cls,
        builder: GraphBuilder,
        key: object,
        regions: Regions,
        device: torch.device | None = None,
        read_batch: Callable[[np.ndarray], Data] | None = None,
    ) -> Self:
        """Return the table of a built-in `builder`, which labels a batch from `read_batch` per call."""

        def generate_graphs() -> Iterator[EdgeArrays]:
            for images in regions.split_chunks():
                data = builder((read_batch or regions.to_batch)(images).to(device or "cpu"))
                triples = torch.cat([data.edge_index, data.edge_type.unsqueeze(0)]).T.cpu().numpy()
                offsets = compute_offsets(regions.counts[images])[:-1]
                parts = np.split(triples, np.searchsorted(triples[:, 0], offsets[1:]))
                for offset, part in zip(offsets, parts, strict=True):
                    yield EdgeArrays(part - [offset, offset, 0])

        table = cls.get_or_build(regions, key, generate_graphs(), lambda _: builder.labels)
        table.derived = True
        return table

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> EdgeSource:
        if self.required_from:
            index = self.regions.index
            missing = [key for key in questions.images.table if key in index and not self.counts[index[key]]]
            if missing:
                raise InputError(
                    f"{self.required_from}: has no scene graph for {len(missing)} images: {format_list(missing)}; "
                    "train with --relations bundled, whose classifier predicts one for any image"
                )
        return self

    def gather_edges(self, entries: np.ndarray, node_offsets: np.ndarray) -> EdgeArrays:
        counts = self.counts[entries]
        edges = self.edges.select_rows(concat_ranges(self.starts[entries], counts))
        # Column-major order makes the rows of `edge_index` contiguous.
        edges.triples = edges.triples.astype(np.int64, order="F")
        edges.triples[:, :2] += np.repeat(node_offsets, counts)[:, None]
        return edges

    def to_table(self) -> "EdgeTable":
        return self

    def compute_digest(self, entries: np.ndarray) -> str:
        if self.derived:  # another device's rounding may flip an edge at the threshold
            return ""
        rows = self.entries[entries]
        value_hashes = rows["values"] if rows["values"].any() else "0"
        return hash_values(rows["structure"], value_hashes, self.labels)

    def get_graph_info(self, entry: int) -> tuple[str, int]:
        """Return the image id and the node count of `entry`."""
        return self.regions.ids[entry], int(self.regions.counts[entry])


def make_numbered_labels(max_type: int = 1, min_type: int = 1) -> list[str]:
    """Return default labels for the types up to the larger of `max_type` and `min_type`."""
    return [SELF_LOOP, *(f"label {index}" for index in range(1, max(max_type, min_type) + 1))]


def add_self_loops(triples: np.ndarray, node_count: int) -> EdgeArrays:
    loops = np.arange(node_count)[:, None] * [1, 1, 0]
    return EdgeArrays(np.concatenate([loops, triples.reshape(-1, 3)]))
