"""`relvqa relations train` and `relvqa relations evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relvqa.config import DataConfig, Device, RelationConfig
from relvqa.data.benchmarks import Benchmark, find_benchmarks
from relvqa.data.dataset import DatasetSplits, index_data_directory
from relvqa.data.edges.predicted import require_classifier_inputs
from relvqa.data.manifest import find_manifest
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.graphs.predicates import is_lateral
from relvqa.relations.annotations import Annotations, Triples, get_edge_types, match_annotations, read_annotated_objects
from relvqa.relations.baseline import FrequencyBaseline
from relvqa.relations.files import AnnotationFiles
from relvqa.relations.fit import validate_config
from relvqa.relations.fit_features import fit_feature_classifier
from relvqa.relations.fit_names import fit_name_classifier
from relvqa.relations.leakage import find_split_images, find_training_images
from relvqa.relations.metrics import score_classifier
from relvqa.utils.console import log_message
from relvqa.utils.devices import choose_device
from relvqa.utils.errors import InputError
from relvqa.utils.files import write_atomically
from relvqa.utils.outputs import require_empty


def _find_files(path: str | Path, training: bool) -> AnnotationFiles:
    return AnnotationFiles(index_data_directory(DataConfig(data=str(path))), training)


def _open_regions(files: AnnotationFiles, regions: str | None) -> Regions:
    """Open the regions beside `files` as `relvqa train` does. The directory need not contain questions."""
    manifest = find_manifest(files.file_index)
    benchmark = Benchmark("images", {}, "exact", regions=manifest.region_paths if manifest else [], scenes=files.scenes)
    config = DataConfig(data=str(files.file_index.root), regions=regions)
    annotated_regions = DatasetSplits(files.file_index, benchmark, config).regions
    if annotated_regions.kind != "regions":
        raise InputError(f"{annotated_regions.origin}: holds only a grid, and relations are between regions")
    return annotated_regions


def _find_held_out_images(config: DataConfig, regions: Regions | None, required: bool) -> Iterator[str]:
    """Yield the ids and aliases of the val and test images of `config`, in `regions` or else in its own regions."""
    file_index = index_data_directory(config)
    for benchmark in find_benchmarks(file_index, config, required=required):
        dataset = DatasetSplits(file_index, benchmark, config)
        splits = [split for split in dataset.split_names if split != "train"]
        yield from find_split_images(dataset.regions if regions is None else regions, dataset, splits)
        log_message(f"Leaving out the evaluation images of {benchmark.name}")


def _list_coco_images(files: AnnotationFiles, regions: Regions | None) -> set[str]:
    """Return the ids of the images that have a COCO id. `regions` may be keyed by those."""
    if not files.file_index.find_all(r"image_data\.json"):
        raise InputError(f"{files.file_index.root}: --exclude-coco needs Visual Genome's image_data.json")
    coco_ids = files.read_coco_ids()
    return set(coco_ids) if regions is None else {*coco_ids, *coco_ids.values()}


def train_relations(
    path: str | Path,
    out: str | Path,
    config: RelationConfig | None = None,
    regions: str | None = None,
    data: str | None = None,
    dataset: str | None = None,
    device: Device = "auto",
) -> RelationClassifier:
    """Train a classifier on `path` into `out`, excluding the evaluation images of `data` (default: `path`)."""
    config = config or RelationConfig()
    validate_config(config)
    require_empty(Path(out))
    files = _find_files(path, training=True)
    reads_names = config.inputs == "names" or (config.inputs is None and config.init is not None)
    if reads_names and regions and not data:
        raise InputError("a name-based classifier is trained on the annotated objects, so --regions needs --data")
    annotated_regions = None if reads_names else _open_regions(files, regions)
    question_config = DataConfig(data=data or str(path), dataset=dataset, regions=regions)
    excluded_ids = set(_find_held_out_images(question_config, annotated_regions, required=bool(data or dataset)))
    if config.exclude_coco:
        excluded_ids |= _list_coco_images(files, annotated_regions)
    if annotated_regions is None:
        classifier = fit_name_classifier(files, config, choose_device(device), excluded_ids)
    else:
        classifier = fit_feature_classifier(files, annotated_regions, config, choose_device(device), excluded_ids)
    with write_atomically(Path(out).resolve(), last="classifier.json") as temporary_directory:
        classifier.save(temporary_directory)
    return classifier


def _read_annotations(files: AnnotationFiles, spec: ClassifierSpec, regions: str | None) -> tuple[Regions, Triples]:
    """A name-based classifier reads the annotated objects, unless `regions` is given."""
    keep_lateral = any(map(is_lateral, spec.aliases)) or (spec.names is None and files.scenes is None)
    if spec.names is not None and regions is None:
        return read_annotated_objects(files, keep_lateral)
    annotated_regions = _open_regions(files, regions)
    return annotated_regions, match_annotations(files, annotated_regions, spec.min_iou, keep_lateral)


def _select_images(classifier: RelationClassifier, regions: Regions, triples: Triples, seen: bool) -> Triples:
    """Return the `triples` of the images that `classifier` was trained on or, if not `seen`, of the others."""
    images = np.array(sorted(triples))
    training_mask = find_training_images(classifier, regions, images)
    return {image: triples[image] for image in images[training_mask == seen].tolist()}


def _extend_edge_types(edge_types: dict[str, int], triples: Triples) -> dict[str, int]:
    """Give each predicate of `triples` that `edge_types` lacks a new type."""
    unlisted = sorted({name for rows in triples.values() for _, name, _ in rows}.difference(edge_types))
    return edge_types | {name: index for index, name in enumerate(unlisted, max(edge_types.values()) + 1)}


def evaluate_relations(
    classifier_directory: str | Path,
    path: str | Path,
    regions: str | None = None,
    device: Device = "auto",
    baseline_data: str | Path | None = None,
) -> dict[str, Any]:
    """Score a classifier on `path`, without its training images unless there are no others.

    The frequency baseline is counted on `baseline_data`, or else on the classifier's training images in `path`.
    """
    classifier = RelationClassifier.load(classifier_directory)
    spec = classifier.spec
    torch_device = choose_device(device)
    files = _find_files(path, training=False)
    test_regions, all_triples = _read_annotations(files, spec, regions)
    require_classifier_inputs(classifier, test_regions)
    caveats = []
    if not (triples := _select_images(classifier, test_regions, all_triples, seen=False)):
        caveats.append("The classifier was trained on all of these images, so this is its training score.")
        triples = all_triples
    elif excluded_count := len(all_triples) - len(triples):
        caveats.append(f"{excluded_count:,} images that the classifier was trained on are left out.")
    edge_types = _extend_edge_types(get_edge_types(spec), triples)

    train_regions, train_triples = test_regions, all_triples
    if baseline_data is not None or files.scenes is not None:
        train_files = _find_files(baseline_data or path, training=True)
        train_regions, train_triples = _read_annotations(train_files, spec, regions)
    if baseline_data is None:
        train_triples = _select_images(classifier, train_regions, train_triples, seen=True)
    baseline = None
    if train_triples and train_regions.has_names and test_regions.has_names:
        train_types = _extend_edge_types(edge_types, train_triples)
        baseline = FrequencyBaseline(Annotations(train_triples, train_regions, spec, train_types, torch_device))
    elif baseline_data is not None:
        raise InputError(f"--baseline-data needs regions with names in both {baseline_data} and {path}")
    annotations = Annotations(triples, test_regions, spec, edge_types, torch_device)
    return score_classifier(classifier.to(torch_device), annotations, baseline) | {"caveats": caveats}
