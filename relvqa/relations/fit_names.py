"""Training a name-based classifier on the annotated objects themselves, which needs no region files."""

from collections import Counter
from functools import partial

import numpy as np
import torch

from relvqa.config import RelationConfig, format_flag
from relvqa.data.edges.predicted import list_distinct_names
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier import BUNDLED
from relvqa.graphs.classifier_spec import ClassifierSpec, NameSpec
from relvqa.graphs.name_network import NameNetwork
from relvqa.graphs.predicates import is_lateral, load_predicates
from relvqa.graphs.word_vectors import UNKNOWN_INDEX, WordVectors
from relvqa.relations.annotations import Triples, read_annotated_objects
from relvqa.relations.distill import distill_word_vectors
from relvqa.relations.files import AnnotationFiles
from relvqa.relations.fit import FitOptions, fit_classifier, select_predicates
from relvqa.relations.leakage import hash_image_id
from relvqa.utils.console import log_message
from relvqa.utils.errors import InputError, format_list

_MAX_IMAGE_EDGES = 50
_LOGIT_ADJUSTMENT = 0.05  # trades about 0.2 points of accuracy for 2 points of mean accuracy


def fit_name_classifier(
    files: AnnotationFiles, config: RelationConfig, device: torch.device, excluded_ids: set[str]
) -> RelationClassifier:
    """`excluded_ids` may be the ids in `files`, or COCO's."""
    _refuse_options(config, ["union", "min_iou"], "a name-based classifier")
    parent = None
    if config.init:
        _refuse_options(config, ["text_encoder", "channels"], "--init")
        parent = RelationClassifier.load(config.init)
        if parent.spec.names is None:
            raise InputError(f"{config.init}: is a feature-based classifier, and --init needs a name-based one")
    coco_ids = files.read_coco_ids()
    excluded_ids = excluded_ids | {image_id for image_id, coco_id in coco_ids.items() if coco_id in excluded_ids}
    aliases = load_predicates(config.predicates) if config.predicates else {}
    keep_lateral = any(map(is_lateral, aliases))
    regions, triples = read_annotated_objects(files, keep_lateral, excluded_ids)
    aliases = aliases or select_predicates(files, triples, config.max_predicates)
    word_vectors = _choose_word_vectors(config, parent, list_distinct_names(regions))

    # GQA's objects are also a run's regions, so their boxes identify them. Other regions are identified by image id.
    seen_ids = _hash_image_ids(regions, coco_ids, include_native_ids=files.scenes is None)
    if parent is not None and parent.spec.names is not None:
        seen_ids.update(parent.spec.names.seen_ids)
    spec = ClassifierSpec(
        predicates=list(dict.fromkeys(aliases.values())),
        region_channels=0,
        channels=config.channels if parent is None else parent.spec.channels,
        aliases=aliases,
        max_edges=config.max_edges,
        max_image_edges=config.max_image_edges or _MAX_IMAGE_EDGES,
        seen=[] if parent is None else parent.spec.seen,
        names=NameSpec(word_vectors.words, word_vectors.table.shape[1], sorted(seen_ids)),
    )
    options = FitOptions(
        lr=5e-3 if parent is None else 2e-3,
        weight_decay=0.2,
        images_per_step=int(np.clip(len(regions) // 50, 8, 80)),
        mirror=not keep_lateral,
        initialize=partial(_initialize_weights, word_vectors=word_vectors, parent=parent),
    )
    classifier = fit_classifier(spec, regions, triples, config, options, device)
    _adjust_logits(classifier, triples)
    return classifier


def _adjust_logits(classifier: RelationClassifier, triples: Triples) -> None:
    """Subtract a multiple of each predicate's log frequency from its logit, in favor of the specific predicates."""
    spec = classifier.spec
    counts = Counter(spec.aliases.get(name) for rows in triples.values() for _, name, _ in rows)
    log_counts = torch.tensor([counts[name] for name in spec.predicates]).log1p()
    classifier.network.state_dict()["output.bias"].sub_(_LOGIT_ADJUSTMENT * log_counts)


def _refuse_options(config: RelationConfig, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(config, name) != getattr(RelationConfig(), name):
            raise InputError(f"{format_flag(name)} does not go with {reason}")


def _choose_word_vectors(config: RelationConfig, parent: RelationClassifier | None, names: list[str]) -> WordVectors:
    if config.text_encoder:
        return distill_word_vectors(config.text_encoder, names)
    network = (parent or RelationClassifier.load(BUNDLED)).network
    assert isinstance(network, NameNetwork)
    if unknown := [name for name in names if network.word_vectors.find_index(name) == UNKNOWN_INDEX]:
        log_message(
            f"{len(unknown):,} of {len(names):,} names have no word vector ({format_list(unknown)}); "
            "--text-encoder computes vectors for all names"
        )
    return network.word_vectors


def _hash_image_ids(regions: Regions, coco_ids: dict[str, str], include_native_ids: bool) -> set[str]:
    digests = set()
    for image_id, size in zip(regions.ids, regions.sizes, strict=True):
        if include_native_ids:
            digests.add(hash_image_id(image_id, size))
        if image_id in coco_ids:
            digests.add(hash_image_id(coco_ids[image_id], size))
    return digests


def _initialize_weights(
    classifier: RelationClassifier, word_vectors: WordVectors, parent: RelationClassifier | None
) -> None:
    """Set the word vectors, and copy the weights of `parent`. A predicate that it lacks keeps a random output row."""
    weights = classifier.network.state_dict()  # shares the parameters' storage
    weights["word_vectors.table"].copy_(word_vectors.table)
    if parent is None:
        return
    parent_rows = {name: row for row, name in enumerate(parent.spec.predicates)}
    shared = {row: parent_rows[name] for row, name in enumerate(classifier.spec.predicates) if name in parent_rows}
    for name, weight in parent.network.state_dict().items():
        if name.startswith("output."):
            weights[name][list(shared)] = weight[list(shared.values())]
        else:
            weights[name].copy_(weight)
