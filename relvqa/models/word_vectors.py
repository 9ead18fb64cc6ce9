"""Initializing embeddings and output layers from pretrained vectors."""

import torch
from torch import Tensor, nn

from relvqa.data.initialization import InitializationData
from relvqa.nn import WordEmbedding
from relvqa.utils.errors import InputError


def load_word_vectors(model: nn.Module, vectors: Tensor, data: InitializationData) -> None:
    """Load `vectors` [words, width] into every `WordEmbedding` of `model`."""
    name = type(model).__name__
    embeddings = [module for module in model.modules() if isinstance(module, WordEmbedding)]
    if not embeddings:
        raise InputError(f"--glove: {name} has no relvqa.nn.WordEmbedding to load the vectors into")
    width = vectors.shape[1]
    for embedding in embeddings:
        if embedding.channels != width:
            raise InputError(
                f"--glove: the vectors are {width} wide, and {name}'s WordEmbedding {embedding.channels}. "
                f"Make it {width} wide, or take its width from an option named word_channels, which --glove sets"
            )
        embedding.load_pretrained(vectors, data.compute_cooccurrence_means() if embedding.second == "tfidf" else None)


@torch.no_grad()
def copy_nonzero_rows(weight: Tensor, vectors: Tensor) -> None:
    """Copy `vectors` into `weight`. A row whose vector is zero keeps its random initialization."""
    weight.copy_(torch.where(vectors.any(1, keepdim=True), vectors, weight))
