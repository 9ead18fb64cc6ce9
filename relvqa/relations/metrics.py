"""The metrics of predicate classification (PredCls), with one predicate for each pair: the graph constraint."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relvqa.graphs import RelationClassifier
from relvqa.graphs.classifier import rank_within_groups
from relvqa.relations.annotations import Annotations, Examples, get_matched_mask
from relvqa.relations.baseline import FrequencyBaseline

_CUTOFFS = 50, 100
_MEAN_PREDICATE_COUNT = 50  # the mean metrics average over this many of the most frequent predicates
_MISSED = 2**31  # the rank of a triple whose predicate is wrong, or whose objects match no regions


def score_classifier(
    classifier: RelationClassifier, annotations: Annotations, baseline: FrequencyBaseline | None
) -> dict[str, Any]:
    """`annotations` has all triples. A predicate that `classifier` does not list has an edge type above its own."""
    ranks = []
    baseline_ranks = []
    correct_edge_count = edge_count = pair_count = 0
    for examples in annotations.iterate_examples(annotations.images):
        subject, target = examples.pairs
        score = classifier.score_pairs(examples.data, subject, target)
        predicate = classifier.predict_predicates(examples.data, *examples.pairs[:, examples.annotated])
        ranks.append(_rank_triples(examples, score, predicate))
        if baseline is not None:
            baseline_ranks.append(_rank_triples(examples, *baseline.predict_relations(annotations.regions, examples)))
        non_loop_mask = subject != target
        edges = classifier.select_edges(examples.data, subject, score)
        edge_mask = torch.zeros_like(non_loop_mask).index_fill(0, edges, True) & non_loop_mask
        correct_edge_count += int((edge_mask[examples.annotated] & (predicate == examples.predicate)).sum())
        edge_count += int(edge_mask.sum())
        pair_count += int(non_loop_mask.sum())

    rows = [annotations.rows[image] for image in annotations.images.tolist()]
    images = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    triples = np.concatenate(rows)
    matched_mask = get_matched_mask(triples)
    listed_mask = triples[:, 2] <= len(classifier.spec.predicates)
    listed_count = int(listed_mask.sum())

    def compute_metrics(matched_ranks: list[np.ndarray]) -> dict[str, float]:
        triple_ranks = np.full(len(triples), _MISSED)
        triple_ranks[matched_mask] = np.concatenate(matched_ranks)
        return compute_predcls_metrics(images, triples[:, 2], triple_ranks)

    return {
        "classifier": compute_metrics(ranks),
        "frequency_baseline": None if baseline is None else compute_metrics(baseline_ranks),
        "recall": _to_percent((np.concatenate(ranks) < _MISSED).sum() / max(1, listed_count)),
        "recall_in_graph": _to_percent(correct_edge_count / max(1, listed_count)),
        "edges_per_image": round(edge_count / len(rows), 2),
        "density": _to_percent(edge_count / max(1, pair_count)),
        "images": len(rows),
        "triples": listed_count,
        "matched": int((matched_mask & listed_mask).sum()),
        "unlisted": len(triples) - listed_count,
    }


def _rank_triples(examples: Examples, score: Tensor, predicate: Tensor) -> np.ndarray:
    """Return the rank of each annotated pair in its image, or `_MISSED` if `predicate` is wrong."""
    subject, target = examples.pairs
    rank = rank_within_groups(examples.data.batch[subject], score.masked_fill(subject == target, -0.5))
    return rank[examples.annotated].masked_fill(predicate != examples.predicate, _MISSED).cpu().numpy()


def compute_predcls_metrics(images: np.ndarray, predicates: np.ndarray, ranks: np.ndarray) -> dict[str, float]:
    """The arguments have an entry for each annotated triple. Recall at K is computed per image, then averaged."""
    counts = np.bincount(predicates)
    frequent = np.argsort(-counts, kind="stable")[:_MEAN_PREDICATE_COUNT]
    masks = [predicates == predicate for predicate in frequent if counts[predicate]]

    def compute_recall(cutoff: int, mask: np.ndarray | slice = slice(None)) -> float:
        triple_counts = np.bincount(images[mask])
        hit_counts = np.bincount(images[mask], ranks[mask] < cutoff)
        return (hit_counts[triple_counts > 0] / triple_counts[triple_counts > 0]).mean()

    is_correct = ranks < _MISSED
    metrics = {"accuracy": is_correct.mean(), "mean_accuracy": np.mean([is_correct[mask].mean() for mask in masks])}
    metrics |= {f"R@{cutoff}": compute_recall(cutoff) for cutoff in _CUTOFFS}
    metrics |= {f"mR@{cutoff}": np.mean([compute_recall(cutoff, mask) for mask in masks]) for cutoff in _CUTOFFS}
    return {name: _to_percent(value) for name, value in metrics.items()}


def _to_percent(fraction: float) -> float:
    return round(100 * float(fraction), 2)
