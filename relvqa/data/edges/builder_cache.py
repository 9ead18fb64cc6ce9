"""The cached output of a user's builder."""

import random
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from relvqa.data.dataset import find_image_indices
from relvqa.data.edges.base import EdgeArrays, EdgeSource
from relvqa.data.edges.builder import BuilderPipeline, require_layout
from relvqa.data.edges.nodes import NodeWriter, open_nodes
from relvqa.data.edges.random_state import save_random_state
from relvqa.data.edges.table import CACHE_NAME, EdgeTable, make_numbered_labels, write_table
from relvqa.data.question_graph import build_image_graph
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.plugins.instances import hash_state
from relvqa.plugins.reads import filter_data_files, record_opened_files
from relvqa.utils.files import get_or_build_cache_entry, hash_file_stats, hash_values, read_json, write_json

_PROBE_SIZE = 8


class _BuilderInputs:
    """The graphs that a builder receives: one per image or, with `questions`, one per question."""

    def __init__(self, regions: Regions, questions: Questions | None = None, vocabulary: Vocabulary | None = None):
        self.regions = regions
        self.images = np.arange(len(regions))
        self.texts: list[str] = []
        self.key: tuple[object, ...] = (regions.get_cache_key(),)
        if questions is not None and vocabulary is not None:
            self.images = find_image_indices(questions, regions)
            self.texts = questions.texts.to_list()
            self.encoded = vocabulary.encode_questions(questions)
            self.key += (hash_values(self.images, self.texts, self.encoded.tokens),)

    def build_graph(self, entry: int) -> Data:
        graph = build_image_graph(self.regions, int(self.images[entry]))
        if self.texts:
            graph.text = self.texts[entry]
            start = self.encoded.starts[entry]
            graph.tokens = torch.tensor(self.encoded.tokens[start : start + self.encoded.lengths[entry]])
        return graph


class BuilderEdgeTable(EdgeTable):
    """A builder's edges and, if it changed any nodes, its nodes."""

    def __init__(self, directory: Path, entries: _BuilderInputs) -> None:
        super().__init__(directory, entries.regions)
        self.images = entries.images
        self.per_question = bool(entries.texts)
        self.nodes, self.node_hashes = open_nodes(directory, entries.regions, entries.images, self.per_question)

    def get_graph_info(self, entry: int) -> tuple[str, int]:
        image_id, node_count = super().get_graph_info(int(self.images[entry]))
        return image_id, node_count if self.nodes is None else int(self.nodes.counts[entry])

    def compute_digest(self, entries: np.ndarray) -> str:
        node_hashes = "" if self.node_hashes is None else self.node_hashes[entries]
        return hash_values(super().compute_digest(entries), node_hashes)


class BuilderEdgeSource(EdgeSource):
    """A builder without trainable parameters. `opened_files` collects the files that invalidate its cache entry."""

    def __init__(self, builder: BuilderPipeline, regions: Regions, source_digest: str, opened_files: set[str]) -> None:
        self.builder = builder.eval()
        self.regions = regions
        self.opened_files = opened_files
        self.labels = builder.labels or make_numbered_labels()
        self.key = source_digest, hash_state(builder.steps), builder.labels, builder.hides_boxes
        self.image_table = None if builder.reads_question else self._open_table(_BuilderInputs(regions))

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> EdgeSource:
        return self.image_table or self._open_table(_BuilderInputs(self.regions, questions, vocabulary))

    def _open_table(self, entries: _BuilderInputs) -> BuilderEdgeTable:
        # The output on the first entries is part of the cache key, to detect a change in any other dependency.
        with save_random_state():
            sample = map(entries.build_graph, range(min(_PROBE_SIZE, len(entries.images))))
            outputs = [self._run_builder(data).to_dict() for data in sample]
        key = entries.key, self.key, hash_state(outputs)
        write_entry = partial(self._write_entry, entries=entries)
        directory = get_or_build_cache_entry(CACHE_NAME, key, write_entry)
        dependencies = read_json(directory / "read.json")
        paths = [Path(name) for name in dependencies["files"]]
        if not all(path.is_file() for path in paths) or hash_file_stats(paths) != dependencies["stamp"]:
            shutil.rmtree(directory, ignore_errors=True)
            directory = get_or_build_cache_entry(CACHE_NAME, key, write_entry)
        return BuilderEdgeTable(directory, entries)

    def _run_builder(self, data: Data) -> Data:
        seed = int(hash_values(data.image_id)[:8], 16)  # makes a random builder deterministic for each image
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        with torch.no_grad(), record_opened_files(self.opened_files):
            return self.builder(data).cpu()

    def _write_entry(self, directory: Path, entries: _BuilderInputs) -> None:
        nodes = NodeWriter(directory, entries.build_graph)
        layout: dict[str, int | bool] = {}

        def generate_graphs() -> Iterator[EdgeArrays]:
            for entry in range(len(entries.images)):
                original = entries.build_graph(entry)
                built = self._run_builder(original)
                require_layout(self.builder, built, layout)
                nodes.add_entry(entry, original, built)
                yield _to_edge_arrays(built)

        def get_labels(max_type: int) -> list[str]:
            return self.builder.labels or make_numbered_labels(max_type)

        with save_random_state():
            write_table(directory, generate_graphs(), len(entries.images), get_labels)
        nodes.write_metadata()
        paths = filter_data_files(self.opened_files)
        write_json(directory / "read.json", {"files": paths, "stamp": hash_file_stats(paths)})


def _to_edge_arrays(graph: Data) -> EdgeArrays:
    edges = EdgeArrays(torch.cat([graph.edge_index, graph.edge_type.unsqueeze(0)]).T.numpy())
    if len(edges.triples):
        edges.attr = None if graph.edge_attr is None else graph.edge_attr.numpy()
        edges.weight = None if graph.edge_weight is None else graph.edge_weight.numpy()
    return edges
