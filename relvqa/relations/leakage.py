"""Detecting the images that a relation classifier was trained on."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from relvqa.data.dataset import DatasetSplits
from relvqa.data.edges.predicted import read_region_names
from relvqa.data.leakage import has_content, hash_images
from relvqa.data.regions.digests import get_image_digests
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier_spec import DigestAlgorithm
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_values


def hash_annotated_images(regions: Regions, images: np.ndarray, algorithm: DigestAlgorithm) -> list[str]:
    """Return the digest of each of `images`, in the form that `ClassifierSpec.seen` stores."""
    if algorithm == DigestAlgorithm.ORDERED_REGIONS:
        return [hash_values(regions.read_boxes(row), regions.read_features(row)[0])[:12] for row in images[:, None]]
    if algorithm == DigestAlgorithm.NAMED_BOXES:
        return list(_hash_named_boxes(regions, images))
    return [f"{value:016x}" for value in get_image_digests(regions, images)["regions"].tolist()]


def _hash_named_boxes(regions: Regions, images: np.ndarray) -> Iterator[str]:
    for chunk in regions.split_chunks(images) if len(images) else []:
        objects = zip(read_region_names(regions, chunk), regions.read_boxes(chunk).round().tolist(), strict=True)
        for count in regions.counts[chunk].tolist():
            yield hash_values(sorted(islice(objects, count)))[:12]


def hash_image_id(image_id: str, size: np.ndarray) -> str:
    """Return a digest for `NameSpec.seen_ids`. The size distinguishes the images of datasets whose ids overlap."""
    return hash_values(image_id, size.round().tolist())[:12]


def find_training_images(classifier: RelationClassifier, regions: Regions, images: np.ndarray) -> np.ndarray:
    """Return a mask of the `images` that `classifier` was trained on."""
    regions.require_boxes("the relation classifier")
    digests = hash_annotated_images(regions, images, classifier.spec.digest_algorithm)
    return np.isin(np.array(digests, str), np.array(classifier.spec.seen, str))


def find_split_images(regions: Regions, dataset: DatasetSplits, splits: list[str]) -> set[str]:
    """Return the ids and aliases in `regions` of the images of `splits`, matched by id or content."""
    image_ids = sorted(dataset.get_image_ids(splits))
    is_match = np.isin(hash_images(regions.ids, regions), hash_images(image_ids, dataset.regions))
    is_match[[regions.index[image_id] for image_id in image_ids if image_id in regions.index]] = True
    return {image_id for image_id, image in regions.index.items() if is_match[image]}


def require_no_classifier_leak(
    classifier: RelationClassifier, origin: object, dataset: DatasetSplits, splits: list[str]
) -> None:
    """Raise `InputError` if `classifier` was trained on the annotations of any image of the evaluation `splits`."""
    regions = dataset.regions
    image_ids = sorted(dataset.get_image_ids(splits))
    images = np.array([regions.index[image_id] for image_id in image_ids if image_id in regions.index], int)
    images = images[has_content(regions, images)]
    leak_mask = find_training_images(classifier, regions, images)
    if classifier.spec.names is not None and classifier.spec.names.seen_ids:
        id_digests = [hash_image_id(regions.ids[image], regions.sizes[image]) for image in images]
        leak_mask |= np.isin(np.array(id_digests, str), classifier.spec.names.seen_ids)
    if leaked := [regions.ids[image] for image in images[leak_mask]]:
        raise InputError(
            f"{origin}: was trained on the annotations of {len(leaked)} evaluation images ({format_list(leaked)}); "
            f"train it again with --data {dataset.file_index.root}, which excludes them"
        )
