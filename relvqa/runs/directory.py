"""The run directory. `docs/formats.md` describes it."""

from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import msgspec
import safetensors.torch
import torch

from relvqa.data.dataset import DatasetSplits
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.graphs import RelationClassifier
from relvqa.runs.inputs import open_run_dataset
from relvqa.runs.migrations.fingerprint import find_training_data
from relvqa.runs.migrations.record import upgrade_record
from relvqa.runs.migrations.vocabulary import upgrade_vocabulary
from relvqa.runs.migrations.weights import upgrade_checkpoint, upgrade_weights
from relvqa.runs.plugin_sources import copy_sources, get_plugin_specs, replace_plugin_specs, resolve_trusted_config
from relvqa.runs.record import FORMAT_VERSION, RunRecord
from relvqa.runs.training_digests import TrainingDigests
from relvqa.tasks.losses import ModelWithLoss
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_json, require_version, write_atomically, write_bytes, write_json
from relvqa.utils.outputs import require_empty


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.vocabulary_file = self.path / "vocabulary.json"
        self.digests_file = self.path / "seen.npz"
        self.result_file = self.path / "result.json"
        self.weights_file = self.path / "weights.safetensors"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.initial_weights_file = self.path / "start.safetensors"  # with --init, until the run finishes
        self.compared_file = self.path / ".compared.json"  # the cached measurements of `compare`
        self.relations = self.path / "relations"
        self.plugins = self.path / "plugins"

    @classmethod
    def create_unique(cls, stem: str) -> Self:
        """Create an empty directory `runs/STEM-N`. Creating it reserves the name against other processes."""
        for index in count(1):
            try:
                (path := Path("runs") / f"{stem}-{index}").mkdir(parents=True)
            except FileExistsError:
                continue
            except OSError as error:
                raise InputError(f"{path}: cannot be created: {error.strerror}; set a directory with --out") from error
            return cls(path)
        raise AssertionError

    @property
    def started(self) -> bool:
        return self.record_file.exists()

    @property
    def finished(self) -> bool:
        return self.result_file.exists()

    def get_progress(self) -> tuple[bool, int | None]:
        """Return whether the run has finished, and the step of its checkpoint."""
        state = self.load_checkpoint()
        return self.finished, state and state["step"]  # type: ignore[return-value]

    def require_unused(self) -> None:
        if self.started:
            raise InputError(f"{self.path}: holds a run already; choose another --out, or continue it with --resume")
        require_empty(self.path)

    def create(
        self,
        record: RunRecord,
        vocabulary: Vocabulary,
        digests: TrainingDigests,
        classifier: RelationClassifier | None,
        network: ModelWithLoss,
    ) -> None:
        self.require_unused()
        with write_atomically(self.path.resolve(), last=self.record_file.name) as directory:
            if classifier is not None:
                classifier.save(directory / self.relations.name)
            if record.lineage is not None:
                write_bytes(directory / self.initial_weights_file.name, safetensors.torch.save(copy_weights(network)))
            RunDirectory(directory).write_metadata(record, vocabulary, digests)

    def write_metadata(self, record: RunRecord, vocabulary: Vocabulary, digests: TrainingDigests) -> None:
        """Write the record last, since its version determines how the other files are read."""
        write_json(self.vocabulary_file, asdict(vocabulary))
        digests.save(self.digests_file)
        if not self.plugins.exists():
            copy_sources(record.sources, self.plugins)
        write_json(self.record_file, asdict(record))

    def read_header(self) -> dict[str, Any]:
        if not self.started:
            raise InputError(f"{self.path}: is not a run directory, as it has no {self.record_file.name}")
        header = read_json(self.record_file, dict[str, Any])
        with wrap_read_errors(self.record_file):
            require_version(self.record_file, header["format_version"], FORMAT_VERSION)
        return header

    def read_record(self, model_spec: str | None = None) -> RunRecord:
        """Import no plug-in except `model_spec`, which the caller trusts and knows to be the run's model."""
        content = self.read_header()
        if "weights" in content:
            raise InputError(f"{self.path}: is an ensemble, and this needs a single run")
        with wrap_read_errors(self.record_file):
            upgrade_record(content, model_spec)
            return msgspec.convert(content, RunRecord, strict=False)

    def read_trusted_record(self, trust: bool) -> RunRecord:
        """Read the record, with only trusted plug-in specs. With `trust`, they may point to the run's copies."""
        record = self.read_record()
        config = resolve_trusted_config(record.config, record.sources, self.plugins, trust)
        record = self.read_record(config.model)
        return replace(record, config=replace_plugin_specs(record.config, get_plugin_specs(config)))

    def read_result(self) -> dict[str, Any]:
        return read_json(self.result_file, dict[str, Any])

    def read_vocabulary(self) -> Vocabulary:
        content = read_json(self.vocabulary_file, dict[str, Any])
        with wrap_read_errors(self.vocabulary_file):
            upgrade_vocabulary(content)
            return msgspec.convert(content, Vocabulary, strict=False)

    def load_training_digests(self, dataset: DatasetSplits | None = None) -> TrainingDigests | None:
        """Format 1 stored none: compute them from the run's data or `dataset`. None on failure or without `dataset`."""
        header = self.read_header()
        if header["format_version"] > 1:
            return TrainingDigests.load(self.digests_file)
        if dataset is None:
            return None
        open_dataset = partial(open_run_dataset, self.read_record())
        data = find_training_data(header, self.read_vocabulary(), open_dataset, dataset, f"the run {self.path}")
        return None if data is None else TrainingDigests.from_questions(data[0], [], data[1])

    def load_classifier(self) -> RelationClassifier | None:
        has_classifier = self.read_record().semantic_source in ("classifier", "bundled")
        return RelationClassifier.load(self.relations) if has_classifier else None

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with write_atomically(self.checkpoint_file) as path, path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch hides a full disk behind an internal error
                raise error.__context__ or error from None

    def load_checkpoint(self, network: ModelWithLoss | None = None) -> dict[str, Any] | None:
        """With `network`, upgrade an earlier format's weights and optimizer state for loading into it."""
        if not self.checkpoint_file.exists():
            return None
        with wrap_read_errors(self.checkpoint_file):
            state = torch.load(self.checkpoint_file, map_location="cpu", weights_only=True)
            if network is not None and (record := self.read_record()).first_format_version < FORMAT_VERSION:
                upgrade_checkpoint(state, network, record.recipe)
        return state

    def save_weights(self, network: ModelWithLoss) -> None:
        write_bytes(self.weights_file, safetensors.torch.save(copy_weights(network)))

    def load_initial_weights(self, network: ModelWithLoss) -> None:
        """Load the weights that the run took from its parent."""
        self._read_weights(self.initial_weights_file, network)

    def load_weights(self, network: ModelWithLoss) -> str | None:
        """Load the final weights. For an unfinished run, load the checkpoint's and return a caveat that says so."""
        if self.weights_file.exists():
            self._read_weights(self.weights_file, network)
            return None
        if (state := self.load_checkpoint(network)) is None:
            raise InputError(f"{self.path}: has no {self.weights_file.name}; finish the run with --resume")
        best = state.get("best")
        with wrap_read_errors(self.checkpoint_file):
            network.load_state_dict((best or state)["network"])
        steps = f"step {state['step']:,}" + (f" of {state['steps']:,}" if "steps" in state else "")
        epochs = f"epoch {state['metrics'][-1]['epoch']} of {state.get('epochs', self.read_record().recipe.epochs)}"
        if best:
            best_epoch = f"epoch {best['epoch']}, its best so far"
            return f"The run {self.path} is unfinished at {steps}: these are the weights of {best_epoch}."
        return f"The run {self.path} is unfinished: these are its weights at {steps}, in {epochs}."

    def _read_weights(self, path: Path, network: ModelWithLoss) -> None:
        with wrap_read_errors(path):
            weights = safetensors.torch.load_file(path)
            if self.read_record().first_format_version < FORMAT_VERSION:
                upgrade_weights(weights, network)
            network.load_state_dict(weights)


def copy_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return contiguous CPU copies of the `state_dict`. They share no memory, which safetensors requires."""
    return {name: weight.to("cpu", copy=True).contiguous() for name, weight in network.state_dict().items()}
