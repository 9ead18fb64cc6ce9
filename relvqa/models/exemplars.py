"""A searchable memory of training examples, for differential attention."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.data.loading.loader import BatchLoader
from relvqa.models.regions import compute_centers
from relvqa.nn.axes import FROM_DATA, Axes
from relvqa.utils.boxes import cell_centers
from relvqa.utils.packing import promote_to_float32

_OPPOSING_START = 0.38  # the relative rank where the paper's 20th cluster of 50 begins
_BATCH_SIZE = 128
_PRIME = 1_000_003


class ExemplarBank(nn.Module):
    """Training (image, question) pairs as embeddings, with their images' features and never their answers.

    Maps are compared cell by cell, so an image is stored as the region nearest to each cell of a small grid.
    The bank is saved with the weights: a trained run does not need its training data.

    Args:
        size: The number of pairs.
        key_channels: The width of their embeddings.
        region_channels: The width of a region's features.
        side: The grid's number of cells per side.
    """

    keys: Tensor
    images: Tensor
    features: Tensor

    def __init__(self, size: int, key_channels: int, region_channels: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("keys", torch.zeros(size, key_channels))
        self.register_buffer("images", torch.zeros(size, dtype=torch.long))
        self.register_buffer("features", torch.zeros(size, side**2, region_channels, dtype=torch.bfloat16))

    def named_axes(self) -> Axes:
        return {name: FROM_DATA for name, _ in self.named_buffers()}

    @torch.no_grad()
    def load_examples(self, train: BatchLoader, embed: Callable[[Batch], Tensor]) -> None:
        """Store a fixed random sample of `train`, with its current embeddings from `embed`."""
        rows = np.resize(np.random.default_rng(0).permutation(len(train)), len(self.keys))
        for start in range(0, len(rows), _BATCH_SIZE):
            batch_rows = rows[start : start + _BATCH_SIZE]
            batch, _ = train.load_batch(batch_rows)
            # Features may be kept on a GPU in bf16, and there is no autocast here.
            batch = replace(batch, features=batch.features.to(self.keys.dtype))
            assert batch.image is not None
            slots = slice(start, start + len(batch_rows))
            self.keys[slots] = embed(batch)[: len(batch_rows)]
            self.images[slots] = batch.image[: len(batch_rows)]
            self.features[slots] = self._sample_grid(batch)[: len(batch_rows)]

    def _sample_grid(self, batch: Batch) -> Tensor:
        """[B, cells, C]: the features of the region nearest to each cell."""
        regions = batch.regions
        cells = torch.arange(self.side**2, device=self.keys.device)
        distances = torch.cdist(compute_centers(batch), cell_centers(cells, torch.full_like(cells, len(cells))))
        nearest = regions.to_dense(distances, torch.inf).argmin(1)
        first_rows = regions.counts.cumsum(0) - regions.counts
        return batch.x[first_rows.unsqueeze(1) + nearest]

    def find_exemplars(self, embedded: Tensor, image: Tensor | None, count: int, random: bool = False) -> Tensor:
        """[2 * count, B]: the indices of the supporting exemplars, then the opposing ones. `image` is excluded."""
        with torch.autocast(embedded.device.type, enabled=False):
            similarity = promote_to_float32(embedded.detach()) @ nn.functional.normalize(self.keys).T
        if random:  # seeded by the image id, so that predictions are reproducible
            seed = 1 if image is None else image.unsqueeze(1)
            draw = seed * torch.arange(1, len(self.keys) + 1, device=embedded.device) % _PRIME
            similarity = draw.to(similarity.dtype).expand_as(similarity)
        if image is not None:
            similarity = similarity.masked_fill(image.unsqueeze(1) == self.images, -torch.inf)
        opposing_start = int(_OPPOSING_START * len(self.keys))
        ranked = similarity.topk(opposing_start + count).indices
        return torch.cat([ranked[:, :count], ranked[:, opposing_start:]], dim=1).T

    def gather_features(self, exemplars: Tensor, batch: Batch) -> Tensor:
        """[exemplars, N, C]: each exemplar's features at the position of each region of `batch`."""
        column, row = (compute_centers(batch) * self.side).long().clamp(max=self.side - 1).unbind(1)
        index = exemplars.index_select(1, batch.regions.batch) * self.side**2 + row * self.side + column
        return nn.functional.embedding(index, self.features.flatten(0, 1)).to(batch.features.dtype)
