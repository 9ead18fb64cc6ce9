"""The relation annotations of a directory: Visual Genome's relationships.json, or GQA's scene graphs."""

from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from relvqa.data.file_index import FileIndex
from relvqa.data.formats import gqa
from relvqa.data.formats.visual_genome import read_coco_ids, read_relationships
from relvqa.data.regions.scenes import SceneFiles, SceneGraph
from relvqa.graphs.predicates import is_lateral
from relvqa.utils.errors import InputError
from relvqa.utils.ragged import compute_offsets


def find_annotation_files(file_index: FileIndex) -> list[Path]:
    """Return the path of each relationships.json, followed by that of its image_data.json."""
    files = []
    for path in file_index.find_all(r"relationships\.json"):
        sibling = path.with_name("image_data.json")
        if not (sizes := sibling if sibling.exists() else file_index.find_one(r"image_data\.json")):
            raise InputError(f"{path}: needs Visual Genome's image_data.json, for the sizes of its images")
        files += [path, sizes]
    return files


class AnnotationFiles:
    """Visual Genome's files in `file_index` or, if there are none, GQA's.

    Args:
        training: Selects GQA's training graphs, or else its other graphs. Files of only one kind serve as both.
    """

    def __init__(self, file_index: FileIndex, training: bool) -> None:
        self.file_index = file_index
        self.training = training
        self.paths = find_annotation_files(file_index)
        self.scenes = None
        if not self.paths:
            self.paths = file_index.find_all(r"(.*_)?sceneGraphs\.json")
            self.scenes = SceneFiles(self.paths, gqa.read_scenes)
        if not self.paths:
            raise InputError(
                f"{file_index.root}: holds no relationships.json in Visual Genome's format, "
                "and no sceneGraphs.json in GQA's"
            )

    def read_coco_ids(self) -> dict[str, str]:
        """Return image id -> COCO id, from every image_data.json."""
        paths = self.file_index.find_all(r"image_data\.json")
        return {image_id: coco_id for path in paths for image_id, coco_id in read_coco_ids(path).items()}

    def read_scenes(self, keep_lateral: bool, known_ids: Container[str] = ()) -> Iterator[SceneGraph]:
        """Yield the scenes. `known_ids` decides between Visual Genome's ids and COCO's, as in `read_relationships`."""
        if self.scenes is not None:
            yield from _read_table_scenes(self.scenes, self.training, keep_lateral)
            return
        for path, sizes in zip(self.paths[::2], self.paths[1::2], strict=True):
            for scene in read_relationships(path, sizes, known_ids):
                scene.triples = [triple for triple in scene.triples if keep_lateral or not is_lateral(triple[1])]
                yield scene


def _read_table_scenes(scenes: SceneFiles, training: bool, keep_lateral: bool) -> Iterator[SceneGraph]:
    table = scenes.table
    terms = table.read_column("terms")
    names = [[terms.table[code]] for code in terms.codes[compute_offsets(terms.counts)[:-1]].tolist()]
    predicates = table.read_column("predicates")
    rows = np.flatnonzero(predicates.map_to_array(lambda name: keep_lateral or not is_lateral(name)))
    triples = np.stack([*table.read_endpoints(), predicates.codes], axis=1)[rows]
    offsets = np.searchsorted(rows, compute_offsets(predicates.counts))
    training_mask = scenes.get_training_mask()
    for scene in np.flatnonzero((training_mask == training) | training_mask.all()).tolist():
        objects = slice(table.starts[scene], table.starts[scene] + table.counts[scene])
        scene_triples = [
            (s, predicates.table[p], o) for s, o, p in triples[slice(*offsets[scene : scene + 2])].tolist()
        ]
        size = tuple(table.sizes[scene].tolist())
        yield SceneGraph(table.ids[scene], size, table.boxes[objects], scene_triples, names[objects])
