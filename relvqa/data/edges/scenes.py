"""Semantic edges from a dataset's scene graphs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from relvqa.data.edges.base import MAX_LABELS, EdgeArrays
from relvqa.data.edges.table import EdgeTable
from relvqa.data.image import MAX_REGIONS
from relvqa.data.regions.regions import Regions
from relvqa.data.regions.scene_table import SceneTable
from relvqa.data.regions.scenes import SceneFiles, match_boxes
from relvqa.graphs import SELF_LOOP
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_file_stats
from relvqa.utils.ragged import compute_offsets, concat_ranges

_MIN_IOU = 0.5


def open_scene_edges(scenes: SceneFiles, regions: Regions, predicates: Sequence[str] | None) -> EdgeTable:
    """The edges with one of `predicates`, which default to those of the training scenes."""
    predicates = _select_predicates(scenes) if predicates is None else predicates
    labels = [SELF_LOOP, *predicates]
    graphs = _generate_graphs(scenes, regions, predicates, np.arange(len(regions)))
    table = EdgeTable.get_or_build(regions, (hash_file_stats(scenes.paths), labels), graphs, lambda _: labels)
    table.required_from = str(scenes.paths[0].parent)
    return table


def count_scene_edges(scenes: SceneFiles, regions: Regions, images: np.ndarray) -> tuple[int, int]:
    """The number of edges of `images`, which are ascending, and of labels. Neither includes the self-loop."""
    predicates = _select_predicates(scenes)
    graphs = _generate_graphs(scenes, regions, predicates, images)
    return sum(int(np.count_nonzero(edges.triples[:, 2])) for edges in graphs), len(predicates)


def _select_predicates(scenes: SceneFiles) -> list[str]:
    predicates = scenes.list_predicates()
    max_count = MAX_LABELS - 1
    if len(predicates) > max_count:
        origin = scenes.paths[0].parent
        log_message(f"{origin}: has {len(predicates):,} predicates; only the {max_count:,} most frequent label edges")
    return predicates[:max_count]


def _generate_graphs(
    scenes: SceneFiles, regions: Regions, predicates: Sequence[str], all_images: np.ndarray
) -> Iterator[EdgeArrays]:
    table = scenes.table
    column = table.read_column("predicates")
    if predicates and column.table and set(predicates).isdisjoint(column.table):
        raise InputError(
            f"{scenes.paths[0].parent}: the run was trained on other edge labels: "
            f"expected {format_list(predicates)}; got {format_list(column.table)}"
        )
    type_index = {name: index for index, name in enumerate(predicates, 1)}
    types = column.map_to_array(lambda name: type_index.get(name, -1))
    subjects, objects = table.read_endpoints()
    triple_starts = compute_offsets(column.counts)
    scene_index = {image_id: scene for scene, image_id in enumerate(table.ids)}
    image_scenes = np.array([scene_index.get(image_id, -1) for image_id in regions.ids])

    for chunk in regions.split_chunks(all_images):
        # An image without a scene graph gets no self-loops, which is how `EdgeTable.for_questions` detects it.
        images = chunk[image_scenes[chunk] >= 0]
        scene_indices = image_scenes[images]
        matches = _match_objects(table, scene_indices, regions, images)
        counts = column.counts[scene_indices]
        rows = concat_ranges(triple_starts[scene_indices], counts)
        offsets = compute_offsets(table.counts[scene_indices])[:-1].repeat(counts)
        endpoints = matches[subjects[rows] + offsets], matches[objects[rows] + offsets]
        edges = np.stack([images.repeat(counts), *endpoints, types[rows]])
        edges = edges[:, (edges.min(0) >= 0) & (edges[1] != edges[2])]
        nodes = concat_ranges(0, regions.counts[images])
        self_loops = np.stack([images.repeat(regions.counts[images]), nodes, nodes, np.zeros_like(nodes)])
        edges = _coalesce_edges(np.concatenate([self_loops, edges], axis=1), len(regions))
        for start, stop in pairwise([0, *np.searchsorted(edges[0], chunk, side="right").tolist()]):
            yield EdgeArrays(edges[1:, start:stop].T)


def _match_objects(table: SceneTable, scenes: np.ndarray, regions: Regions, images: np.ndarray) -> np.ndarray:
    """For each object of `scenes`, the index of its region in the corresponding element of `images`, or -1."""
    counts = table.counts[scenes]
    is_identical = (counts == regions.counts[images]) & (table.sizes[scenes] == regions.sizes[images]).all(1)
    if len(candidates := np.flatnonzero(is_identical)):
        is_different = table.boxes[table.get_object_rows(scenes[candidates])] != regions.read_boxes(images[candidates])
        is_identical[candidates.repeat(counts[candidates])[is_different.any(1)]] = False
    matches = concat_ranges(0, counts)
    offsets = compute_offsets(counts)
    for index in np.flatnonzero(~is_identical):
        boxes = table.boxes[table.get_object_rows(scenes[index : index + 1])]
        size = table.sizes[scenes[index]]
        matches[offsets[index] : offsets[index + 1]] = match_boxes(boxes, size, regions, images[index], _MIN_IOU)
    return matches


def _coalesce_edges(edges: np.ndarray, image_count: int) -> np.ndarray:
    """Sort and deduplicate `edges` [4, E] (image, subject, object, type), with each image's self-loops first."""
    shape = image_count, 2, MAX_REGIONS, MAX_REGIONS, MAX_LABELS
    keys = np.ravel_multi_index((edges[0], edges[3] > 0, *edges[1:]), shape)
    return edges[:, np.unique(keys, return_index=True)[1]]
