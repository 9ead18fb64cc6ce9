"""The image inputs of a batch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from relvqa.data.batching.lexicon import Lexicon
from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.regions.regions import Regions
from relvqa.utils.ragged import compute_offsets


@dataclass
class ImageSource:
    """The sources of a batch's nodes and edges.

    Args:
        grid: The grid features, for a model that reads them in addition to `regions`.
        resident: The feature matrices that are kept on `device`. All splits share this dictionary.
        lexicon: For a model that compares words with the regions.
    """

    regions: Regions
    graph: CompositeEdgeSource
    grid: Regions | None = None
    feature_scale: float = 1.0
    device: torch.device = torch.device("cpu")
    resident: dict[Regions, Tensor] = field(default_factory=dict)
    lexicon: Lexicon | None = None

    @property
    def channels(self) -> int:
        """The width of the features that the model reads."""
        return self.regions.channels if self.lexicon is None or self.lexicon.reads_features else 0

    def read_features(self, images: np.ndarray) -> np.ndarray:
        if not self.channels:
            return np.zeros((self.regions.counts[images].sum(), 0), np.float32)
        return self.regions.read_features(images)

    def keep_on_device(self, dtype: torch.dtype) -> None:
        regions = self.regions
        offsets = compute_offsets(regions.counts)
        features = torch.empty(int(offsets[-1]), self.channels, dtype=dtype, device=self.device)
        for images in regions.split_chunks():
            part = torch.from_numpy(self.read_features(images)).to(self.device)
            features[offsets[images[0]] : offsets[images[-1] + 1]] = part * self.feature_scale
        self.resident[regions] = features
