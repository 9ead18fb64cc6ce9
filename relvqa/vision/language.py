"""A pretrained text encoder whose subword states are pooled into one state per word."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from relvqa.data.questions.words import find_word_spans
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_values
from relvqa.utils.packing import promote_to_float32
from relvqa.vision.pretrained import load_checkpoint, load_part, resolve_revision

_MAX_TOKENS = 512


class LanguageModel(nn.Module):
    """e_t = LayerNorm(mean of the last layer's states of the subword tokens of word t), without gain or bias.

    A word that the tokenizer drops, and an empty sentence, get the mean over all tokens of the sentence.

    Args:
        name: A Hugging Face name, or a directory. Of an encoder-decoder or of CLIP, only the text encoder is used.
        word_pattern: The regular expression that matches a word.
        max_words: The number of words at which a sentence is truncated.
        revision: The commit hash to load; by default the latest.

    Shapes: sentences with W words in total -> [W, channels]
    """

    def __init__(self, name: str, word_pattern: str, max_words: int, revision: str | None = None) -> None:
        super().__init__()
        self.revision = resolve_revision(name, revision)
        self.word_pattern = word_pattern
        self.max_words = max_words
        with torch.random.fork_rng(devices=[]):
            self.layers = _load_text_encoder(name, self.revision)
        self.tokenizer = _load_tokenizer(name, self.revision)
        self.channels: int = self.layers.config.hidden_size
        self.max_tokens = min(_MAX_TOKENS, self.tokenizer.model_max_length, _count_positions(self.layers))

    def hash_weights(self) -> str:
        """Return a digest of the weights and the tokenizer's vocabulary, independent of parameter names and order."""
        weights = sorted(hash_values(weight.detach().cpu().numpy()) for weight in self.layers.parameters())
        return hash_values(weights, sorted(self.tokenizer.get_vocab().items()))

    def forward(self, texts: Sequence[str]) -> tuple[Tensor, list[int]]:
        """Return the packed states, and the word count of each sentence."""
        sentences = [find_word_spans(text, self.word_pattern, self.max_words) for text in texts]
        texts = [text for text, _ in sentences]
        tokens = self.tokenizer(texts, truncation=True, max_length=self.max_tokens, return_offsets_mapping=True)
        # Padded here, since some tokenizers have no padding token, and some pad on the left.
        ids = [torch.tensor(row or [0]) for row in tokens["input_ids"]]
        spans = zip((word_spans for _, word_spans in sentences), tokens["offset_mapping"], strict=True)
        matrices = list(starmap(_build_pooling_matrix, spans))
        lengths = [len(matrix) for matrix in matrices]
        pooling = torch.zeros(len(ids), max(lengths), max(map(len, ids)))
        for target, matrix in zip(pooling, matrices, strict=True):
            target[: matrix.shape[0], : matrix.shape[1]] = matrix
        is_word = pooling.any(2).flatten()

        device = next(self.parameters()).device
        mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True).to(device)
        hidden = self.layers(input_ids=pad_sequence(ids, batch_first=True).to(device), attention_mask=mask)
        pooled = pooling.to(device) @ hidden.last_hidden_state
        states = promote_to_float32(pooled.flatten(0, 1).index_select(0, is_word.nonzero().squeeze(1).to(device)))
        return nn.functional.layer_norm(states, [self.channels]), lengths


def _load_tokenizer(name: str, revision: str | None) -> Any:
    """Return a tokenizer that reports character offsets. SigLIP's own class does not, but its tokenizer.json does."""
    errors = []
    for loader in ("AutoTokenizer", "PreTrainedTokenizerFast"):
        try:
            tokenizer = load_part(name, loader, revision)
        except InputError as error:
            errors.append(error)
            continue
        if tokenizer.is_fast and len(tokenizer) > len(tokenizer.all_special_tokens):
            return tokenizer
    detail = f" ({errors[0]})" if len(errors) == 2 else ""
    raise InputError(f"{name}: has no tokenizer that reports character offsets; it needs a tokenizer.json{detail}")


def _count_positions(layers: Any) -> int:
    """Return the maximum sequence length. RoBERTa and MPNet index their positions from `padding_idx` + 1."""
    table = getattr(getattr(layers, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    count = getattr(layers.config, "max_position_embeddings", None) or 0
    if count <= 0:  # relative positions
        return _MAX_TOKENS
    return count if padding_index is None else count - padding_index - 1


def _load_text_encoder(name: str, revision: str | None) -> Any:
    model, missing = load_checkpoint(name, "AutoModel", revision)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    elif hasattr(model, "text_model"):
        model = model.text_model
    elif hasattr(model, "pooler"):
        model.pooler = None  # it is unused, and many checkpoints lack it
    if not any(isinstance(module, nn.Embedding) for module in model.modules()) or model.main_input_name != "input_ids":
        raise InputError(f"{name}: expected a text model, got a {model.config.model_type} model")
    used_ids = set(map(id, model.parameters()))
    if missing_keys := [key for key, weight in missing.items() if id(weight) in used_ids]:
        raise InputError(f"{name}: its files lack the weights {format_list(missing_keys)}")
    return model.eval()


def _build_pooling_matrix(word_spans: list[tuple[int, int]], token_spans: list[tuple[int, int]]) -> Tensor:
    """Return the weight [words, tokens] of each token in each word, from character spans. Rows sum to 1."""
    word_starts, word_stops = np.array(word_spans or [(0, 0)]).T[:, :, None]
    token_starts, token_stops = np.array(token_spans or [(0, 0)]).T[:, None, :]
    overlaps = np.maximum(word_starts, token_starts) < np.minimum(word_stops, token_stops)
    overlaps[~overlaps.any(1)] = True
    return torch.from_numpy(overlaps / overlaps.sum(1, keepdims=True))
