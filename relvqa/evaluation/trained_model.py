"""`relvqa.load`: opening a run directory as a `TrainedModel`, a `TrainedMatcher` or an `Ensemble`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from relvqa.config import Device, Precision
from relvqa.data.dataset import open_images
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.store import to_original_id
from relvqa.evaluation import embed
from relvqa.evaluation.base import Predictor, select_top
from relvqa.evaluation.ensemble import Ensemble
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.models import Matcher
from relvqa.runs.directory import RunDirectory
from relvqa.utils.console import log_message
from relvqa.utils.devices import choose_device
from relvqa.utils.errors import InputError, require_choice, wrap_read_errors
from relvqa.utils.files import get_or_build_cache_entry, hash_values


class TrainedModel(LoadedRun, Predictor):
    """The predictor of a single run. Calling it calls its `model`."""

    @property
    def runs(self) -> list[LoadedRun]:  # type: ignore[override]
        return [self]


class TrainedMatcher(TrainedModel):
    """A run of a matching model, which scores an image and a sentence by the dot product of their embeddings."""

    @property
    def matcher(self) -> Matcher:
        assert isinstance(self.network.model, Matcher)
        return self.network.model

    def predict_scores(self, loaders: Iterator[BatchLoader], plan: Sequence[np.ndarray]) -> Iterator[Tensor]:
        raise InputError(
            f"{self.directory.path}: matches images with sentences, and answers no questions; try `relvqa search`"
        )

    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """Return the embeddings [sentences, channels], on the CPU."""
        tokens, lengths = self.vocabulary.encode_words(self.vocabulary.tokenize_texts(sentences))
        return embed.embed_sentences(self.matcher, sentences, tokens, lengths, self.precision).cpu()

    def embed_images(self, regions: str | Path | None = None) -> tuple[list[str], Tensor]:
        """Return the ids and the cached embeddings of all images in `regions`, by default the run's region files."""
        dataset = self.training_dataset if regions is None else open_images(regions)
        store = dataset.get_regions(self.record.features)
        ids = [key for key in dict.fromkeys(store.ids) if to_original_id(key) == key]

        def write_embeddings(target: Path) -> None:
            loader = self.create_loader(dataset, Questions.from_records(Question(key, key, "") for key in ids))
            embeddings = embed.embed_images(self.matcher, loader, np.arange(len(ids)), self.precision)
            safetensors.torch.save_file({"images": embeddings.cpu()}, target)

        weights_digest = hash_values(*(weight.float().cpu().numpy() for weight in self.state_dict().values()))
        key = weights_digest, self.record.feature_scale, self.precision, store.get_cache_key()
        path = get_or_build_cache_entry("embeddings.safetensors", key, write_embeddings)
        return ids, safetensors.torch.load_file(path)["images"]

    def search(self, text: str, top: int = 10, regions: str | Path | None = None) -> dict[str, float]:
        """Return the ids and scores of the `top` images that best match `text`."""
        words = set(self.vocabulary.tokenize_text(text))
        if self.record.text_encoder is None:
            words &= set(self.vocabulary.words)
        if not words:
            raise InputError(f"{self.description} knows none of the words in {text!r}")
        ids, images = self.embed_images(regions)
        return select_top(ids, images @ self.embed_sentences([text])[0], top)


def load(
    run: str | Path,
    device: Device = "auto",
    precision: Precision = "auto",
    trust: bool = False,
    text_encoder: str | None = None,
) -> Predictor:
    """Load a run or an ensemble in evaluation mode. Without `trust`, no code in the directory is executed.

    Args:
        precision: `auto` selects the precision in which the run was scored.
        trust: allows importing the plug-ins that the run records, or its stored copies of them.
        text_encoder: the new path of the run's text encoder, if it has moved.
    """
    predictor = open_run(RunDirectory(run), choose_device(device), precision, trust, text_encoder)
    for caveat in predictor.caveats:
        log_message(caveat)
    return predictor


def open_run(
    directory: RunDirectory, device: torch.device, precision: Precision, trust: bool, text_encoder: str | None = None
) -> Predictor:
    """Like `load`, but does not log the `caveats`."""
    require_choice("precision", precision, get_args(Precision))
    predictor = _load_predictor(directory, device, precision, trust, text_encoder)
    if text_encoder is not None and all(run.record.text_encoder is None for run in predictor.runs):
        raise InputError(f"{directory.path}: was trained without a text encoder; remove --text-encoder {text_encoder}")
    return predictor


def _load_predictor(
    directory: RunDirectory, device: torch.device, precision: Precision, trust: bool, text_encoder: str | None
) -> Predictor:
    header = directory.read_header()
    if "weights" not in header:
        predictor_class = TrainedModel if directory.read_record().task.answers_questions else TrainedMatcher
        return predictor_class(directory, device, precision, trust, text_encoder).eval()
    with wrap_read_errors(directory.record_file):
        weights = [float(weight) for weight in header["weights"]]
    directories = [RunDirectory(directory.path / "members" / str(index)) for index in range(len(weights))]
    members = [_load_predictor(member, device, precision, trust, text_encoder) for member in directories]
    return Ensemble(members, weights, bool(header.get("fitted"))).eval()
