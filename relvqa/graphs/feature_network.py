"""The network that classifies the relation between two regions from their features."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from relvqa.graphs.base import get_node_image_sizes
from relvqa.graphs.classifier_spec import ClassifierSpec
from relvqa.nn.dropout import Dropout
from relvqa.utils.boxes import SIGNED_GEOMETRY_CHANNELS, average_in_boxes, box_union, signed_geometry
from relvqa.utils.errors import InputError

_CHUNK_SIZE = 16384  # pairs scored at once


class FeatureNetwork(nn.Module):
    """p(i, j) = softmax(MLP(S v_i + O v_j + G g_ij)), with signed geometry g_ij. Class 0 is no relation.

    S and O are applied once per region, not per pair. With `spec.union_channels`, the sum also includes U u_ij,
    where u_ij is the mean of `data.grid` in the pair's union box.
    """

    def __init__(self, spec: ClassifierSpec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.channels
        self.subject = nn.Linear(spec.region_channels, width)
        self.object = nn.Linear(spec.region_channels, width)
        self.geometry = nn.Linear(SIGNED_GEOMETRY_CHANNELS, width)
        self.union = nn.Linear(spec.union_channels, width, bias=False) if spec.union_channels else None
        self.head = nn.Sequential(
            *(nn.ReLU(), Dropout(0.2), nn.Linear(width, width)),
            *(nn.ReLU(), Dropout(0.2), nn.Linear(width, len(spec.predicates) + 1)),
        )

    def forward(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the logits [P, predicates + 1] of the P pairs `subject` -> `target` in `data`, an image or a batch."""
        image_size = get_node_image_sizes(data)
        x = data.x
        if x.shape[1] != self.spec.region_channels:
            raise InputError(f"the relation classifier needs x of width {self.spec.region_channels}; got {x.shape[1]}")
        x = x.float() * self.spec.feature_scale
        box = data.box.float()
        subjects = self.subject(x)
        objects = self.object(x)
        logits = []
        grid = self._project_grid(data)
        for i, j in zip(subject.split(_CHUNK_SIZE), target.split(_CHUNK_SIZE), strict=True):
            geometry = self.geometry(signed_geometry(box[i], box[j], image_size[i]))
            if grid is not None:
                image = torch.zeros_like(i) if data.batch is None else data.batch[i]
                union_box = box_union(box[i], box[j]) / image_size[i].repeat(1, 2)
                geometry = geometry + average_in_boxes(grid, image, union_box)
            logits.append(self.head(subjects.index_select(0, i) + objects.index_select(0, j) + geometry))
        return torch.cat(logits)

    def _project_grid(self, data: Data) -> Tensor | None:
        """Apply U to the grid cells. U is linear, so it commutes with the mean over each pair's union box."""
        if self.union is None:
            return None
        if "grid" not in data or data.grid.shape[-1] != self.spec.union_channels:
            raise InputError(
                f"the relation classifier reads union boxes, and needs a grid {self.spec.union_channels} wide "
                "stored with the regions, as `relvqa extract` writes it"
            )
        return self.union(data.grid.float() * self.spec.feature_scale)

    def score_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the probability [P] of any relation."""
        return 1 - self(data, subject, target).softmax(1)[:, 0]

    def classify_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the logits [P, predicates], given that each pair has a relation."""
        return self(data, subject, target)[:, 1:]

    def compute_loss(self, data: Data, pairs: Tensor, edge_type: Tensor) -> Tensor:
        """`edge_type` [P] has the 1-based predicate of each of `pairs` [2, P], or 0 for no relation."""
        return nn.functional.cross_entropy(self(data, *pairs), edge_type)
