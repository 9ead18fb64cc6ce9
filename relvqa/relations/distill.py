"""Distilling a pretrained text model into the word vectors that a name-based classifier stores."""

from collections.abc import Iterable

import torch
from torch import Tensor

from relvqa.graphs.word_vectors import WordVectors, normalize_name
from relvqa.utils.console import track_progress
from relvqa.vision.nouns import NOUNS
from relvqa.vision.pretrained import load_model, load_part, resolve_revision

_CHANNELS = 128
_BATCH_SIZE = 512
_MIN_WORD_LENGTH = 3


def distill_word_vectors(model_name: str, names: Iterable[str]) -> WordVectors:
    """Embed `names`, the nouns of `relvqa extract` and the whole words in the vocabulary of the model `model_name`.

    The vectors are projected on the principal components of the first two, which are all names of objects.
    """
    revision = resolve_revision(model_name)
    tokenizer = load_part(model_name, "AutoTokenizer", revision)
    model = load_model(model_name, "AutoModel", revision)
    object_names = {normalize_name(name) for name in (*names, *NOUNS)} - {""}
    tokens = (token for token in tokenizer.get_vocab() if token.isascii() and token.isalpha())
    words = sorted(object_names | {token.lower() for token in tokens if len(token) >= _MIN_WORD_LENGTH})

    @torch.no_grad()
    def embed_words(batch: list[str]) -> Tensor:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        state_sum = (model(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(2)).sum(1)
        return torch.nn.functional.normalize(state_sum, dim=1)

    words.sort(key=lambda word: len(tokenizer.tokenize(word)))  # minimizes the padding
    starts = track_progress(range(0, len(words), _BATCH_SIZE), "Embedding words")
    vectors = torch.cat([embed_words(words[start : start + _BATCH_SIZE]) for start in starts])
    object_mask = torch.tensor([word in object_names for word in words])
    vectors = vectors - vectors[object_mask].mean(0)
    components = torch.linalg.svd(vectors[object_mask], full_matrices=False).Vh[:_CHANNELS]
    return WordVectors.from_float(words, vectors @ components.T)
