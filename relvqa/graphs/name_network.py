"""The network that classifies the relation between two regions from their names and boxes."""

from itertools import chain

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from relvqa.graphs.base import WHOLE_PHOTO, get_node_image_sizes
from relvqa.graphs.classifier_spec import NameSpec
from relvqa.graphs.word_vectors import WordVectors
from relvqa.nn.dropout import Dropout
from relvqa.nn.linear import Linear
from relvqa.utils.boxes import SIGNED_GEOMETRY_CHANNELS, signed_geometry
from relvqa.utils.errors import InputError

_CHUNK_SIZE = 8192  # pairs scored at once
_SCORE_CHANNELS = 64
_AFFINITY_CHANNELS = 32
_CONTEXT_CHANNELS = 48
_NAME_DROPOUT = 0.04


def list_node_names(data: Data) -> list[str]:
    """Return the name of each node of an image or a batch: its first term or, without `terms`, its entry in `names`."""
    names = data.get("terms") or data.get("names") or []
    if "ptr" in data:  # collation nests the list of each image
        names = list(chain.from_iterable(names))
    if len(names) != len(data.box):
        raise InputError(
            f"this relation classifier needs `names`, a list with one string for each of the {len(data.box)} boxes; "
            f"got {len(names)}"
        )
    return [name if isinstance(name, str) else next(iter(name), "") for name in names]


class NameNetwork(nn.Module):
    """Two heads on fixed word vectors v and signed geometry g_ij:

        p(relation | i, j) = sigmoid(MLP(s(v_i) + o(v_j) + G g_ij) + a(v_i) . b(v_j))
        p(predicate | relation, i, j) = softmax(MLP(W [v_i; v_j; c] + MLP(g_ij)))

    c is the normalized sum of the word vectors in the image. The first head is narrow, as it runs on every pair. The
    second runs only on the pairs that get an edge.
    """

    def __init__(self, spec: NameSpec, width: int, predicate_count: int) -> None:
        super().__init__()
        self.word_vectors = WordVectors(spec.words, spec.word_channels)
        self.roles = nn.Sequential(
            Linear(spec.word_channels, 128), nn.ReLU(), Linear(128, 2 * (_SCORE_CHANNELS + _AFFINITY_CHANNELS))
        )
        self.score_geometry = Linear(SIGNED_GEOMETRY_CHANNELS, _SCORE_CHANNELS)
        self.score_head = nn.Sequential(nn.ReLU(), Linear(_SCORE_CHANNELS, 32), nn.ReLU(), Linear(32, 1))
        self.pair = Linear(2 * spec.word_channels + min(_CONTEXT_CHANNELS, spec.word_channels), width)
        self.geometry = nn.Sequential(Linear(SIGNED_GEOMETRY_CHANNELS, 96), nn.ReLU(), Linear(96, width))
        self.hidden = nn.Sequential(nn.SiLU(), Dropout(0.25), Linear(width, width), nn.SiLU(), Dropout(0.25))
        self.output = Linear(width, predicate_count)

    def _embed_names(self, data: Data) -> Tensor:
        vectors = self.word_vectors(list_node_names(data))
        if self.training:  # the zero vector is that of an unknown name
            vectors = vectors * (torch.rand_like(vectors[:, :1]) >= _NAME_DROPOUT)
        return vectors

    def _compute_relation_logits(self, data: Data, vectors: Tensor, subject: Tensor, target: Tensor) -> Tensor:
        subjects, objects = (roles.contiguous() for roles in self.roles(vectors).chunk(2, dim=1))
        logits = []
        for i, j in zip(subject.split(_CHUNK_SIZE), target.split(_CHUNK_SIZE), strict=True):
            s, a = subjects.index_select(0, i).split([_SCORE_CHANNELS, _AFFINITY_CHANNELS], dim=1)
            o, b = objects.index_select(0, j).split([_SCORE_CHANNELS, _AFFINITY_CHANNELS], dim=1)
            hidden = s + o + self.score_geometry(_compute_geometry(data, i, j))
            logits.append(self.score_head(hidden)[:, 0] + (a * b).sum(1))
        return torch.cat(logits)

    def _compute_predicate_logits(self, data: Data, vectors: Tensor, subject: Tensor, target: Tensor) -> Tensor:
        image = subject.new_zeros(len(vectors)) if data.batch is None else data.batch
        context = scatter(vectors[:, :_CONTEXT_CHANNELS], image)  # the leading principal components
        context = nn.functional.normalize(context, dim=1) * _CONTEXT_CHANNELS**0.5 / 2
        names = torch.cat([vectors[subject], vectors[target], context[image[subject]]], dim=1)
        return self.output(self.hidden(self.pair(names) + self.geometry(_compute_geometry(data, subject, target))))

    def score_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the probability [P] of any relation. The region of the whole photo is not an object, and has none."""
        logits = self._compute_relation_logits(data, self._embed_names(data), subject, target)
        is_object = torch.tensor([name != WHOLE_PHOTO for name in list_node_names(data)], device=subject.device)
        return logits.sigmoid() * (is_object[subject] & is_object[target])

    def classify_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the logits [P, predicates], given that each pair has a relation."""
        return self._compute_predicate_logits(data, self._embed_names(data), subject, target)

    def compute_loss(self, data: Data, pairs: Tensor, edge_type: Tensor) -> Tensor:
        """`edge_type` [P] has the 1-based predicate of each of `pairs` [2, P], or 0 for no relation."""
        vectors = self._embed_names(data)
        is_related = edge_type > 0
        relation_logits = self._compute_relation_logits(data, vectors, *pairs)
        predicate_logits = self._compute_predicate_logits(data, vectors, *pairs[:, is_related])
        relation_loss = nn.functional.binary_cross_entropy_with_logits(relation_logits, is_related.float())
        return relation_loss + nn.functional.cross_entropy(predicate_logits, edge_type[is_related] - 1)


def _compute_geometry(data: Data, subject: Tensor, target: Tensor) -> Tensor:
    box = data.box.float()
    image_size = get_node_image_sizes(data).index_select(0, subject)
    return signed_geometry(box.index_select(0, subject), box.index_select(0, target), image_size)
