"""One run's network, vocabulary and record in memory, and the batch loaders that are compatible with them."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from relvqa.config import Precision
from relvqa.data.batching.batch import Batch
from relvqa.data.dataset import DatasetSplits
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.question_graph import Encoding
from relvqa.data.questions.questions import Questions
from relvqa.evaluation.inference import predict_probabilities
from relvqa.models import Output, VQAModel
from relvqa.runs.directory import RunDirectory
from relvqa.runs.inputs import get_run_semantics, open_run_graph, require_compatible_graph
from relvqa.runs.split_validation import is_training_directory, validate_evaluation_split
from relvqa.runs.training_digests import TrainingDigests
from relvqa.utils.devices import PRECISION_NAMES, choose_precision, get_supported_precision
from relvqa.utils.errors import InputError


class LoadedRun(nn.Module):
    """The state of one run. The arguments are those of `relvqa.load`. A `Predictor` consists of one or more."""

    def __init__(
        self, run: RunDirectory, device: torch.device, precision: Precision, trust: bool, text_encoder: str | None
    ) -> None:
        super().__init__()
        self.directory = run
        self.description = f"the run {run.path}"  # for error messages
        record = run.read_trusted_record(trust)
        if text_encoder is not None and record.text_encoder is not None:
            record = record.with_text_encoder_at(text_encoder)
        self.record = record
        self.vocabulary = run.read_vocabulary()
        self.answers = self.vocabulary.answers
        self.answer_keys = self.vocabulary.answer_keys
        with torch.random.fork_rng(devices=[]):
            self.network = record.build_network()
        self.model.encoding = Encoding.from_vocabulary(self.vocabulary, record.sizes.graph, record.labels)
        weights_caveat = run.load_weights(self.network)
        self.to(device)

        result = run.read_result() if run.finished else {}
        scored_precision = result.get("precision", record.config.precision)
        requested = get_supported_precision(scored_precision, device) if precision == "auto" else precision
        self.precision = choose_precision(requested, device)
        self.caveats = record.caveats + ([weights_caveat] if weights_caveat else [])
        self.caveats += result.get("training_caveats", [])
        if self.precision != scored_precision:
            reason = ", which this hardware lacks" if precision == "auto" else ""
            self.caveats.append(
                f"The run was scored in {PRECISION_NAMES[scored_precision]}{reason}; "
                f"in {PRECISION_NAMES[self.precision]} its answers may differ."
            )

    @property
    def model(self) -> VQAModel:
        return self.network.model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, batch: Batch | Data) -> Output:
        if isinstance(batch, Data):
            batch = copy.copy(batch).to(self.device)
        return self.model(batch)

    def create_loader(self, dataset: DatasetSplits, questions: Questions) -> BatchLoader:
        record = self.record
        model = self.model
        record.task.validate_questions(questions)
        regions = dataset.get_regions(record.features)
        regions.require_features(self.description, record.stored_channels, record.extractor)
        if model.needs_boxes:
            regions.require_boxes(self.description)
        if model.reads_grid and (dataset.grid is None or dataset.grid.channels != record.sizes.grid_channels):
            expected = f"grid features with {record.sizes.grid_channels} channels"
            actual = "none" if dataset.grid is None else dataset.grid.channels
            raise InputError(f"{dataset.file_index.root}: {self.description} needs {expected}, got {actual}")
        semantics = get_run_semantics(record, self.directory.load_classifier())
        graph = open_run_graph(
            record.config, dataset, regions, semantics, record.sizes.words, model.takes_padded_edges, self.device
        )
        grid = dataset.grid if model.reads_grid else None
        images = ImageSource(regions, graph, grid, record.feature_scale, self.device, lexicon=model.lexicon)
        loader = BatchLoader(questions, self.vocabulary, images)
        require_compatible_graph(record, loader, self.description)
        model.precompute_text_states(loader)
        return loader

    def validate_split(self, dataset: DatasetSplits, split: str, loader: BatchLoader) -> list[str]:
        """Raise `InputError` if the run must not be scored on `split`. Return the caveats of its score."""
        digests = self.directory.load_training_digests(dataset)
        return validate_evaluation_split(self.directory, self.record, digests, dataset, split, loader)

    def require_matching_features(self, dataset: DatasetSplits, *image_ids: str) -> None:
        if (digests := self.training_digests) is not None:
            regions = dataset.get_regions(self.record.features)
            is_same_data = is_training_directory(self.record, dataset)
            digests.require_same_features(list(image_ids), regions, is_same_data, self.description, sample=0)

    @cached_property
    def training_digests(self) -> TrainingDigests | None:
        return self.directory.load_training_digests()

    def predict_scores(self, loaders: Iterator[BatchLoader], plan: Sequence[np.ndarray]) -> Iterator[Tensor]:
        return predict_probabilities(self.network, next(loaders), self.precision, plan)
