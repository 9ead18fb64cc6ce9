"""Training a feature-based classifier on annotations that are matched to regions."""

from collections.abc import Container

import numpy as np
import torch

from relvqa.config import RelationConfig
from relvqa.data.regions.regions import Regions
from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.graphs.predicates import is_lateral, load_predicates
from relvqa.relations.annotations import match_annotations
from relvqa.relations.files import AnnotationFiles
from relvqa.relations.fit import FitOptions, fit_classifier, select_predicates
from relvqa.utils.errors import InputError

_OPTIONS = FitOptions(lr=3e-3, weight_decay=0.1, images_per_step=32)


def fit_feature_classifier(
    files: AnnotationFiles, regions: Regions, config: RelationConfig, device: torch.device, excluded_ids: Container[str]
) -> RelationClassifier:
    if config.init or config.text_encoder:
        raise InputError(f"{'--init' if config.init else '--text-encoder'} needs --inputs names")
    if config.union and regions.grid_shape is None:
        raise InputError(f"{regions.origin}: --union needs a grid stored with the regions, as `relvqa extract` writes")
    aliases = load_predicates(config.predicates) if config.predicates else {}
    keep_lateral = files.scenes is None or any(map(is_lateral, aliases))  # 89% of GQA's edges are lateral
    triples = match_annotations(files, regions, config.min_iou, keep_lateral, excluded_ids)
    aliases = aliases or select_predicates(files, triples, config.max_predicates)
    spec = ClassifierSpec(
        predicates=list(dict.fromkeys(aliases.values())),
        region_channels=regions.channels,
        channels=config.channels,
        aliases=aliases,
        feature_scale=regions.compute_unit_scale(np.array(sorted(triples))),
        max_edges=config.max_edges,
        max_image_edges=config.max_image_edges,
        min_iou=config.min_iou,
        extractor=regions.extractor,
        union_channels=regions.grid_shape[2] if config.union is not False and regions.grid_shape else 0,
    )
    return fit_classifier(spec, regions, triples, config, _OPTIONS, device)
