"""Making the digests in an earlier format's `run.json` and `result.json` comparable with current ones."""

from collections.abc import Mapping
from typing import Any

from relvqa.data.edges.base import CompositeEdgeSource
from relvqa.data.edges.predicted import hash_classifier
from relvqa.data.loading.loader import BatchLoader
from relvqa.data.questions.vocabulary import Vocabulary
from relvqa.graphs import RelationClassifier
from relvqa.runs.migrations.fingerprint import compute_fingerprint

_CLASSIFIER = "relation classifier's weights"
_NOT_IN_FORMAT_1 = "word vectors", "values in", "source files"


def _has_summed_edge_digests(header: Mapping[str, Any], graph: CompositeEdgeSource) -> bool:
    """Format 2 summed a builder's floating-point outputs, which are now hashed. Its source digest still compares."""
    return header["format_version"] == 2 and bool(graph.edge_channels or graph.weighted or graph.nodes is not None)


def upgrade_result(result: dict[str, Any], header: Mapping[str, Any], graph: CompositeEdgeSource) -> None:
    """Remove the edge digests that cannot be recomputed from `result`, in place. `header` is the run's `run.json`."""
    is_rescored = "training_caveats" in result  # rescoring rewrites `result.json` in format 3, but not `run.json`
    if _has_summed_edge_digests(header, graph) and not is_rescored:
        for digests in result.get("scored_on", {}).values():
            digests.pop("edges", None)


def get_comparable_digests(
    header: Mapping[str, Any],
    made_from: Mapping[str, str],
    train_loader: BatchLoader,
    vocabulary: Vocabulary,
    classifier: RelationClassifier | None,
    is_finished: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the digests in `header`, and the same digests of the current inputs, which gave `made_from`."""
    if _has_summed_edge_digests(header, train_loader.source.graph):
        return _drop_edge_digests(header["made_from"]), _drop_edge_digests(made_from)
    if header["format_version"] > 1:
        return header["made_from"], dict(made_from)

    stored = {f"training {part}": value for part, value in header["fingerprint"].items()}
    current = {f"training {part}": value for part, value in compute_fingerprint(train_loader, vocabulary).items()}
    if classifier is not None and _CLASSIFIER in made_from:
        stored[_CLASSIFIER] = hash_classifier(classifier)
        current[_CLASSIFIER] = made_from[_CLASSIFIER]
    if is_finished:  # its score is reused only if every input can be checked
        unrecorded = [name for name in made_from if name.startswith(_NOT_IN_FORMAT_1)]
        current |= {f"{name}, which format 1 did not record, may": made_from[name] for name in unrecorded}
    return stored, current


def _drop_edge_digests(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in digests.items() if not name.startswith(("training edges", "val edges"))}
