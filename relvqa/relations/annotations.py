"""Relation annotations on regions, and batches of them."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from relvqa.data.edges.predicted import read_classifier_input
from relvqa.data.questions.text_column import TextColumn
from relvqa.data.regions.regions import Regions
from relvqa.data.store import RegionFile
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.relations.files import AnnotationFiles
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError
from relvqa.utils.packing import Segments
from relvqa.utils.ragged import compute_offsets

Triples = dict[int, list[tuple[int, str, int]]]  # image -> (subject, predicate, object); -1 if unmatched


def match_annotations(
    files: AnnotationFiles, regions: Regions, min_iou: float, keep_lateral: bool, excluded_ids: Container[str] = ()
) -> Triples:
    """Return the triples in `files`, with each object replaced by the region that it overlaps most."""
    regions.require_boxes("the relation classifier")
    triples: Triples = {}
    for scene in track_progress(files.read_scenes(keep_lateral, regions.index), "Matching boxes"):
        if scene.id in regions.index and scene.id not in excluded_ids and scene.triples:
            rows = scene.match_regions(regions, image := regions.index[scene.id], min_iou).tolist()
            triples.setdefault(image, []).extend((rows[s], name, rows[o]) for s, name, o in scene.triples)
    if not triples:
        raise InputError(f"{files.paths[0]}: annotates none of the usable images in {regions.origin}")
    return triples


def read_annotated_objects(
    files: AnnotationFiles, keep_lateral: bool, excluded_ids: Container[str] = ()
) -> tuple[Regions, Triples]:
    """Return the annotated objects in `files` as regions without features, and the triples between them."""
    scenes = [scene for scene in files.read_scenes(keep_lateral) if scene.triples and scene.id not in excluded_ids]
    if not scenes:
        raise InputError(f"{files.paths[0]}: has no relation in any usable image")
    names = TextColumn.from_rows([[terms[0] for terms in scene.terms] for scene in scenes])
    if not any(names.table):
        raise InputError(f"{files.paths[0]}: the objects have no `name`, which a name-based classifier reads")
    file = RegionFile(
        files.paths[0],
        ids=[scene.id for scene in scenes],
        starts=compute_offsets(names.counts)[:-1],
        counts=names.counts,
        features=np.zeros((len(names.codes), 1), np.float32),
        boxes=np.concatenate([scene.boxes for scene in scenes]),
        sizes=np.array([scene.size for scene in scenes], np.float32),
        origin=str(files.file_index.root),
        names=names,
    )
    return Regions([file], preprocess=False), {image: list(scene.triples) for image, scene in enumerate(scenes)}


def get_edge_types(spec: ClassifierSpec) -> dict[str, int]:
    """Return the edge type of each spelling of the predicates in `spec`."""
    return {alias: spec.predicates.index(name) + 1 for alias, name in spec.aliases.items()}


def get_matched_mask(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` [T, 3] (subject, object, type) that join two different regions."""
    return (rows.min(1) >= 0) & (rows[:, 0] != rows[:, 1])


@dataclass
class Examples:
    """A batch of images, all their ordered pairs, and the annotated subset."""

    images: np.ndarray
    data: Data
    pairs: Tensor  # [2, P]
    annotated: Tensor  # [T] indices into the pairs
    predicate: Tensor  # [T]


class Annotations:
    """The `triples` whose predicate is in `edge_types`, as training or evaluation examples for `spec`."""

    def __init__(
        self,
        triples: Triples,
        regions: Regions,
        spec: ClassifierSpec,
        edge_types: Mapping[str, int],
        device: torch.device,
    ) -> None:
        self.regions = regions
        self.spec = spec
        self.device = device
        self.images = np.array(sorted(triples))
        self.rows = {
            image: np.array([(s, o, edge_types[p]) for s, p, o in rows if p in edge_types], np.int64).reshape(-1, 3)
            for image, rows in triples.items()
        }
        self.matched = {image: rows[get_matched_mask(rows)] for image, rows in self.rows.items()}

    def build_examples(self, images: np.ndarray) -> Examples:
        data = read_classifier_input(self.spec, self.regions, images).to(self.device)
        counts = self.regions.counts[images]
        parts = [self.matched[image] for image in images.tolist()]
        triples = np.concatenate(parts)
        sizes = [len(part) for part in parts]
        pair_offsets = np.repeat(compute_offsets(counts**2)[:-1], sizes)
        width = np.repeat(counts, sizes)
        arrays = pair_offsets + triples[:, 0] * width + triples[:, 1], triples[:, 2]
        annotated, predicate = (torch.from_numpy(array).to(self.device) for array in arrays)
        pairs = Segments.without_blocks(data.batch, data.box, len(images)).list_pairs()
        return Examples(images, data, pairs, annotated, predicate)

    def iterate_examples(self, images: np.ndarray) -> Iterator[Examples]:
        return (self.build_examples(chunk) for chunk in self.regions.split_chunks(images))
