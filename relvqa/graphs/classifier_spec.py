"""The settings of a relation classifier, as `classifier.json` stores them."""

from dataclasses import dataclass, field
from enum import IntEnum

FORMAT_VERSION = 3


class DigestAlgorithm(IntEnum):
    """How `ClassifierSpec.seen` identifies an image. Runs store these values."""

    ORDERED_REGIONS = 1  # the boxes in stored order, and the first region's features
    UNORDERED_REGIONS = 2  # independent of the order of the regions
    NAMED_BOXES = 3  # the names and boxes in any order, without the features


@dataclass
class NameSpec:
    """The settings that only a name-based classifier has."""

    words: list[str]  # the words and phrases that have vectors
    word_channels: int
    seen_ids: list[str] = field(default_factory=list)  # digests of the ids and sizes of its training images


@dataclass
class ClassifierSpec:
    predicates: list[str]
    region_channels: int  # 0 for a name-based classifier
    channels: int = 256
    aliases: dict[str, str] = field(default_factory=dict)  # spelling -> predicate
    feature_scale: float = 1.0
    threshold: float = 0.5
    max_edges: int = 8  # per subject
    min_iou: float = 0.5
    extractor: str | None = None
    seen: list[str] = field(default_factory=list)  # digests of the images whose annotations it was trained on
    union_channels: int = 0  # the width of the grid features pooled over union boxes; 0 for none
    max_image_edges: int | None = None
    names: NameSpec | None = None  # None for a feature-based classifier
    format_version: int = FORMAT_VERSION

    @property
    def digest_algorithm(self) -> DigestAlgorithm:
        if self.names is not None:
            return DigestAlgorithm.NAMED_BOXES
        return DigestAlgorithm.ORDERED_REGIONS if self.format_version == 1 else DigestAlgorithm.UNORDERED_REGIONS
