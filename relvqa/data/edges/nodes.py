"""The nodes that a builder returned, cached with its edges if it changed any."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from relvqa.data.edges.table import hash_arrays
from relvqa.data.question_graph import derive_terms
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.regions.regions import Regions
from relvqa.data.store import RegionFile
from relvqa.utils.files import hash_values, map_array, read_json, write_json
from relvqa.utils.ragged import compute_offsets


class NodeWriter:
    """Writes nothing until an entry has changed nodes, and then gets the earlier entries from `get_original`."""

    def __init__(self, directory: Path, get_original: Callable[[int], Data]) -> None:
        self.directory = directory
        self.get_original = get_original
        self.width = 0
        self.rows: list[tuple[float, ...]] = []  # for each entry: its node count, image width and image height
        self.hashes: list[int] = []
        self.names: list[list[str]] = []
        self.terms: list[list[str]] = []  # for each node
        self.has_terms = False

    def add_entry(self, entry: int, original: Data, built: Data) -> None:
        node_keys = [key for key in ("x", "box", "image_size") if key in original]
        has_new_terms = built.get("terms") != derive_terms(original, built.get("names"))
        if not self.rows and not has_new_terms and all(torch.equal(original[key], built[key]) for key in node_keys):
            return
        for skipped_entry in range(len(self.rows), entry):
            self._write_nodes(self.get_original(skipped_entry))
        self._write_nodes(built)
        if has_new_terms:
            self.hashes[-1] ^= int(hash_values(built.terms)[:16], 16)

    def _write_nodes(self, graph: Data) -> None:
        arrays = {key: graph[key].numpy() for key in ("x", "box") if key in graph}
        for key, array in arrays.items():
            with (self.directory / key).open("ab") as file:
                file.write(array.tobytes())
        size = graph.image_size[0].tolist() if "image_size" in graph else (1, 1)
        self.width = graph.x.shape[1]
        self.rows.append((len(graph.x), *size))
        self.hashes.append(hash_arrays(*arrays.values(), np.array(size)))
        self.names.append([str(name) for name in graph.get("names", [""] * len(graph.x))])
        self.terms += graph.get("terms") or [[name] for name in self.names[-1]]
        self.has_terms |= "terms" in graph

    def write_metadata(self) -> None:
        if self.rows:
            np.save(self.directory / "nodes.npy", np.array(self.rows))
            np.save(self.directory / "node_hashes.npy", np.array(self.hashes, np.uint64))
            column = TextColumn.from_rows(self.names)
            np.save(self.directory / "names.npy", column.codes)
            write_json(self.directory / "nodes.json", {"width": self.width, "names": column.table})
        if self.has_terms:
            terms = TextColumn.from_rows(self.terms)
            np.savez(self.directory / "terms.npz", codes=terms.codes, counts=terms.counts)
            write_json(self.directory / "terms.json", terms.table)


def _read_terms(directory: Path) -> TextColumn | None:
    if not (directory / "terms.json").exists():
        return None
    with np.load(directory / "terms.npz") as arrays:
        return TextColumn(read_json(directory / "terms.json"), arrays["codes"], arrays["counts"])


def open_nodes(
    directory: Path, regions: Regions, images: np.ndarray, per_question: bool
) -> tuple[Regions | None, np.ndarray | None]:
    """Return the nodes and their hash per entry, if any were written. `images` holds each index in `regions`."""
    if not (directory / "nodes.json").exists():
        return None, None
    metadata = read_json(directory / "nodes.json")
    rows = np.load(directory / "nodes.npy")
    counts = rows[:, 0].astype(np.int64)
    ids = [regions.ids[image] for image in images.tolist()]
    names = TextColumn(metadata["names"], np.load(directory / "names.npy"), counts)
    file = RegionFile(
        directory / "x",
        ids=[f"{image_id}, question {row}" for row, image_id in enumerate(ids)] if per_question else ids,
        starts=compute_offsets(counts)[:-1],
        counts=counts,
        features=map_array(directory / "x", np.float32, metadata["width"]),
        boxes=map_array(directory / "box", np.float32, 4) if regions.has_boxes else None,
        sizes=rows[:, 1:3],
        kind=regions.kind,
        extractor=regions.extractor,
        origin=regions.origin,
        is_validated=True,
        names=names if any(names.table) else None,
        terms=_read_terms(directory),
        annotated=regions.annotated,
    )
    return Regions([file], preprocess=False), np.load(directory / "node_hashes.npy")
