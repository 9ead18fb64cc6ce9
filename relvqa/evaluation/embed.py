"""Embedding images and sentences independently with a matching model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relvqa.config import Precision
from relvqa.data.loading.loader import BatchLoader
from relvqa.models import Matcher
from relvqa.utils.console import track_progress
from relvqa.utils.devices import create_autocast
from relvqa.utils.packing import Segments, Sequences, map_tensors
from relvqa.utils.ragged import compute_offsets

_BATCH_SIZE = 256


@torch.no_grad()
def embed_images(model: Matcher, loader: BatchLoader, rows: np.ndarray, precision: Precision) -> Tensor:
    """Return the embeddings [rows, channels] of the images of `rows`."""
    plan = np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
    with create_autocast(precision, loader.source.device):
        batches = track_progress(loader.iterate_batches(plan), "Embedding images", len(plan))
        return torch.cat([model.eval().embed_images(batch).float() for batch, _ in batches])


@torch.no_grad()
def embed_sentences(
    model: Matcher, texts: Sequence[str], tokens: np.ndarray, lengths: np.ndarray, precision: Precision
) -> Tensor:
    model.eval()
    device = next(model.parameters()).device
    bounds = compute_offsets(lengths)
    parts = []
    for start in range(0, len(lengths), _BATCH_SIZE):
        stop = min(start + _BATCH_SIZE, len(lengths))
        batch_tokens = torch.from_numpy(tokens[bounds[start] : bounds[stop]]).to(device)
        sequences = Sequences.from_segments(Segments.from_counts(lengths[start:stop]))
        sequences = map_tensors(sequences, lambda tensor: tensor.to(device))
        with create_autocast(precision, device):
            if model.pretrained_text is not None:
                sequences = model.pretrained_text(texts[start:stop], sequences)
            parts.append(model.embed_sentences(batch_tokens, sequences).float())
    return torch.cat(parts)


def embed_split(model: Matcher, loader: BatchLoader, precision: Precision) -> tuple[Tensor, Tensor, Tensor]:
    """Return the embeddings of the distinct images, those of the sentences, and each sentence's image index."""
    _, first_rows, image_indices = np.unique(loader.images, return_index=True, return_inverse=True)
    images = embed_images(model, loader, first_rows, precision)
    texts = loader.questions.texts.to_list()
    sentences = embed_sentences(model, texts, loader.encoded.tokens, loader.encoded.lengths, precision)
    return images, sentences, torch.from_numpy(image_indices).to(images.device)
