"""Exporting a run with `torch.export`, as a program from plain tensors to logits."""

import copy

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data

from relvqa.data.batching.batch import PER_EDGE, Batch
from relvqa.evaluation.base import Predictor
from relvqa.evaluation.loaded_run import LoadedRun
from relvqa.models import VQAModel
from relvqa.utils.errors import InputError
from relvqa.utils.packing import Segments, Sequences

_MIN_MASK_WIDTH = 8  # torch guards on a width above 1, and above `AnchorGeometry`'s candidates
_DYNAMIC_AXES = {"region_mask": (0, 1), "word_mask": (0, 1), "terms": (0, 1), "edge_index": (1,)}  # else the first


class _TensorModel(nn.Module):
    """`model` on the result of `build_export_inputs`. Its recurrent layers are unrolled for `max_words` steps."""

    def __init__(self, model: VQAModel, max_words: int) -> None:
        super().__init__()
        self.model = model
        self.max_words = max_words

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        regions = Segments.from_mask(inputs["region_mask"], inputs["x"].shape[0])
        words = Segments.from_mask(inputs["word_mask"], inputs["tokens"].shape[0])
        no_edges = regions.batch.new_zeros(2, 0)
        batch = Batch(
            features=inputs["x"] * self.model.feature_scale,
            rows=None,
            image_size=inputs["image_size"],
            regions=regions,
            tokens=inputs["tokens"],
            sequences=Sequences.from_step_count(words, self.max_words),
            edge_index=inputs.get("edge_index", no_edges),
            edge_type=inputs.get("edge_type", no_edges[0]),
            grid=None,
            cells=None,
            **{name: inputs.get(name) for name in ("box", "edge_attr", "edge_weight", "terms", "unseen_words")},  # type: ignore[arg-type]
        )
        return self.model.forward(batch).logits


def _require_exportable(run: Predictor) -> LoadedRun:
    if not isinstance(run, LoadedRun):
        raise InputError(
            f"export takes one run from relvqa.load, such as an ensemble's `runs[0]`; got {type(run).__name__}"
        )
    for is_present, feature in (
        (run.record.sizes.task != "open", f"the task {run.record.sizes.task!r}"),
        (run.model.pretrained_text is not None, "a text encoder"),
        (run.model.graph_builder is not None, "a learned graph builder"),
        (run.model.reads_grid, "grid features beside the regions"),
    ):
        if is_present:
            raise InputError(f"{run.description} has {feature}, which cannot be exported")
    return run


def _build_mask(segments: Segments) -> Tensor:
    width = max(segments.width, _MIN_MASK_WIDTH)
    return torch.arange(width, device=segments.counts.device) < segments.counts.unsqueeze(1)


def build_export_inputs(run: Predictor, data: Data) -> dict[str, Tensor]:
    """The input of `export_run`'s program, for an item or a batch of `VQADataset(..., like=run)`."""
    loaded_run = _require_exportable(run)
    model = loaded_run.model
    data = copy.copy(data).to(loaded_run.device)
    batch = model.pack_pyg_batch(data)
    inputs = {
        "x": data.x,
        "box": batch.box,
        "image_size": batch.image_size,
        "region_mask": _build_mask(batch.regions),
        "tokens": batch.tokens,
        "word_mask": _build_mask(batch.words),
    }
    if loaded_run.record.sizes.num_relations:
        inputs |= {name: getattr(batch, name) for name in ("edge_index", *PER_EDGE)}
    if batch.terms is not None:  # an empty attribute, so that torch does not specialize a single one
        inputs["terms"] = nn.functional.pad(batch.terms, (0, 0, 0, 1))
    if model.lexicon is not None:
        zeros = torch.zeros_like(model.get_buffer("matcher.words")[batch.tokens])
        inputs["unseen_words"] = zeros if batch.unseen_words is None else batch.unseen_words
    return {name: tensor.contiguous() for name, tensor in inputs.items() if tensor is not None}


def export_run(run: Predictor, example: Data, max_words: int | None = None) -> ExportedProgram:
    """Export `run` as a program from `build_export_inputs` to float32 logits [questions, answers].

    The numbers of questions, regions, words and edges are dynamic.

    Args:
        run: The result of `relvqa.load`.
        example: An item or a batch of `VQADataset(..., like=run)` to trace, with several regions and words.
        max_words: The length of the longest question that the program accepts; by default the run's limit.
            A lower value makes both the export and the program faster.
    """
    loaded_run = _require_exportable(run)
    items = example.to_data_list() if isinstance(example, GraphBatch) else [example]
    inputs = build_export_inputs(run, GraphBatch.from_data_list(2 * items))  # torch specializes a size of 1
    axes = {name: dict.fromkeys(_DYNAMIC_AXES.get(name, (0,)), Dim.DYNAMIC) for name in inputs}
    module = _TensorModel(loaded_run.model, max_words or loaded_run.vocabulary.max_words)
    return torch.export.export(module, (inputs,), dynamic_shapes=(axes,))
