"""Choosing the source of a run's semantic edges."""

from dataclasses import asdict
from pathlib import Path

import torch

from relvqa.config import RelationConfig
from relvqa.data.dataset import DatasetSplits
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.edges.sources import GRAPHS, is_semantic
from relvqa.data.file_index import FileIndex
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier import BUNDLED
from relvqa.graphs.classifier_spec import FORMAT_VERSION
from relvqa.relations.files import AnnotationFiles, find_annotation_files
from relvqa.relations.fit_features import fit_feature_classifier
from relvqa.relations.leakage import find_split_images
from relvqa.utils.errors import InputError
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats


def choose_semantic_edges(
    graph: str, relations: str | None, dataset: DatasetSplits, held_out: list[str], device: torch.device
) -> SemanticEdgeSpec:
    """Return the first available of: the source in `relations`, the graphs stored with `dataset`, a classifier
    trained on its annotations without the images of the `held_out` splits, and the bundled classifier."""
    if not is_semantic(graph):
        if relations:
            raise InputError(f"--relations gives semantic edges, and --graph {graph} has none")
        return SemanticEdgeSpec()
    if relations:
        return open_relations_option(relations)
    if (stored := SemanticEdgeSpec.from_dataset(dataset)).source is not None:
        return stored
    regions = dataset.regions
    if find_annotation_files(dataset.file_index):
        excluded_ids = find_split_images(regions, dataset, held_out)
        return SemanticEdgeSpec("classifier", get_or_fit_classifier(dataset.file_index, regions, excluded_ids, device))
    # `all` omits a graph that the data does not support, whereas `semantic` reports what the regions lack.
    if GRAPHS[graph].uses_bundled and (graph != "all" or (regions.has_boxes and regions.has_names)):
        return open_relations_option(BUNDLED)
    return SemanticEdgeSpec()


def open_relations_option(relations: str) -> SemanticEdgeSpec:
    """Open the value of `--relations`."""
    if relations == BUNDLED:
        return SemanticEdgeSpec("bundled", RelationClassifier.load(BUNDLED))
    path = Path(relations)
    if path.name in ("classifier.json", "weights.safetensors"):
        raise InputError(f"{path}: is a file of a classifier; give --relations its directory, {path.parent}")
    if path.is_file() or (path.suffix.lower() == ".json" and not path.exists()):
        return SemanticEdgeSpec("file", graph_file=path)
    return SemanticEdgeSpec("classifier", RelationClassifier.load(path))


def get_or_fit_classifier(
    file_index: FileIndex, regions: Regions, excluded_ids: set[str], device: torch.device
) -> RelationClassifier:
    """Return the cached classifier trained on the annotations in `file_index`, except those of `excluded_ids`."""
    config = RelationConfig()

    def write_entry(target: Path) -> None:
        fit_feature_classifier(AnnotationFiles(file_index, training=True), regions, config, device, excluded_ids).save(
            target
        )

    file_stats = hash_file_stats(list_annotation_files(file_index))
    key = file_stats, regions.get_cache_key(), sorted(excluded_ids), asdict(config), FORMAT_VERSION
    return RelationClassifier.load(get_or_build_cache_entry("relations", key, write_entry))


def list_annotation_files(file_index: FileIndex) -> list[Path]:
    """Return the files that training a classifier on `file_index` reads."""
    return [*find_annotation_files(file_index), *file_index.find_all(r"relationship_alias\.txt")]
