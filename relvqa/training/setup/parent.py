"""`--init`: the options, words and weights that a run inherits from its parent run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from relvqa.config import Config, format_flag
from relvqa.data.dataset import DatasetSplits
from relvqa.data.edges.sources import is_semantic
from relvqa.data.questions.answers import get_answer_key
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.data.text_side import is_same_extractor
from relvqa.plugins import get_short_name
from relvqa.runs.directory import RunDirectory
from relvqa.runs.record import Lineage, NetworkSpec
from relvqa.runs.split_digests import list_differences
from relvqa.runs.split_validation import describe_unknown_training_data
from relvqa.runs.training_digests import AncestorDigests, TrainingDigests
from relvqa.tasks.losses import ModelWithLoss
from relvqa.training.setup.remap_weights import RemapResult, RunWeights, match_names, remap_state_dict
from relvqa.training.setup.word_vectors import NO_GLOVE
from relvqa.utils.errors import InputError, format_list
from relvqa.utils.files import hash_file

_OPTION_GROUPS = {"graph": "graph_options", "fusion": "fusion_options"}
_INHERITED_FIELDS = "features", "text_encoder", "text_encoder_lr"
_KIND_TITLES = {"words": "words", "answers": "answers", "labels": "edge labels"}


def inherit_parent_config(config: Config, explicit_names: set[str], parent: Config) -> Config:
    """Fill in the model, size and options of `parent`, except for the `explicit_names` that the user set."""
    if "model" in explicit_names and get_short_name(config.model) != get_short_name(parent.model):
        raise InputError(f"--model {config.model} does not go with --init {config.init}, a run of {parent.model}")
    if config.size not in (None, parent.size):
        raise InputError(f"--size {config.size} does not go with --init {config.init}, whose size is {parent.size}")
    config = replace(
        config,
        model=config.model if "model" in explicit_names else parent.model,
        size=parent.size,
        options=parent.options | config.options,
    )
    for part, group in _OPTION_GROUPS.items():
        value = getattr(config, part)
        if value is None or get_short_name(value) == get_short_name(str(getattr(parent, part))):
            setattr(config, group, getattr(parent, group) | getattr(config, group))
    for name in (*_OPTION_GROUPS, *_INHERITED_FIELDS):
        if getattr(config, name) is None:
            setattr(config, name, getattr(parent, name))
    if config.relations is None and is_semantic(str(config.graph)):
        config.relations = parent.relations
    return config


@dataclass
class InitMetadata:
    """What a run keeps from its parent, apart from the weights."""

    lineage: Lineage
    words: list[str]
    ancestors: list[AncestorDigests]

    @classmethod
    def from_run(cls, run: RunDirectory | None) -> Self | None:
        if run is None or (lineage := run.read_record().lineage) is None:
            return None
        words = run.read_vocabulary().words[: lineage.words]
        return cls(lineage, words, TrainingDigests.load(run.digests_file).ancestors)


class ParentRun:
    """The run that `--init` names. With `trust`, its plug-ins may be imported."""

    def __init__(self, path: str | Path, trust: bool) -> None:
        self.run = run = RunDirectory(Path(path).expanduser())
        if "weights" in run.read_header():
            raise InputError(f"{run.path}: is an ensemble; give --init one of the runs in its directory `members`")
        self.record = run.read_trusted_record(trust)
        self.vocabulary = run.read_vocabulary()
        self.name = f"the parent run {run.path}"

    @property
    def config(self) -> Config:
        """The parent's config. Its `relations` points to the parent's copy of that classifier."""
        config = self.record.config
        source = self.record.semantic_source
        is_copied = source == "bundled" or (source == "classifier" and config.relations)
        return replace(config, relations=str(self.run.relations)) if is_copied else config

    def build_init_metadata(self, dataset: DatasetSplits, regions: Regions) -> InitMetadata:
        record = self.record
        run = self.run
        weights_file = run.weights_file if run.weights_file.exists() else run.checkpoint_file
        if not weights_file.exists():
            raise InputError(f"{run.path}: has no weights to start from; finish that run with --resume")
        caveats = [f"Of {self.name}: {caveat}" for caveat in record.caveats]
        if not run.finished:
            caveats.append(f"It started from {run.path} while that run was unfinished.")
        digests = run.load_training_digests(dataset)
        if digests is None:
            caveats.append(describe_unknown_training_data(record, dataset, self.name))
            digests = TrainingDigests.create_empty()

        same_benchmark = record.benchmark == dataset.benchmark.name
        ancestors = [AncestorDigests.from_parent(digests, same_benchmark, run.load_classifier())]
        for ancestor in digests.ancestors:
            ancestors.append(replace(ancestor, same_benchmark=ancestor.same_benchmark and same_benchmark))
        same_features = self._has_same_features(digests, regions)
        if same_features is None:
            caveats.append(
                f"Nothing records where the features came from, so they were taken for the same kind as {run.path}'s."
            )
        scale = None if same_features is False else record.feature_scale
        lineage = Lineage(hash_file(weights_file), len(self.vocabulary.words), scale, caveats)
        return InitMetadata(lineage, self.vocabulary.words, ancestors)

    def _has_same_features(self, digests: TrainingDigests, regions: Regions) -> bool | None:
        """Return None if no extractor is recorded, and no image that both datasets have decides the question."""
        record = self.record
        is_same_kind = (record.features, record.stored_channels) == (regions.kind, regions.channels)
        if not (is_same_kind and is_same_extractor(record.extractor, regions.extractor)):
            return False
        return True if regions.extractor is not None else digests.has_same_features(regions)

    def load_parent_weights(
        self, network: ModelWithLoss, spec: NetworkSpec, vocabulary: Vocabulary, lineage: Lineage, user_config: Config
    ) -> Lineage:
        """Copy the parent's weights into the child's `network`, and return `lineage` with a report of the copy.

        `user_config` is the child's config before its options were adapted to the data.
        """
        record = self.record
        if record.text_encoder is not None and spec.text_encoder is not None:
            record = record.with_text_encoder_at(spec.text_encoder.name)  # loading rejects a different encoder
        with torch.random.fork_rng(devices=[]):
            parent_network = record.build_network()
        self.run.load_weights(parent_network)

        answers = [get_answer_key(answer, vocabulary.metric) for answer in self.vocabulary.answers]
        parent = RunWeights(record, parent_network, self.vocabulary.words, answers)
        child = RunWeights(spec, network, vocabulary.words, vocabulary.answer_keys)
        result = remap_state_dict(parent, child, same_features=lineage.feature_scale is not None)

        # The child has loaded the pretrained weights of a frozen text encoder itself.
        result.unmatched = [name for name in result.unmatched if not name.startswith("model.pretrained_text.")]
        mismatches = [name for name in result.unmatched if name.startswith("model.")]
        changes = list_differences(_get_shape_options(self.record.config), _get_shape_options(user_config))
        if user_config.glove not in (None, NO_GLOVE) and spec.config.options != user_config.options:
            changes.append("width of --glove")
        if mismatches and changes:
            raise InputError(
                f"the weights of {self.name} do not fit a model with another {' or '.join(changes)}: "
                f"{_format_layers(mismatches)} would differ. Keep the parent's settings, or train without --init"
            )
        return replace(lineage, carried=_describe_remap(self.run.path, parent, child, result))


def _get_shape_options(config: Config) -> dict[str, object]:
    """Return the options that may determine a model's shapes, by flag."""
    options: dict[str, object] = {f"--{name}": get_short_name(str(getattr(config, name))) for name in _OPTION_GROUPS}
    options["--text-encoder"] = config.text_encoder is not None
    for group in ("options", *_OPTION_GROUPS.values()):
        options |= {f"{format_flag(group)}.{name}": value for name, value in getattr(config, group).items()}
    return options


def _format_layers(tensors: list[str]) -> str:
    names = (name.removeprefix("model.").removesuffix(".weight").removesuffix(".bias") for name in tensors)
    return format_list(dict.fromkeys(names), 8)


def _describe_remap(path: Path, parent: RunWeights, child: RunWeights, result: RemapResult) -> list[str]:
    counts = []
    for kind, title in _KIND_TITLES.items():
        if names := child.get_names(kind):
            counts.append(f"{len(match_names(parent.get_names(kind), names)):,} of {len(names):,} {title}")
    tensor_count = len(child.network.state_dict())
    messages = [f"Copied from {path}: {len(result.copied)} of {tensor_count} tensors; by name, {', '.join(counts)}"]
    for kind, tensors in result.reinitialized.items():
        messages.append(f"Reinitialized, as the {_KIND_TITLES.get(kind, kind)} have changed: {_format_layers(tensors)}")
    if tensors := result.unmatched:
        messages.append(f"Not copied, as the two runs have no such weights in common: {_format_layers(tensors)}")
    return messages
