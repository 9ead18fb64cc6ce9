"""Validation of the inputs of the graph layers."""

import torch
from torch import Tensor

from relvqa.nn.attention.labeled import Edges
from relvqa.nn.fast import is_fast_path
from relvqa.utils.packing import Segments
from relvqa.utils.tracing import is_func_transformed

# Up to this many nodes, one matrix for the whole batch is faster than grouping the graphs into padded blocks.
_MAX_UNBLOCKED_NODES = 96


def prepare_nodes(
    x: Tensor, question: Tensor | None, batch: Tensor | Segments | None, rows: Tensor | None, question_channels: int
) -> tuple[Segments, Tensor]:
    """Return PyG's `batch` vector as `Segments`, and `question`, which defaults to zeros."""
    if isinstance(x, tuple | list):
        raise ValueError(
            "`x` must be one tensor [N, in_channels], not a pair (x_src, x_dst): both endpoints of an edge attend to "
            "each other, so bipartite input is not supported. Concatenate the two sets of nodes"
        )
    rows = x if rows is None else rows
    if question is None:
        if question_channels == -1:
            raise ValueError("with question_channels=-1, the first call needs a `question` to infer its width from")
        question = x.new_zeros(_count_graphs(batch), question_channels)
    # Blocks have shapes that depend on the values of `batch`, which `torch.compile` cannot trace.
    if is_fast_path() and rows.shape[0] > _MAX_UNBLOCKED_NODES:
        return Segments.from_batch(batch, rows, question.shape[0]), question
    return Segments.without_blocks(batch, rows, question.shape[0]), question


def _count_graphs(batch: Tensor | Segments | None) -> int:
    if isinstance(batch, Segments):
        return batch.size
    if batch is None or batch.shape[0] == 0:
        return 1
    # The node count is an upper bound that torch can trace.
    return batch.shape[0] if torch.compiler.is_compiling() else int(batch[-1]) + 1


def check_edges(
    edges: Edges, edge_dim: int | None, num_relations: int, batch: Tensor | Segments | None, nodes: Segments
) -> None:
    """Validate `edges`. `batch` is the caller's argument, and `nodes` holds its segments."""
    check_edge_shapes(edges, edge_dim)
    if not isinstance(batch, Segments):  # the loader's edges were checked when they were built
        _check_edge_values(edges, num_relations, nodes)


def check_edge_shapes(edges: Edges, edge_dim: int | None) -> None:
    """Raise a `ValueError` if a tensor of `edges` has the wrong shape."""
    edge_index, edge_type, _, edge_weight = edges
    if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_type.shape != edge_index.shape[1:]:
        shapes = f"{list(edge_index.shape)} and {list(edge_type.shape)}"
        raise ValueError(f"expected edge_index [2, E] and edge_type [E], not {shapes}")
    if edge_weight is not None and edge_weight.shape != edge_type.shape:
        raise ValueError(f"`edge_weight` must be {list(edge_type.shape)}, not {list(edge_weight.shape)}")
    edges.check_attributes(edge_dim)


def _check_edge_values(edges: Edges, num_relations: int, nodes: Segments) -> None:
    """Raise a `ValueError` for edges that would silently index the wrong row. It synchronizes with the device."""
    edge_index, edge_type, _, edge_weight = edges
    if torch.compiler.is_compiling() or edge_type.numel() == 0:
        return
    largest = int(edge_type.max())
    if largest >= num_relations:
        raise ValueError(
            f"edge type {largest} needs num_relations > {largest}, not {num_relations}; the self-loop's type 0 counts"
        )
    min_node, max_node = map(int, edge_index.aminmax())
    if min_node < 0 or max_node >= len(nodes.batch):
        raise ValueError(f"`edge_index` must lie in [0, {len(nodes.batch)}), but its range is [{min_node}, {max_node}]")
    if nodes.size > 1 and not torch.equal(*nodes.batch[edge_index].unbind(0)):
        raise ValueError("an edge of `edge_index` joins nodes of two different graphs")
    # The values of a tensor that `torch.vmap` has batched cannot be read.
    if edge_weight is not None and not is_func_transformed() and not (edge_weight >= 0).all():
        raise ValueError(f"`edge_weight` must be at least 0, but its minimum is {edge_weight.min().item()}")
