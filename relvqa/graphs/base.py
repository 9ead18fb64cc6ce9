"""The base class of the built-in builders, which label every ordered pair of an image's regions."""

import copy

from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import BaseTransform

from relvqa.utils.packing import Segments

SELF_LOOP = "identical"  # the name of edge type 0
NO_EDGE = -1
WHOLE_PHOTO = "whole photo"  # the name of the first region that `relvqa extract` gives each photo


def get_node_image_sizes(data: Data) -> Tensor:
    """Return the width and height [N, 2] of each node's image."""
    if "box" not in data or "image_size" not in data:
        raise ValueError("this builder needs `box` [N, 4] (xyxy, pixels) and `image_size` [[width, height]]")
    size = data.image_size.view(-1, 2).float()
    return size.expand(len(data.box), 2) if data.batch is None else size.index_select(0, data.batch)


class GraphBuilder(BaseTransform):
    """A transform of one image or of a `Batch`. A subclass defines `labels` and `label_pairs`."""

    labels: tuple[str, ...] = (SELF_LOOP,)

    @property
    def num_relations(self) -> int:
        return len(self.labels)

    def label_pairs(self, data: Data, subject: Tensor, target: Tensor) -> Tensor:
        """Return the type of each edge `subject` -> `target`, or -1 for no edge. Self-loops always become type 0."""
        raise NotImplementedError

    def forward(self, data: Data) -> Data:
        nodes = data.box if "box" in data else data.x
        graph_count = 1 if data.batch is None else len(data.batch.bincount())
        pairs = Segments.without_blocks(data.batch, nodes, graph_count).list_pairs()
        edge_type = self.label_pairs(data, pairs[0], pairs[1]).long() * (pairs[0] != pairs[1])
        edges = (edge_type != NO_EDGE).nonzero().squeeze(1)
        data.edge_index = pairs.gather(1, edges.expand(2, -1))
        data.edge_type = edge_type.index_select(0, edges)
        return _recollate_edges(data) if isinstance(data, Batch) and "ptr" in data else data


def _recollate_edges(batch: Batch) -> Batch:
    """Return `batch` collated again, so that `batch[i]` and `to_data_list` include its new edges."""
    edge_index = batch.pop("edge_index")
    edge_type = batch.pop("edge_type")
    structure = copy.copy(batch)
    if batch.x is not None and batch.x.dim() == 2:
        structure.x = batch.x[:, :0]  # collation needs only the row counts, and would copy the features
    try:
        graphs = structure.to_data_list()
    except RuntimeError:  # `from_data_list` did not create it, so it could not be separated before either
        return batch.update({"edge_index": edge_index, "edge_type": edge_type})
    counts = batch.batch[edge_index[0]].bincount(minlength=len(graphs)).tolist()
    indices = (edge_index - batch.ptr[batch.batch[edge_index]]).split(counts, dim=1)
    for graph, index, types in zip(graphs, indices, edge_type.split(counts), strict=True):
        graph.update({"edge_index": index, "edge_type": types})
    return Batch.from_data_list(graphs).update(batch)  # `update` restores `x`, and attributes set after collation
