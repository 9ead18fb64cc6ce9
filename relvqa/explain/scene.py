"""An image's regions and edges as plain data, and their display names in figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from relvqa.graphs import SpatialGraph
from relvqa.vision.photos import PhotoSource, open_photo

_MAX_PHOTO_SIDE = 1000  # pixels
# A sector is the direction from the subject to the object, clockwise from the right. Figures give the subject's
# position instead, so that "subject, label, object" is a sentence. Two sectors share a label, since a finer one
# such as "left of and below" would be false for horizontally aligned boxes.
_DIRECTIONS = "left of", "above", "above", "right of", "right of", "below", "below", "left of"
_DISPLAY_LABELS = dict(zip(SpatialGraph.labels[-len(_DIRECTIONS) :], _DIRECTIONS, strict=True))


def format_label(label: str) -> str:
    return _DISPLAY_LABELS.get(label, label)


class Edge(NamedTuple):
    subject: int
    target: int
    label: str = ""
    strength: float = 1.0  # from 0 to 1
    effect: float | None = None  # on the logit margin of an answer


def list_endpoints(edges: Sequence[Edge]) -> list[int]:
    """Return the distinct regions of `edges`, in order of appearance."""
    return list(dict.fromkeys(region for edge in edges for region in (edge.subject, edge.target)))


@dataclass
class Scene:
    boxes: np.ndarray  # [N, 4]
    size: tuple[float, float]
    names: Sequence[str] | None = None
    photo: PhotoSource | None = None
    is_grid: bool = False

    def format_name(self, region: int) -> str:
        """The name includes the index, which distinguishes regions of one class."""
        if self.names:
            return f"#{region} {self.names[region]}"
        return f"cell #{region}" if self.is_grid else f"region #{region}"

    @cached_property
    def image(self) -> Image.Image | None:
        """The photo, downscaled for a figure."""
        if self.photo is None:
            return None
        image, _ = open_photo(self.photo, _MAX_PHOTO_SIDE)
        image.thumbnail((_MAX_PHOTO_SIDE, _MAX_PHOTO_SIDE))
        return image

    def scale_boxes(self, size: tuple[int, int]) -> np.ndarray:
        """Return integer boxes [N, 4] on an image of `size`. Each covers at least one pixel."""
        scaled = (self.boxes * np.tile(np.divide(size, self.size), 2)).round().astype(int)
        low = scaled[:, :2].clip(0, np.subtract(size, 1))
        return np.hstack([low, scaled[:, 2:].clip(low + 1, size)])
