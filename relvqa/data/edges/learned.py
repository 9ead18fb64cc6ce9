"""A builder with trainable parameters. It is part of the model, and runs at every step."""

from dataclasses import replace

import numpy as np
import torch
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data

from relvqa.data.batching.batch import Batch
from relvqa.data.batching.from_graphs import pack_graphs
from relvqa.data.edges.base import EdgeSource
from relvqa.data.edges.builder import BuilderPipeline, require_layout
from relvqa.data.edges.controls import apply_box_control
from relvqa.data.edges.table import make_numbered_labels
from relvqa.data.question_graph import QuestionGraph, build_image_graph
from relvqa.data.questions.questions import Questions
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.data.regions.regions import Regions
from relvqa.utils.boxes import box_center

_PROBE_SIZE = 8
_MODEL_INPUTS = "x", "box", "image_size", "edge_index", "edge_type"
_UNCHANGED_FIELDS = "image", "choices", "metadata", "example_mask", "text", "unseen_words"


class LearnedEdgeSource(EdgeSource):
    """Stores no edges. It describes the builder's output, which it measures on the first few questions."""

    learned = True

    def __init__(self, builder: BuilderPipeline, regions: Regions) -> None:
        self.builder = builder
        self.regions = regions
        self.labels = builder.labels or make_numbered_labels()
        self.node_channels = regions.channels

    def for_questions(self, questions: Questions, vocabulary: Vocabulary) -> EdgeSource:
        sample = questions.select_rows(np.arange(min(_PROBE_SIZE, len(questions))))
        encoded = vocabulary.encode_questions(sample)
        token_rows = torch.from_numpy(encoded.tokens).split(encoded.lengths.tolist())
        layout: dict[str, int | bool] = {}
        for image_id, text, tokens in zip(sample.images.to_list(), sample.texts.to_list(), token_rows, strict=True):
            data = build_image_graph(self.regions, self.regions.find_image(image_id))
            if self.builder.reads_question:
                data.update({"text": text, "tokens": tokens})
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                built = self.builder(data)
            require_layout(self.builder, built, layout)
            self.weighted |= built.edge_weight is not None
        self.node_channels = layout["the width of x"]
        self.edge_channels = max(self.edge_channels, layout.get("the width of edge_attr", 0))
        return self


def build_graphs(builder: BuilderPipeline, batch: Batch, feature_scale: float) -> Batch:
    """Return `batch` with the nodes and edges of `builder`, which receives the features without `feature_scale`."""
    device = batch.features.device
    with torch.autocast(device.type, enabled=False):
        graphs = [builder(data) for data in _unpack_graphs(batch, feature_scale, builder.reads_question)]
    layout: dict[str, int | bool] = {}
    for graph in graphs:
        require_layout(builder, graph, layout)
    attr_channels = max(0 if graph.edge_attr is None else graph.edge_attr.shape[1] for graph in graphs)
    weighted = any(graph.edge_weight is not None for graph in graphs)

    def select_model_inputs(graph: Data) -> Data:
        inputs = QuestionGraph(**{key: graph[key] for key in _MODEL_INPUTS if key in graph})
        if attr_channels:
            inputs.edge_attr = graph.get("edge_attr", graph.x.new_zeros(0, attr_channels))
        if weighted:
            inputs.edge_weight = graph.get("edge_weight", graph.x.new_zeros(0))
        return inputs

    built = GraphBatch.from_data_list([select_model_inputs(graph) for graph in graphs])
    packed = pack_graphs(built, batch.tokens, batch.words.counts, feature_scale, batch.grid, batch.cells)
    packed = replace(packed, **{name: getattr(batch, name) for name in _UNCHANGED_FIELDS})
    return apply_box_control(packed, batch.pending_control)


def _unpack_graphs(batch: Batch, feature_scale: float, with_question: bool) -> list[Data]:
    assert batch.metadata is not None
    counts = batch.regions.counts.tolist()
    features = (batch.x.float() / feature_scale).split(counts)
    boxes = None if batch.box is None else batch.box.split(counts)
    tokens = batch.tokens.split(batch.words.counts.tolist())
    graphs = []
    for row, metadata in enumerate(batch.metadata):
        data = QuestionGraph(x=features[row], image_id=metadata.image_id, names=metadata.names, terms=metadata.terms)
        if boxes is not None:
            data.box = boxes[row]
            data.pos = box_center(data.box)
            data.image_size = batch.image_size[row : row + 1]
        if metadata.grid is not None:
            data.grid = metadata.grid.to(data.x.device)
        if with_question:
            data.update({"text": metadata.text, "tokens": tokens[row]})
        graphs.append(data)
    return graphs
