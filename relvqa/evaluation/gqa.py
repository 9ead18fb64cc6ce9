"""The inputs of GQA's metrics that need inference: the answers to entailed questions, and the region attention."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import to_dense_batch

from relvqa.data.batching.batch import Batch
from relvqa.data.dataset import DatasetSplits
from relvqa.data.formats.gqa_annotations import QuestionRecord, ScoringFiles
from relvqa.data.questions.questions import Question, Questions
from relvqa.evaluation.base import InferenceSession, Predictor
from relvqa.evaluation.inference import map_batches, plan_evaluation
from relvqa.models import VQAModel
from relvqa.tasks.gqa_metrics import GQAScorer
from relvqa.utils.boxes import cell_boxes
from relvqa.utils.console import track_progress
from relvqa.utils.errors import InputError


def compute_gqa_scores(session: InferenceSession, dataset: DatasetSplits, answers: list[str]) -> dict[str, Any]:
    questions = session.questions
    return GQAScorer(
        ScoringFiles.from_paths(Path(questions.source).name, dataset.benchmark.gqa_files),
        dict(zip(map(str, questions.ids), answers, strict=True)),
        partial(_predict_entailed, session.predictor, dataset),
        partial(iterate_attention, session),
    ).compute_scores()


def _predict_entailed(
    predictor: Predictor, dataset: DatasetSplits, records: Mapping[str, QuestionRecord]
) -> dict[str, str]:
    source = "the entailed questions"
    questions = Questions.from_records(
        (Question(id_, record.image_id, record.question) for id_, record in records.items()), source
    )
    images = questions.images.map_strings(lambda reference: dataset.regions.resolver.resolve(reference, source))
    session = predictor.create_session(dataset, replace(questions, images=images))
    return dict(zip(records, session.predict_answers(), strict=True))


def iterate_attention(session: InferenceSession) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each question's id and its attention [regions, 5]: a box in [0, 1], and a weight. The weights sum to 1."""
    run, *other_runs = session.predictor.runs
    loader = session.loaders[0]
    if other_runs:
        raise InputError("an ensemble has no single attention map; evaluate each member")
    if (control := loader.source.graph.box_control) != "none":
        raise InputError(f"--control {control} removes the boxes")
    if loader.source.regions.kind != "grid":
        loader.source.regions.require_boxes("grounding")
    plan = plan_evaluation(loader)
    run.network.eval()
    batches = map_batches(partial(_compute_attention, run.model), loader, run.precision, plan)
    for rows, (matrix,) in zip(plan, track_progress(batches, "Grounding", len(plan)), strict=True):
        for row, attention in zip(rows.tolist(), matrix.cpu().numpy().reshape(len(rows), -1, 5), strict=True):
            yield str(session.questions.ids[row]), attention[attention[:, 4] > 0]  # padding has no positive weight


def _compute_attention(model: VQAModel, batch: Batch) -> list[Tensor]:
    """Return one matrix [questions, max regions * 5]. The weights are the mean over the glimpses, as in figures."""
    batch = model.apply_text_encoder(model.apply_graph_builder(batch))
    glimpses = model.forward(batch).region_attention
    if glimpses is None:
        raise InputError("the model has no attention over regions")
    question_index = batch.regions.batch
    if batch.box is None:
        boxes = _get_cell_boxes(batch).to(glimpses.device)
    else:
        boxes = batch.box / batch.image_size[question_index].repeat(1, 2)
    weights = glimpses.float().clamp(min=0).mean(1, keepdim=True)
    attention = to_dense_batch(torch.cat([boxes, weights], dim=1), question_index)[0]
    attention[..., 4] /= attention[..., 4].sum(1, keepdim=True).clamp(min=1e-12)
    return [attention.flatten(1)]


def _get_cell_boxes(batch: Batch) -> Tensor:
    cell_counts = batch.regions.counts.tolist()
    side = round(cell_counts[0] ** 0.5)
    if set(cell_counts) != {side**2}:
        raise InputError(f"expected square grids of one size, got {sorted(set(cell_counts))} cells")
    return cell_boxes(side).repeat(len(cell_counts), 1)
