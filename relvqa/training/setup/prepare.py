"""Building everything that the trainer needs from a config. Invalid input is rejected here."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relvqa.config import Config, format_flag
from relvqa.data.augment import mirror_questions
from relvqa.data.dataset import DatasetSplits, find_image_indices
from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.edges.learned import LearnedEdgeSource
from relvqa.data.edges.predicted import hash_classifier
from relvqa.data.edges.semantic import SemanticEdgeSpec
from relvqa.data.initialization import InitializationData, read_word_vectors
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.loading.source import ImageSource
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.questions.words import WORD_PATTERN
from relvqa.data.regions.regions import Regions
from relvqa.graphs.classifier import BUNDLED
from relvqa.models import VQAModel
from relvqa.models.matchers import reject_unused_matcher_options
from relvqa.models.text_encoder import EncoderSpec
from relvqa.pyg.sizes import compute_sizes
from relvqa.relations.choose import choose_semantic_edges, list_annotation_files
from relvqa.relations.leakage import require_no_classifier_leak
from relvqa.runs.directory import RunDirectory
from relvqa.runs.inputs import get_run_semantics, open_run_graph, require_compatible_graph
from relvqa.runs.plugin_sources import hash_plugin_sources, record_sources
from relvqa.runs.record import FORMAT_VERSION, Lineage, NetworkSpec, RunRecord, get_model_spec
from relvqa.runs.split_digests import hash_split
from relvqa.runs.training_digests import TrainingDigests
from relvqa.tasks.base import Task
from relvqa.tasks.losses import ModelWithLoss
from relvqa.tasks.registry import choose_task, reads_captions
from relvqa.tasks.statistics import TypeStatistics
from relvqa.training.setup.copied_answers import add_copied_answers
from relvqa.training.setup.graph_validation import describe_graph, validate_graph
from relvqa.training.setup.parent import InitMetadata, ParentRun
from relvqa.training.setup.recipe import choose_recipe
from relvqa.training.setup.resolve import INIT_FILE_OPTIONS
from relvqa.training.setup.reuse import get_or_open_dataset
from relvqa.training.setup.splits import RunSplits, load_splits
from relvqa.training.setup.word_vectors import NO_GLOVE, choose_glove, describe_glove
from relvqa.utils.console import log_message
from relvqa.utils.devices import choose_precision
from relvqa.utils.errors import InputError
from relvqa.utils.files import hash_file, hash_values
from relvqa.utils.options import get_default_options


@dataclass
class TrainingSetup:
    record: RunRecord
    dataset: DatasetSplits
    vocabulary: Vocabulary
    semantics: SemanticEdgeSpec
    digests: TrainingDigests
    network: ModelWithLoss
    train_loader: BatchLoader
    eval_loaders: dict[str, BatchLoader]  # by split; val is first, if it exists


def prepare_training(
    config: Config,
    device: torch.device,
    resumed_run: RunDirectory | None = None,
    resumed_recipe: dict[str, Any] | None = None,
    parent: ParentRun | None = None,
    logger_names: Sequence[str] = (),
) -> TrainingSetup:
    """Load the data, build and initialize the network, and create the run's record from a resolved `config`.

    Args:
        resumed_recipe: The recipe fields that `resumed_run` keeps.
        parent: The run in `--init`. A resumed run does not need it.
    """
    model_class = get_model_spec(config).cls
    dataset = get_or_open_dataset(config, matching=reads_captions(model_class))
    regions = _choose_regions(config, model_class, dataset)
    task = _choose_task(config, model_class, dataset)
    recipe = choose_recipe(config, model_class, task, dataset, resumed_recipe or {})

    word_pattern = WORD_PATTERN if resumed_run is None else resumed_run.read_vocabulary().word_pattern
    init = InitMetadata.from_run(resumed_run) if parent is None else parent.build_init_metadata(dataset, regions)
    lineage = None if init is None else init.lineage
    splits, digests = load_splits(config, task, dataset, regions, word_pattern, [] if init is None else init.ancestors)
    vocabulary = splits.vocabulary
    questions = Questions.concat([task.adapt_training_split(part) for part in splits.trained])
    questions = questions.retokenize(vocabulary.word_pattern)
    if init is not None:  # the parent's words keep their indices
        vocabulary.words = list(dict.fromkeys([*init.words, *vocabulary.words]))
    if config.mirror:
        vocabulary.add_words(mirror_questions(questions, True).words)
    glove_file = choose_glove(config, model_class, recipe, dataset.file_index, resumed_run)
    glove = {} if glove_file == NO_GLOVE else read_word_vectors(Path(glove_file), vocabulary)

    semantics, made_from = _choose_semantics(config, dataset, splits, device, resumed_run)
    padded = model_class.takes_padded_edges
    graph = open_run_graph(config, dataset, regions, semantics, len(vocabulary.words), padded, device)
    train_graph = graph.for_questions(questions, vocabulary)
    options = _adapt_options(config, regions, glove)
    sizes = compute_sizes(task.name, vocabulary, regions, dataset.grid, str(config.graph), train_graph)
    data_options = model_class.resolve_data_options(sizes, options)
    if resumed_run is None:  # stored and inherited values are not the user's
        defaults = get_default_options(model_class) | ({} if parent is None else parent.config.options)
        reject_unused_matcher_options(options | data_options, defaults)
    if (options | data_options).get("matcher") == "terms" and task.name == "open":
        add_copied_answers(config, vocabulary, questions, regions, train_graph)
        sizes = replace(sizes, answers=len(vocabulary.answers))
    if resumed_run is None:
        feature_scale = _choose_feature_scale(config, lineage, questions, regions, train_graph)
    else:
        feature_scale = resumed_run.read_record().feature_scale
    spec = NetworkSpec(
        config=replace(config, glove=glove_file, options=options),
        recipe=recipe,
        sizes=sizes,
        data_options=data_options,
        question_types=len(questions.get_types().table),
        labels=train_graph.labels,
        weighted_edges=train_graph.weighted,
        learned_graph=train_graph.learned,
        stored_channels=regions.channels,
        feature_scale=feature_scale,
        text_encoder=_create_encoder_spec(config, vocabulary, resumed_run, parent),
    )
    sources = record_sources(config)
    torch.manual_seed(config.seed)
    network = spec.build_network()
    model = network.model
    validate_graph(train_graph, model, config)
    _validate_network(network, spec, regions, check_loss=not resumed_recipe)
    if model.graph_builder is not None:  # one forward pass initializes its lazy parameters
        LearnedEdgeSource(model.graph_builder, regions).for_questions(questions, vocabulary)
    precision = choose_precision(config.precision, device, model.has_wide_layers())

    if config.mirror:
        sees_position = graph.exposes_position(model.needs_boxes)
        questions = Questions.concat([questions, mirror_questions(questions, sees_position, regions.index)])
    grid = dataset.grid if model.reads_grid else None
    images = ImageSource(regions, graph, grid, spec.feature_scale, device, lexicon=model.lexicon)
    train_loader = BatchLoader(questions, vocabulary, images)
    eval_loaders = {name: BatchLoader(split, vocabulary, images) for name, split in splits.scored.items()}
    for loader in eval_loaders.values():
        require_compatible_graph(spec, loader, "the model")
    made_from |= _hash_data(config, dataset, vocabulary, train_loader, eval_loaders)
    made_from |= _hash_initial_weights(config, model, glove, lineage) | hash_plugin_sources(config, sources)

    for loader in (train_loader, *eval_loaders.values()):
        model.precompute_text_states(loader)
    model.initialise(InitializationData(vocabulary, train_loader, glove, config.answer_images, config.detector_layer))
    if task.has_answer_vocabulary:
        _initialize_priors(network, recipe.start_at_prior, train_loader, vocabulary)
    if parent is not None and lineage is not None:
        lineage = parent.load_parent_weights(network, spec, vocabulary, lineage, config)
    elif lineage is not None and resumed_run is not None and not resumed_run.finished:
        resumed_run.load_initial_weights(network)

    encoder = None if model.pretrained_text is None else model.pretrained_text.spec  # with its weights' digest
    record = RunRecord(
        **vars(replace(spec, config=replace(spec.config, precision=precision), text_encoder=encoder)),
        semantic_source=semantics.source,
        features=regions.kind,
        extractor=regions.extractor,
        annotated=regions.annotated,
        lineage=lineage,
        benchmark=dataset.benchmark.name,
        dataset=dataset.benchmark.format_title("val"),
        notes=splits.notes + describe_graph(train_loader, config) + describe_glove(spec.config, model_class),
        made_from=made_from,
        sources=sources,
        logged_to=list(logger_names),
        first_format_version=FORMAT_VERSION if resumed_run is None else resumed_run.read_record().first_format_version,
    )
    return TrainingSetup(record, dataset, vocabulary, semantics, digests, network, train_loader, eval_loaders)


def _choose_regions(config: Config, model: type[VQAModel], dataset: DatasetSplits) -> Regions:
    if config.features is not None:
        return dataset.get_regions(config.features)
    return dataset.grid if model.made_for_grids and dataset.grid is not None else dataset.regions


def _choose_task(config: Config, model: type[VQAModel], dataset: DatasetSplits) -> Task:
    task = choose_task(model, dataset)
    default = Config()
    for name in task.unsupported_options:
        if getattr(config, name) != getattr(default, name):
            flag = format_flag(name)
            raise InputError(f"here the model {config.model} {task.description}, which does not go with {flag}")
    return task


def _validate_network(network: ModelWithLoss, spec: NetworkSpec, regions: Regions, check_loss: bool) -> None:
    """Reject options that `network` would ignore, and `regions` that it cannot use."""
    config = spec.config
    loss = spec.recipe.loss
    if check_loss and "loss" in config.recipe and network.objective.loss != loss:
        raise InputError(f"--debias {config.debias} has its own loss, so it does not go with --recipe.loss {loss}")
    if network.model.needs_boxes:
        regions.require_boxes(f"the model {config.model}, as configured,")
    for name in INIT_FILE_OPTIONS:
        if getattr(config, name) and name not in network.model.starting_files:
            raise InputError(f"the model {config.model}, as configured, does not read {format_flag(name)}")


def _create_encoder_spec(
    config: Config, vocabulary: Vocabulary, resumed_run: RunDirectory | None, parent: ParentRun | None
) -> EncoderSpec | None:
    """Pin the revision that `resumed_run`, or else `parent`, recorded."""
    if config.text_encoder is None:
        return None
    spec = EncoderSpec.from_name(config.text_encoder, config.text_encoder_lr is not None, vocabulary)
    if resumed_run is not None:
        return spec.inherit_revision(resumed_run.read_record().text_encoder)
    return spec if parent is None else spec.inherit_revision(parent.record.text_encoder)


def _choose_semantics(
    config: Config, dataset: DatasetSplits, splits: RunSplits, device: torch.device, resumed_run: RunDirectory | None
) -> tuple[SemanticEdgeSpec, dict[str, str]]:
    """Return the source of the semantic edges, and the digests of its relation classifier."""
    classifier = None if resumed_run is None else resumed_run.load_classifier()
    source = None if resumed_run is None else resumed_run.read_record().semantic_source
    if classifier is not None and (config.relations in (None, BUNDLED) or not Path(str(config.relations)).exists()):
        semantics = SemanticEdgeSpec(source, classifier)  # training it again, or another release, may change it
    else:
        semantics = choose_semantic_edges(str(config.graph), config.relations, dataset, splits.held_out, device)
    if resumed_run is not None:
        semantics = replace(semantics, predicates=get_run_semantics(resumed_run.read_record(), None).predicates)
    if semantics.classifier is None:
        return semantics, {}
    origin = config.relations or "the relation classifier"
    require_no_classifier_leak(semantics.classifier, origin, dataset, list(splits.scored) or splits.held_out)
    digests = {"relation classifier's weights": hash_classifier(semantics.classifier)}
    if semantics.source == "classifier" and not config.relations:
        digests["relation annotations"] = hash_values(list(map(hash_file, list_annotation_files(dataset.file_index))))
    return semantics, digests


def _adapt_options(config: Config, regions: Regions, glove: dict[str, np.ndarray]) -> dict[str, object]:
    options = dict(config.options)
    if options.get("boxes") and not regions.has_boxes:
        log_message(f"The features in {regions.origin} come without boxes, so the model gets no box embedding")
        options["boxes"] = False
    if glove and "word_channels" in options:
        options["word_channels"] = len(next(iter(glove.values())))
    return options


def _choose_feature_scale(
    config: Config, lineage: Lineage | None, questions: Questions, regions: Regions, graph: CompositeEdgeSource
) -> float:
    if lineage is not None and lineage.feature_scale is not None:
        return lineage.feature_scale
    if not (graph.nodes or regions).needs_unit_scale(config.size):
        return 1.0
    if graph.nodes is not None and graph.per_question:
        return graph.nodes.compute_unit_scale(np.arange(len(questions)))
    return (graph.nodes or regions).compute_unit_scale(np.unique(find_image_indices(questions, regions)))


def _hash_data(
    config: Config, dataset: DatasetSplits, vocabulary: Vocabulary, train: BatchLoader, scored: dict[str, BatchLoader]
) -> dict[str, str]:
    digests = {f"training {part}": value for part, value in hash_split(train, dataset).items()}
    if config.keep == "best":  # val selects the weights, so it is an input too
        val_digests = hash_split(scored["val"], dataset)
        digests |= {f"val {part}, by which --keep best chooses,": value for part, value in val_digests.items()}
    return digests | {"vocabulary's words or answers": hash_values(asdict(vocabulary))}


def _hash_initial_weights(
    config: Config, model: VQAModel, glove: dict[str, np.ndarray], lineage: Lineage | None
) -> dict[str, str]:
    digests = {}
    if glove:
        digests["word vectors"] = hash_values(sorted(glove), *(glove[word] for word in sorted(glove)))
    if model.pretrained_text is not None:
        digests["text encoder's weights"] = str(model.pretrained_text.spec.weights)
    if lineage is not None:
        digests["parent's weights"] = lineage.weights
    for name in INIT_FILE_OPTIONS:
        if path := getattr(config, name):
            digests[f"values in {format_flag(name)}"] = hash_file(Path(path))
    return digests


def _initialize_priors(network: ModelWithLoss, set_bias: bool, loader: BatchLoader, vocabulary: Vocabulary) -> None:
    vocabulary.require_coverage(loader.encoded, loader.questions.source)
    statistics = TypeStatistics.from_loader(loader, len(vocabulary.answers))
    network.objective.learn_priors(statistics)
    if set_bias:
        network.objective.start_at_prior(network.model, statistics.compute_mean_targets())
