"""`--text-encoder`: a pretrained text model as part of any VQA model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from relvqa.data.batching.batch import Batch
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.nn import Recurrent, WordEmbedding
from relvqa.nn.text.projected import EncodedSequences, ProjectedWords, SentenceContext
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError
from relvqa.utils.files import get_or_build_cache_entry, map_array
from relvqa.utils.packing import Sequences
from relvqa.vision.language import LanguageModel
from relvqa.vision.pretrained import require_model_directory

_BATCH_SIZE = 128
_MIN_CACHED_TEXTS = 8  # fewer texts come from interactive use, and are fast to encode again


@dataclass(frozen=True)
class EncoderSpec:
    """The stored description from which a run rebuilds its text encoder."""

    name: str  # of a Hugging Face model, or of a directory
    tuned: bool  # whether it is fine-tuned
    word_pattern: str
    max_words: int
    weights: str | None = None  # the digest that the pretrained weights must have
    revision: str | None = None  # the commit hash on Hugging Face

    @classmethod
    def from_name(cls, name: str | Path, tuned: bool, vocabulary: Vocabulary) -> Self:
        return cls(locate_encoder(name), tuned, vocabulary.word_pattern, vocabulary.max_words)

    def inherit_revision(self, recorded: "EncoderSpec | None") -> Self:
        """Use the revision of `recorded` if that names the same model, and otherwise the latest."""
        return replace(self, revision=recorded.revision if recorded and recorded.name == self.name else None)

    def load(self) -> tuple[LanguageModel, str]:
        """Load the pretrained model. Returns it with the digest of its weights."""
        require_model_directory(self.name, "--text-encoder")
        model = LanguageModel(self.name, self.word_pattern, self.max_words, self.revision).eval()
        weights = model.hash_weights()
        if self.weights not in (None, weights):
            raise InputError(
                f"{self.name}: has other weights or word pieces than the text encoder that the run was trained with; "
                "name that one with --text-encoder"
            )
        return model, weights


def locate_encoder(name: str | Path) -> str:
    """The absolute path of `name` if it is a directory. Otherwise `name`, as a Hugging Face model id."""
    directory = Path(name).expanduser()
    return str(directory.resolve()) if directory.is_dir() else str(name)


class TextEncoder(nn.Module):
    """Computes a contextual state for each word of a text.

    A fine-tuned encoder is the submodule `tuned`, which is trained and saved with the model. A frozen encoder is not in
    the `state_dict`: it encodes each distinct text once, in float32, and later calls look the states up.
    """

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        model, weights = spec.load()
        self.spec = replace(spec, weights=weights, revision=model.revision)
        self.channels = model.channels
        self.tuned = model if spec.tuned else None
        self._frozen = [] if spec.tuned else [model]  # a list keeps it from being registered as a submodule
        self._states: dict[str, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Without the frozen model and its states, which a copy loads when it needs them."""
        return super().__getstate__() | {"_frozen": [], "_states": {}}

    def replace_word_layers(self, model: nn.Module, readers: list[nn.Module], isolated_word_count: int) -> None:
        """Replace each `WordEmbedding` in `model`, and each `Recurrent` in `readers`, by a layer for these states."""
        replacements: dict[nn.Module, nn.Module] = {}
        for layer in model.modules():
            if isinstance(layer, WordEmbedding):
                replacements[layer] = ProjectedWords(self.channels, layer.out_channels, isolated_word_count)
        if not replacements:
            raise InputError(f"--text-encoder: {type(model).__name__} has no relvqa.nn.WordEmbedding for it to replace")
        for layer in nn.ModuleList(readers).modules():
            if isinstance(layer, Recurrent):
                replacements[layer] = SentenceContext(layer.in_channels, layer.channels)
        for name, layer in list(model.named_modules(remove_duplicate=False)):
            if layer in replacements:
                model.set_submodule(name, replacements[layer])

    def load_isolated_words(self, model: nn.Module, words: Sequence[str], device: torch.device) -> None:
        """Encode each of `words` in isolation, for `model`'s `ProjectedWords`. The unknown word's row stays zero."""
        means = np.stack([states.mean(0) for states in self._encode_cached(list(words[1:]), device)])
        for layer in model.modules():
            if isinstance(layer, ProjectedWords):
                layer.lone_states[1:] = torch.from_numpy(means)

    def encode_batch(self, batch: Batch, with_choices: bool) -> Batch:
        """`batch` with the states of its questions and, if `with_choices`, of their choices."""
        if isinstance(batch.sequences, EncodedSequences):
            return batch
        if batch.text is None:
            raise InputError("the model has a text encoder, and the batch has no `text` for it to read")
        batch = replace(batch, sequences=self(batch.text, batch.sequences))
        choices = batch.choices
        if with_choices and choices is not None and choices.text is not None:
            batch.choices = replace(choices, sequences=self(choices.text, choices.sequences))
        return batch

    def forward(self, texts: Sequence[str], sequences: Sequences) -> EncodedSequences:
        """The `sequences` beyond `texts` are padding examples, and get zeros."""
        device = sequences.time_major_index.device
        if self.tuned is None:
            new_texts = self._find_new_texts(texts)
            self._states |= zip(new_texts, self._encode_texts(new_texts, device), strict=True)
            states = torch.from_numpy(np.concatenate([self._states[text] for text in texts]))
            states = states.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else states
        else:
            states, _ = self.tuned(texts)
        pad_count = len(sequences.time_major_index) - len(states)
        if pad_count < 0 or (pad_count > 0 and len(texts) == sequences.segments.size):
            raise InputError("the batch's `tokens` are not those of its `text`, which is what a text encoder reads")
        return EncodedSequences.from_sequences(sequences, nn.functional.pad(states, (0, 0, 0, pad_count)))

    def precompute_states(self, texts: Iterable[str], device: torch.device) -> None:
        """Encode `texts` now if the encoder is frozen. Their states are memory-mapped from the cache."""
        if self.tuned is None:
            new_texts = self._find_new_texts(texts)
            encode = self._encode_texts if len(new_texts) < _MIN_CACHED_TEXTS else self._encode_cached
            self._states |= zip(new_texts, encode(new_texts, device), strict=True)

    def _find_new_texts(self, texts: Iterable[str]) -> list[str]:
        """Sorted by length, to minimize padding, and then by text, to make rounding reproducible."""
        return sorted({text for text in texts if text not in self._states}, key=lambda text: (len(text), text))

    def _encode_cached(self, texts: list[str], device: torch.device) -> list[np.ndarray]:
        def build_entry(directory: Path) -> None:
            directory.mkdir()
            lengths = []
            with (directory / "states").open("wb") as file:
                for states in track_progress(self._encode_texts(texts, device), "Encoding text", len(texts)):
                    file.write(states.tobytes())
                    lengths.append(len(states))
            np.save(directory / "lengths.npy", lengths)

        key = self.spec.weights, self.spec.word_pattern, self.spec.max_words, device.type, texts
        directory = get_or_build_cache_entry("word-states", key, build_entry)
        states = map_array(directory / "states", np.float32, self.channels)
        return _split_by_text(states, np.load(directory / "lengths.npy"))

    def _encode_texts(self, texts: list[str], device: torch.device) -> Iterator[np.ndarray]:
        """Yield each text's states under the pretrained weights."""
        for start in range(0, len(texts), _BATCH_SIZE):
            if not self._frozen:
                self._frozen.append(self.spec.load()[0])
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                states, lengths = self._frozen[0].to(device)(texts[start : start + _BATCH_SIZE])
            yield from _split_by_text(states.cpu().numpy(), lengths)
        if self.tuned is not None:
            self._frozen.clear()


def _split_by_text(states: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    return np.split(states, np.cumsum(lengths)[:-1])
