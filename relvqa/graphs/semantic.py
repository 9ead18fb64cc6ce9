"""The semantic graph, as predicted by a relation classifier."""

from pathlib import Path

from torch import Tensor
from torch_geometric.data import Data

from relvqa.graphs.base import SELF_LOOP, GraphBuilder
from relvqa.graphs.classifier import BUNDLED, RelationClassifier


class SemanticGraph(GraphBuilder):
    """An edge from subject to object wherever the classifier finds a relation, labeled by its predicate.

    Args:
        classifier: a `RelationClassifier`, or the directory that `relvqa relations train` wrote. The default is the
            bundled classifier, which reads the `names`, `box` and `image_size` of a `Data`.
    """

    def __init__(self, classifier: RelationClassifier | str | Path = BUNDLED) -> None:
        if not isinstance(classifier, RelationClassifier):
            classifier = RelationClassifier.load(classifier)
        self.classifier = classifier.eval()
        self.labels = (SELF_LOOP, *classifier.spec.predicates)

    def label_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        return self.classifier.to(subject.device).predict_edge_types(data, subject, target)
