"""A pretrained detector for boxes and names, and a pretrained backbone for their features."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from relvqa.data.store import Image, to_mirrored_id
from relvqa.data.text_side import TextSide, TextSpace
from relvqa.utils.boxes import cell_boxes
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_values
from relvqa.vision.backbones import Backbone, ClipBackbone, MaeBackbone, SiglipBackbone
from relvqa.vision.detectors import Detections, FixedClassDetector, OpenVocabularyDetector
from relvqa.vision.photos import PhotoSource, open_photo
from relvqa.vision.pretrained import read_model_type, require_model_directory, resolve_revision
from relvqa.vision.settings import OPEN_DETECTORS, ExtractorSettings

_BACKBONES = {"siglip": SiglipBackbone, "clip": ClipBackbone, "vit_mae": MaeBackbone}


@dataclass
class Photo:
    """A photo, resized for the detector and for the backbone."""

    id: str
    size: tuple[int, int]
    for_detector: np.ndarray  # [height, width, 3]
    for_backbone: np.ndarray


class Extractor:
    """Computes regions and a grid by running the detector and the backbone once on the whole photo.

    A grid cell's features are the mean of the backbone's feature map in the cell. A region's features are the mean in
    its box, then its columns in the backbone's text space and in the detector's, for each network that has one.
    """

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        require_model_directory(settings.detector, "--detector")
        require_model_directory(settings.backbone, "--backbone")
        detector_revision = resolve_revision(settings.detector, settings.detector_revision)
        backbone_revision = resolve_revision(settings.backbone, settings.backbone_revision)
        self.settings = replace(settings, detector_revision=detector_revision, backbone_revision=backbone_revision)
        is_open = read_model_type(settings.detector, detector_revision) in OPEN_DETECTORS
        detector_class = OpenVocabularyDetector if is_open else FixedClassDetector
        backbone_type = read_model_type(settings.backbone, backbone_revision)
        if backbone_type == "siglip2":
            raise InputError(
                f"{settings.backbone}: SigLIP 2 NaFlex is not supported; use a checkpoint of fixed resolution, "
                "such as --backbone google/siglip2-base-patch16-224"
            )
        backbone_class = _BACKBONES.get(backbone_type, Backbone)
        self.backbone = backbone_class(settings.backbone, device, settings.backbone_size, backbone_revision)
        self.backbone.validate_feature_map()
        self.detector = detector_class(settings.detector, device, settings.detector_size, detector_revision)
        self.weights = hash_values(self.detector.fingerprint, self.backbone.hashes)
        networks = {"detector": self.detector, "backbone": self.backbone}
        self.preprocessing = {role: network.extra_steps for role, network in networks.items() if network.extra_steps}

    def format_identity(self) -> str:
        """Return the JSON that stores and runs record, which suffices to reproduce the features and embed texts."""
        record = asdict(self.settings, dict_factory=_omit_missing_revisions) | {"weights": self.weights}
        if self.preprocessing:
            record["preprocessing"] = self.preprocessing
        if self.detector.text_channels or self.backbone.text_channels:
            record["text_side"] = asdict(self._describe_text_side(), dict_factory=_omit_missing_revisions)
        return json.dumps(record)

    def require_same_features(self, identity: str, owner: object) -> None:
        """Raise `InputError` if the weights or the preprocessing differ from `identity`. Paths may differ."""
        record = json.loads(identity)
        names = f"{self.settings.detector} and {self.settings.backbone}"
        if self.weights != record["weights"]:
            raise InputError(f"{names} have other weights than those that computed the features of {owner}")
        if self.preprocessing != record.get("preprocessing", {}):
            raise InputError(
                f"the features of {owner} were extracted with other preprocessing than {names} require; "
                "run `relvqa extract` with a new --out, and train again"
            )

    @torch.inference_mode()
    def _describe_text_side(self) -> TextSide:
        blank = np.zeros((self.backbone.size, self.backbone.size, 3), np.uint8)
        start = self.backbone([blank]).shape[-1]  # configs do not agree on a name for the map's width
        self.backbone.seconds = 0.0  # excludes this call from the reported time
        spaces = {}
        for role, network in (("backbone", self.backbone), ("detector", self.detector)):
            if network.text_channels:
                weights = hash_values(network.hashes)
                spaces[role] = TextSpace(network.name, weights, start, network.text_channels, network.revision)
                start = spaces[role].stop
        return TextSide(**spaces)

    @property
    def network_seconds(self) -> float:
        return self.detector.seconds + self.backbone.seconds

    def open(self, image_id: str, path: PhotoSource) -> Photo:
        side = self.backbone.size
        photo, size = open_photo(path, max(self.detector.size, side))
        for_detector = self.detector.resize_photo(photo, size)
        for_backbone = photo.resize((side, side), Resampling.BICUBIC)
        return Photo(image_id, size, np.asarray(for_detector), np.asarray(for_backbone))

    @torch.inference_mode()
    def __call__(self, photos: list[Photo], mirror: bool = False) -> list[Image]:
        """`photos` must share the shape of `for_detector`. With `mirror`, their mirror images are appended."""
        inputs = [photo.for_detector for photo in photos]
        detections = self.detector(inputs, self.settings.threshold, self.settings.max_regions - 1)
        if mirror:
            photos = photos + [_mirror_photo(photo) for photo in photos]
            detections += [item.flip_horizontally() for item in detections]
        feature_maps = self.backbone([photo.for_backbone for photo in photos])
        return [self._build_image(*parts) for parts in zip(photos, detections, feature_maps, strict=True)]

    def _build_image(self, photo: Photo, detections: Detections, feature_map: Tensor) -> Image:
        pooled = self.backbone.pool_boxes(feature_map, detections.boxes)
        embedded = self.backbone.embed_boxes(feature_map, detections.boxes)
        side = self.settings.grid
        grid = self.backbone.pool_boxes(feature_map, cell_boxes(side).to(feature_map.device)).view(side, side, -1)
        return Image(
            photo.id,
            features=torch.cat([pooled, embedded, detections.features], dim=1).cpu().numpy(),
            boxes=detections.boxes.cpu().numpy() * np.tile(photo.size, 2),
            size=photo.size,
            names=detections.names,
            grid=grid.cpu().numpy(),
        )


def _omit_missing_revisions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in pairs if value is not None or not key.endswith("revision")}


def _mirror_photo(photo: Photo) -> Photo:
    return Photo(to_mirrored_id(photo.id), photo.size, photo.for_detector[:, ::-1], photo.for_backbone[:, ::-1])
