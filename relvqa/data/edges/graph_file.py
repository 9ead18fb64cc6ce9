"""Semantic edges from a file of predicted scene graphs, whose objects are matched to regions."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from relvqa.data.edges.base import MAX_LABELS, EdgeArrays
from relvqa.data.edges.table import EdgeTable, add_self_loops
from relvqa.data.formats.predicted_graphs import PredictedGraph, list_graph_files, read_predicted_graphs
from relvqa.data.regions.regions import Regions
from relvqa.data.regions.scenes import match_boxes
from relvqa.graphs import SELF_LOOP
from relvqa.utils.console import log_message, track_progress
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_file_stats

ScoredTriples = dict[tuple[int, str, int], float]  # (subject, predicate, object) -> score

_MIN_IOU = 0.5
_SGB_SIDES = 600, 1000  # Scene-Graph-Benchmark resizes the shorter side to 600, and the longer to at most 1000


def _match_objects(graph: PredictedGraph, regions: Regions, image: int) -> list[int]:
    """Return the region of each object, or -1.

    Scene-Graph-Benchmark's boxes refer to its resized image, unless they have been rescaled since or are themselves
    the regions. The scale that matches more objects is used.
    """
    size = regions.sizes[image]
    sizes = [graph.size or size]
    if graph.max_edges is not None:
        sizes.insert(0, size * min(_SGB_SIDES / np.sort(size)))
    candidates = (match_boxes(graph.boxes, candidate, regions, image, _MIN_IOU) for candidate in sizes)
    return max(candidates, key=lambda matches: (matches >= 0).sum()).tolist()


def read_matched_graphs(path: Path, regions: Regions) -> dict[int, ScoredTriples]:
    """Return the relations in `path` that join two regions, for each image of `regions` that has a graph."""
    graphs: dict[int, ScoredTriples] = {}
    references = []
    object_count = matched_count = 0
    for graph in track_progress(read_predicted_graphs(path), "Matching boxes"):
        references.append(graph.image)
        if (image := regions.index.get(regions.resolver.resolve(graph.image, path))) is None:
            continue
        if image in graphs:
            raise InputError(f"{path}: has two scene graphs for image {regions.ids[image]}")
        rows = _match_objects(graph, regions, image)
        object_count += len(rows)
        matched_count += len(rows) - rows.count(-1)
        triples = graphs[image] = {}
        for relation in graph.relations:
            subject, target = rows[relation.subject], rows[relation.object]
            if min(subject, target) >= 0 and subject != target and len(triples) != graph.max_edges:
                triples.setdefault((subject, relation.predicate, target), relation.score)
    if not graphs:
        raise InputError(
            f"{path}: has no scene graph for the images in {regions.origin} ({format_list(regions.ids, 3)}); "
            f"its images are {format_list(references, 3) or 'none'}"
        )
    if matched_count < object_count:
        log_message(
            f"{path}: {matched_count:,} of {object_count:,} objects match a region at an IoU of {_MIN_IOU}; "
            "the relations of the others are left out"
        )
    return graphs


def open_file_edges(path: Path, regions: Regions, predicates: Sequence[str] | None) -> EdgeTable:
    """Open the edges with one of `predicates`, which default to all that join two regions."""
    regions.require_boxes(f"--relations {path.name}")
    get_graphs = cache(lambda: read_matched_graphs(path, regions))

    def list_labels() -> list[str]:
        if predicates is not None:
            return [SELF_LOOP, *predicates]
        names = sorted({name for triples in get_graphs().values() for _, name, _ in triples})
        if not names and len(regions) > 1:  # `draw` selects one image, which may have no relation
            raise InputError(
                f"{path}: no relation joins two regions of {regions.origin}. Boxes must be x1, y1, x2, y2 in pixels, "
                f"and overlap a region with an IoU of at least {_MIN_IOU}"
            )
        if len(names) >= MAX_LABELS:
            raise InputError(f"{path}: has {len(names):,} predicates; the limit is {MAX_LABELS - 1:,}")
        return [SELF_LOOP, *names]

    def generate_graphs() -> Iterator[EdgeArrays]:
        types = {name: index for index, name in enumerate(list_labels()[1:], 1)}
        for image, image_id in enumerate(regions.ids):
            triples = get_graphs().get(regions.index[image_id])
            if triples is None:  # `EdgeTable.for_questions` detects an image without self-loops
                yield EdgeArrays.create_empty()
                continue
            edges = sorted((subject, target, types[name]) for subject, name, target in triples if name in types)
            yield add_self_loops(np.array(edges, np.int64), regions.counts[image])

    key = hash_file_stats(list_graph_files(path)), predicates
    table = EdgeTable.get_or_build(regions, key, generate_graphs(), lambda _: list_labels())
    table.required_from = str(path)
    return table
