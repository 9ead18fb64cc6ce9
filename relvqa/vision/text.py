"""Embedding texts in the space of a detector or a backbone, for comparison with region features."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from relvqa.data.text_side import TextSpace
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import get_or_build_cache_entry, hash_values
from relvqa.vision.pretrained import hash_weight_files, load_model, load_part, read_model_type, resolve_revision

PROMPT = "a photo of a {}"
_BATCH_SIZE = 64


def embed_texts(space: TextSpace, texts: Sequence[str], prompt: str = PROMPT) -> Tensor:
    """Return float32 unit vectors [texts, space.channels] on the CPU, as `space.logits` takes them.

    The result is cached on disk, so repeating `texts` needs neither the model nor the `vision` extra.

    Args:
        space: The `detector` or `backbone` of a store's or a run's text side.
        texts: Words or phrases; an underscore counts as a space. With the prompt, each is truncated to 16 tokens for
            OWL-ViT and 64 for SigLIP.
        prompt: The template, with `{}` for the text. Pass `"{}"` for whole sentences.
    """
    if not texts:
        return torch.zeros(0, space.channels)
    sentences = [prompt.format(text.replace("_", " ")).lower() for text in texts]

    def write_vectors(target: Path) -> None:
        tower = _get_text_tower(space.model, space.weights, space.revision)
        batches = [tower(sentences[start : start + _BATCH_SIZE]) for start in range(0, len(sentences), _BATCH_SIZE)]
        save_file({"vectors": torch.cat(batches)}, target)

    path = get_or_build_cache_entry("texts.safetensors", (space.weights, sentences), write_vectors)
    with wrap_read_errors(path):
        return load_file(path)["vectors"]


class _TextTower:
    def __init__(self, name: str, weights: str, recorded_revision: str | None) -> None:
        revision = resolve_revision(name, recorded_revision)
        is_siglip = read_model_type(name, revision) == "siglip"
        with torch.random.fork_rng(devices=[]):  # a seeded run must not depend on the cache state
            if is_siglip:
                self.model = load_model(name, "AutoModel", revision)
            else:
                detector = load_model(name, "AutoModelForZeroShotObjectDetection", revision)
                self.model = getattr(detector, detector.config.model_type)
        if hash_values(hash_weight_files(name, revision)) != weights:
            raise InputError(f"{name} has other weights than those that computed the regions' features")
        del self.model.vision_model
        # SigLIP's own tokenizer class needs sentencepiece, and its tokenizer.json does not.
        self.tokenizer = load_part(name, "PreTrainedTokenizerFast" if is_siglip else "AutoTokenizer", revision)
        self.padding = "max_length" if is_siglip else "longest"  # SigLIP pools the last position

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, texts: list[str]) -> Tensor:
        length = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(texts, padding=self.padding, truncation=True, max_length=length, return_tensors="pt")
        vectors = self.model.get_text_features(input_ids=tokens["input_ids"], return_dict=True).pooler_output
        return torch.nn.functional.normalize(vectors, dim=-1)


_get_text_tower = lru_cache(maxsize=2)(_TextTower)
