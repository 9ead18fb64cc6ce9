"""Realigning per-edge values after the PyG transforms that replace `edge_index` and ignore `edge_type`."""

import torch
from torch import Tensor
from torch_geometric.data import Data

_NEW_SELF_LOOP = {"edge_type": 0, "edge_attr": 0, "edge_weight": 1}


def has_stale_types(item: Data, original: Data) -> bool:
    """Whether `item` has the `edge_type` of `original`, and other edges."""
    if "edge_type" not in item or item.edge_type is not original.get("edge_type"):
        return False
    return item.edge_index is not None and not torch.equal(item.edge_index, original.edge_index)


def realign_edge_values(item: Data, original: Data) -> None:
    """Update the values that `item` shares with `original`, if only self-loops or isolated nodes differ."""
    if not has_stale_types(item, original):
        return
    source = _find_source_edges(item, original)
    if source is None:
        return
    for key, fill in _NEW_SELF_LOOP.items():
        if (values := item.get(key)) is not None and values is original.get(key):
            item[key] = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[source]


def _find_source_edges(item: Data, original: Data) -> Tensor | None:
    """Each edge's index in `original`, or -1 for a new self-loop. None if other edges changed."""
    old_edges, new_edges = original.edge_index, item.edge_index
    old_index = torch.arange(old_edges.shape[1], device=old_edges.device)
    if item.num_nodes != original.num_nodes:  # `RemoveIsolatedNodes` renumbers the nodes in order
        return old_index if torch.equal(new_edges, old_edges.unique(return_inverse=True)[1]) else None
    old_loop, new_loop = old_edges[0] == old_edges[1], new_edges[0] == new_edges[1]
    if not torch.equal(new_edges[:, ~new_loop], old_edges[:, ~old_loop]):
        return None
    loop_by_node = old_index.new_full((item.num_nodes,), -1)
    loop_by_node[old_edges[0, old_loop]] = old_index[old_loop]
    return loop_by_node[new_edges[0]].masked_scatter(~new_loop, old_index[~old_loop])
