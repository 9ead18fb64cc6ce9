"""A relation classifier: its network, the rule that selects its edges, and its directory."""

from dataclasses import asdict
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from relvqa.graphs.base import NO_EDGE
from relvqa.graphs.classifier_spec import FORMAT_VERSION, ClassifierSpec
from relvqa.graphs.feature_network import FeatureNetwork
from relvqa.graphs.name_network import NameNetwork
from relvqa.utils.errors import InputError, wrap_read_errors
from relvqa.utils.files import read_json, require_version, write_bytes, write_json

BUNDLED = "bundled"  # in place of a directory, selects the classifier that ships in the package


def rank_within_groups(group: Tensor, score: Tensor) -> Tensor:
    """Return the 0-based rank of each `score`, which is in [0, 1], among those of its `group`. The highest is first."""
    order = (group.double() * 2 - score).argsort(stable=True)
    groups = group[order]
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device) - torch.searchsorted(groups, groups)
    return rank


class RelationClassifier(nn.Module):
    """Predicts labeled edges with a `NameNetwork` if `spec.names` is set, and otherwise with a `FeatureNetwork`.

    A pair gets an edge, labeled with its most probable predicate, if its probability of any relation is at least
    `spec.threshold`, among the `spec.max_edges` highest of its subject, and then among the `spec.max_image_edges`
    highest of its image. `data` is an image or a batch, and the P pairs are `subject` -> `target`.
    """

    def __init__(self, spec: ClassifierSpec) -> None:
        super().__init__()
        self.spec = spec
        self.network: FeatureNetwork | NameNetwork = (
            FeatureNetwork(spec) if spec.names is None else NameNetwork(spec.names, spec.channels, len(spec.predicates))
        )

    @torch.no_grad()
    def score_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the probability [P] of any relation, which is 0 for a self-loop."""
        return self.network.score_pairs(data, subject, target) * (subject != target)

    @torch.no_grad()
    def predict_predicates(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the 1-based index [P] of the most probable predicate."""
        return self.network.classify_pairs(data, subject, target).argmax(1) + 1

    def select_edges(self, data: Data, subject: Tensor, score: Tensor) -> Tensor:
        """Return the indices of the pairs that get an edge, given the `score` of each from `score_pairs`."""
        edges = (score >= self.spec.threshold).nonzero()[:, 0]
        edges = edges[rank_within_groups(subject[edges], score[edges]) < self.spec.max_edges]
        if self.spec.max_image_edges is None:
            return edges
        image = torch.zeros_like(edges) if data.batch is None else data.batch[subject[edges]]
        return edges[rank_within_groups(image, score[edges]) < self.spec.max_image_edges]

    def predict_edge_types(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        edges = self.select_edges(data, subject, self.score_pairs(data, subject, target))
        predicates = self.predict_predicates(data, subject[edges], target[edges])
        return torch.full_like(subject, NO_EDGE).index_copy(0, edges, predicates)

    def save(self, directory: Path) -> None:
        write_bytes(directory / "weights.safetensors", safetensors.torch.save(self.network.state_dict()))
        write_json(directory / "classifier.json", asdict(self.spec))

    @classmethod
    def load(cls, source: str | Path = BUNDLED) -> Self:
        """Load the classifier in the directory `source`, or the bundled one for the string "bundled"."""
        directory = Path(__file__).with_name(BUNDLED) if source == BUNDLED else Path(source)
        if not (path := directory / "classifier.json").is_file():
            raise InputError(f"{directory}: holds no relation classifier; create one with `relvqa relations train`")
        spec = read_json(path, ClassifierSpec)
        require_version(path, spec.format_version, FORMAT_VERSION)
        classifier = cls(spec)
        with wrap_read_errors(weights := directory / "weights.safetensors"):
            classifier.network.load_state_dict(safetensors.torch.load_file(weights))
        return classifier.eval()
