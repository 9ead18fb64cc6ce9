"""Semantic edges that a relation classifier predicts."""

from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from relvqa.data.edges.table import EdgeTable
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier, SemanticGraph
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.graphs.name_network import NameNetwork
from relvqa.graphs.word_vectors import UNKNOWN_INDEX
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_values

_UNNAMED_REMEDIES = """Semantic edges for these regions can come from:
  - English class names: write a region store with `names`, or give label files a class list (docs/regions.md)
  - regions with names from the photos: `relvqa extract PHOTOS --out regions.h5`
  - a classifier for these features: `relvqa relations train VISUAL_GENOME --out DIR`, then --relations DIR
  - a scene graph generator's predictions: --relations FILE.json
--graph spatial needs only the boxes"""


def hash_classifier(classifier: RelationClassifier) -> str:
    """Return a digest of the settings and weights that determine the edges of `classifier`."""
    settings = asdict(classifier.spec)
    del settings["seen"], settings["format_version"]
    for name in ("max_image_edges", "names"):  # runs record digests without these keys
        if settings[name] is None:
            del settings[name]
    return hash_values(settings, *(weight.cpu().numpy() for weight in classifier.state_dict().values()))


def read_region_names(regions: Regions, images: np.ndarray) -> list[str]:
    table = regions.term_table
    return [table[code] for code in regions.read_terms(images)[:, 0].tolist()]


def read_classifier_input(spec: ClassifierSpec, regions: Regions, images: np.ndarray) -> Data:
    """Return `images` as one batch. No features are read for a name-based classifier."""
    if spec.names is None:
        return regions.to_batch(images)
    return Batch(
        batch=torch.from_numpy(np.repeat(np.arange(len(images)), regions.counts[images])),
        box=torch.from_numpy(regions.read_boxes(images)),
        image_size=torch.from_numpy(regions.sizes[images]),
        names=read_region_names(regions, images),
    )


def list_distinct_names(regions: Regions) -> list[str]:
    """Return the names of `regions`, in descending order of frequency."""
    counts = np.bincount(np.concatenate([regions.read_terms(chunk)[:, 0] for chunk in regions.split_chunks()]))
    return [regions.term_table[code] for code in np.argsort(-counts, kind="stable") if code and counts[code]]


def require_classifier_inputs(classifier: RelationClassifier, regions: Regions) -> None:
    """Refuse `regions` that `classifier` cannot read, and log the names that it has no word vector for."""
    regions.require_boxes("the relation classifier")
    if not isinstance(classifier.network, NameNetwork):
        regions.require_features("the relation classifier", classifier.spec.region_channels, classifier.spec.extractor)
        return
    if not regions.has_names:
        raise InputError(
            f"{regions.origin}: the regions have no names, which the relation classifier reads. {_UNNAMED_REMEDIES}"
        )
    names = list_distinct_names(regions)
    unknown = [name for name in names if classifier.network.word_vectors.find_index(name) == UNKNOWN_INDEX]
    if unknown and len(unknown) == len(names) and len(regions) > 1:  # `ask` selects one image of a run's data
        raise InputError(
            f"{regions.origin}: the relation classifier has a word vector for none of the regions' names "
            f"({format_list(unknown)}). {_UNNAMED_REMEDIES}"
        )
    if unknown:
        log_message(
            f"The relation classifier has no word vector for {len(unknown):,} of {len(names):,} names, and reads only "
            f"the boxes of their regions: {format_list(unknown)}"
        )


def open_predicted_edges(classifier: RelationClassifier, regions: Regions, device: torch.device | None) -> EdgeTable:
    require_classifier_inputs(classifier, regions)
    read_batch = partial(read_classifier_input, classifier.spec, regions)
    return EdgeTable.from_builder(SemanticGraph(classifier), hash_classifier(classifier), regions, device, read_batch)
