"""Retrieval metrics for image-text matching, in both directions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa.utils.errors import InputError

_CHUNK_SIZE = 1024
_RECALL_K = 1, 5, 10


def compute_ranks(images: Tensor, sentences: Tensor, image_index: Tensor) -> tuple[Tensor, Tensor]:
    """The rank of each image's best caption, and of each caption's image. A tie counts against the model."""
    if not (images.isfinite().all() and sentences.isfinite().all()):
        raise InputError("the model's embeddings are not finite; if it is training, try a lower --lr")
    chunks = list(zip(sentences.split(_CHUNK_SIZE), image_index.unsqueeze(1).split(_CHUNK_SIZE), strict=True))
    best_scores = images.new_full((len(images),), -torch.inf)
    image_ranks = []
    for chunk, targets in chunks:
        scores = chunk @ images.T
        target_scores = scores.gather(1, targets)
        image_ranks.append((scores >= target_scores).sum(1))
        best_scores.scatter_reduce_(0, targets[:, 0], target_scores[:, 0], "amax")
    caption_ranks = image_index.new_ones(len(images))
    for chunk, targets in chunks:
        caption_ranks += ((chunk @ images.T).scatter_(1, targets, -torch.inf) >= best_scores).sum(0)
    return caption_ranks, torch.cat(image_ranks)


def compute_recall(images: Tensor, sentences: Tensor, image_index: Tensor) -> dict[str, Any]:
    """Recall at 1, 5 and 10 as percentages, and the median rank, among all of a split's images and captions."""
    ranks = [rank.cpu().numpy() for rank in compute_ranks(images, sentences, image_index)]
    recalls = np.array([[100 * np.mean(rank <= k) for k in _RECALL_K] for rank in ranks])
    scores = {"mean_recall": round(float(recalls.mean()), 2), "images": len(images), "captions": len(sentences)}
    return scores | {
        name: {f"recall_at_{k}": round(value, 2) for k, value in zip(_RECALL_K, row, strict=True)}
        | {"median_rank": float(np.median(rank))}
        for name, row, rank in zip(("image_to_text", "text_to_image"), recalls.tolist(), ranks, strict=True)
    }
