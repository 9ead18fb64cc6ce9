"""An extractor's settings: their defaults, and how a store records them."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from relvqa.config import ExtractorConfig
from relvqa.data.image import MAX_REGIONS
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.options import require_positive
from relvqa.vision.detectors import get_square_size
from relvqa.vision.pretrained import load_part, read_model_type

OPEN_DETECTORS = ("owlvit", "owlv2")
TEXT_BACKBONES = ("siglip", "clip")
_OPEN_PAIR = {"detector": "google/owlvit-base-patch32", "backbone": "google/siglip-base-patch16-224"}
_FIXED_PAIR = {"detector": "facebook/detr-resnet-50", "backbone": "facebook/dinov2-small"}
_MAX_INPUT_SIZE = 2048


@dataclass(frozen=True, kw_only=True)
class ExtractorSettings:
    """An `ExtractorConfig` with every field resolved. Stores record the fields in this order."""

    detector: str
    backbone: str
    threshold: float
    max_regions: int
    detector_size: int
    backbone_size: int
    grid: int
    detector_revision: str | None = None  # commit hashes on Hugging Face
    backbone_revision: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "max_regions", "detector_size", "backbone_size", "grid")
        if not 0 <= self.threshold < 1:
            raise InputError(f"--threshold must be at least 0 and below 1, got {self.threshold}")
        if self.grid**2 > MAX_REGIONS or max(self.detector_size, self.backbone_size) > _MAX_INPUT_SIZE:
            raise InputError(
                f"--grid must be at most {int(MAX_REGIONS**0.5)}, and --detector-size and --backbone-size at most "
                f"{_MAX_INPUT_SIZE}, got {self.grid}, {self.detector_size} and {self.backbone_size}"
            )


def parse_recorded_settings(identity: str, owner: object) -> tuple[ExtractorSettings, str]:
    """Return the settings and the digest of the weights in `identity`, which the store or run `owner` records."""
    with wrap_read_errors(f"{owner}'s extractor"):
        record = json.loads(identity)
        values = {field.name: record[field.name] for field in fields(ExtractorSettings) if field.name in record}
        return ExtractorSettings(**values), record["weights"]


def choose_settings(config: ExtractorConfig, recorded: ExtractorSettings | None = None) -> ExtractorSettings:
    """Fill the unset fields of `config` from `recorded`, or else from the defaults of its networks."""
    overrides = {name: value for name, value in asdict(config).items() if value is not None}
    for role in ("detector", "backbone"):
        if role in overrides and Path(overrides[role]).is_dir():
            overrides[role] = str(Path(overrides[role]).resolve())
        if recorded and role in overrides and overrides[role] != getattr(recorded, role):
            overrides[f"{role}_revision"] = None
    defaults = asdict(recorded) if recorded else _choose_defaults(overrides.get("detector"), overrides.get("backbone"))
    return ExtractorSettings(**defaults | overrides)


def _choose_defaults(detector: str | None, backbone: str | None) -> dict[str, Any]:
    """If only one network is set, the other defaults to the model that likewise has, or lacks, a text side."""
    if detector is None:
        is_open = backbone is None or read_model_type(backbone) in TEXT_BACKBONES
    else:
        is_open = read_model_type(detector) in OPEN_DETECTORS
    pair = _OPEN_PAIR if is_open else _FIXED_PAIR
    detector = detector or pair["detector"]
    backbone = backbone or pair["backbone"]
    return {
        "detector": detector,
        "backbone": backbone,
        "threshold": 0.0 if is_open else 0.5,
        "max_regions": 40 if is_open else 100,
        "detector_size": _get_native_size(detector) if is_open else _get_detector_size(detector),
        "backbone_size": _get_backbone_size(backbone),
        "grid": 8,
    }


def _get_detector_size(name: str) -> int:
    return get_square_size(load_part(name, "AutoImageProcessor")) or 600


def _get_backbone_size(name: str) -> int:
    """Return the native size of an image-text model or a timm model, and 224 for any other."""
    if read_model_type(name) in TEXT_BACKBONES:
        return _get_native_size(name)
    timm_config = getattr(load_part(name, "AutoConfig"), "pretrained_cfg", None) or {}
    return timm_config["input_size"][-1] if "input_size" in timm_config else 224


def _get_native_size(name: str) -> int:
    return load_part(name, "AutoConfig").vision_config.image_size
