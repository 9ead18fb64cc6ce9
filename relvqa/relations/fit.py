"""The training loop of a relation classifier, and the calibration of its threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data

from relvqa.config import RelationConfig
from relvqa.data.edges.base import MAX_LABELS
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.base import get_node_image_sizes
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.graphs.predicates import read_aliases, select_frequent_predicates
from relvqa.models.recipe import Recipe
from relvqa.relations.annotations import Annotations, Triples, get_edge_types
from relvqa.relations.files import AnnotationFiles
from relvqa.relations.leakage import hash_annotated_images
from relvqa.utils.console import log_message, track_progress
from relvqa.utils.errors import InputError
from relvqa.utils.files import read_text
from relvqa.utils.options import require_positive

_MIN_CALIBRATION_RECALL = 0.9
_MAX_CALIBRATION_IMAGES = 2000


@dataclass
class FitOptions:
    """The settings that depend on the kind of classifier."""

    lr: float
    weight_decay: float
    images_per_step: int
    mirror: bool = False  # flip every other batch horizontally
    initialize: Callable[[RelationClassifier], None] | None = None


def validate_config(config: RelationConfig) -> None:
    names = "max_predicates", "channels", "epochs", "negatives", "min_iou", "max_edges", "max_image_edges"
    require_positive(config, *names)
    for name, value in (("--min-iou", config.min_iou), ("--threshold", config.threshold)):
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} must lie between 0 and 1, not {value}")
    if config.predicates and config.max_predicates != RelationConfig().max_predicates:
        raise InputError("--predicates lists the predicates, so it does not go with --max-predicates")


def select_predicates(files: AnnotationFiles, triples: Triples, max_count: int) -> dict[str, str]:
    """Return alias -> predicate for the most frequent predicates, merged by relationship_alias.txt if it exists."""
    alias_file = files.file_index.find_one(r"relationship_alias\.txt")
    synonyms = read_aliases(read_text(alias_file), alias_file, strict=False) if alias_file else {}
    return select_frequent_predicates((name for rows in triples.values() for _, name, _ in rows), max_count, synonyms)


def fit_classifier(
    spec: ClassifierSpec,
    regions: Regions,
    triples: Triples,
    config: RelationConfig,
    options: FitOptions,
    device: torch.device,
) -> RelationClassifier:
    """Train a classifier on `triples`. This sets `spec.threshold`, and adds the images to `spec.seen`."""
    if len(spec.predicates) >= MAX_LABELS:
        raise InputError(f"{len(spec.predicates)} predicates are more than the limit, {MAX_LABELS - 1}")
    annotations = Annotations(triples, regions, spec, get_edge_types(spec), device)
    spec.seen = sorted({*spec.seen, *hash_annotated_images(regions, annotations.images, spec.digest_algorithm)})
    if not (matched_count := sum(map(len, annotations.matched.values()))):
        raise InputError(f"no triple with a listed predicate matches regions of {regions.origin}")
    log_message(
        f"Training the relation classifier on {len(triples):,} images and {len(spec.predicates)} predicates; "
        f"{matched_count:,} of {sum(map(len, annotations.rows.values())):,} relations match regions"
    )

    generator = np.random.default_rng(config.seed)
    usable = [image for image in annotations.images.tolist() if len(annotations.matched[image])]
    images = generator.permutation(usable)
    calibration_count = min(_MAX_CALIBRATION_IMAGES, len(images) // 20) if config.threshold is None else 0
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(config.seed)
        classifier = RelationClassifier(spec)
        if options.initialize is not None:
            options.initialize(classifier)
        _train_classifier(classifier.to(device), annotations, images[calibration_count:], config, options, generator)
    classifier.eval()
    images = images[:calibration_count] if calibration_count else images
    spec.threshold = _find_threshold(classifier, annotations, images) if config.threshold is None else config.threshold
    return classifier.cpu()


def _train_classifier(
    classifier: RelationClassifier,
    annotations: Annotations,
    images: np.ndarray,
    config: RelationConfig,
    options: FitOptions,
    generator: np.random.Generator,
) -> None:
    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=options.weight_decay, fused=True)
    schedule = Recipe(lr=options.lr, schedule="cosine")
    epoch_steps = math.ceil(len(images) / options.images_per_step)
    plan = [part for _ in range(config.epochs) for part in np.array_split(generator.permutation(images), epoch_steps)]
    for step, part in enumerate(track_progress(plan, "Relation classifier")):
        examples = annotations.build_examples(part)
        if options.mirror and step % 2:
            _mirror_boxes(examples.data)
        unrelated = (examples.pairs[0] != examples.pairs[1]).index_fill(0, examples.annotated, False).nonzero()[:, 0]
        negatives = unrelated[torch.randperm(len(unrelated))[: math.ceil(config.negatives * len(examples.annotated))]]
        pairs = examples.pairs[:, torch.cat([examples.annotated, negatives])]
        edge_type = torch.cat([examples.predicate, torch.zeros_like(negatives)])
        loss = classifier.network.compute_loss(examples.data, pairs, edge_type)
        optimizer.param_groups[0]["lr"] = schedule.compute_lr(step, epoch_steps, len(plan))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _mirror_boxes(data: Data) -> None:
    data.box[:, [0, 2]] = get_node_image_sizes(data)[:, :1] - data.box[:, [2, 0]]


def _find_threshold(classifier: RelationClassifier, annotations: Annotations, images: np.ndarray) -> float:
    """Return the threshold that gives `images` as many edges as annotated pairs, lowered if necessary to reach
    `_MIN_CALIBRATION_RECALL`: the annotations cover only some of an image's relations."""
    scores = []
    annotated_scores = []
    for examples in annotations.iterate_examples(images):
        scores.append(classifier.score_pairs(examples.data, *examples.pairs))
        annotated_scores.append(scores[-1][examples.annotated.unique()])
    ranked = torch.cat(scores).sort(descending=True).values
    annotated = torch.cat(annotated_scores)
    equal_count_threshold = ranked[len(annotated) - 1 : len(annotated) + 1].mean()
    return float(min(equal_count_threshold, annotated.quantile(1 - _MIN_CALIBRATION_RECALL)))
