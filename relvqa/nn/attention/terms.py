"""The terms that an edge's label and attributes add to its attention score and to its message."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch_geometric.utils import scatter

from relvqa.nn.attention.complete import get_matmul_dtype
from relvqa.nn.attention.labeled import LabelledGraph


@dataclass
class EdgeTerm:
    """table_label + matrix_side a, for each entry of a `LabelledGraph`, where a is the edge's `edge_attr`.

    The side is 0 where the subject attends to the object, and 1 where the object attends to the subject.

    Args:
        table: [1 or 2 sides, labels, H], or for messages [..., H, D].
        matrix: [2 sides, edge_dim, H], or likewise.
    """

    table: Tensor | None = None
    matrix: Tensor | None = None

    def compute_entries(self, graph: LabelledGraph) -> Tensor | None:
        """[2 E, H] or [2 E, H, D]"""
        term = None
        if self.table is not None:
            term = look_up_rows(self.table.flatten(0, 1), graph.get_table_rows(*self.table.shape[:2]))
        if self.matrix is not None:
            attributes = self._get_attributes(graph)
            with torch.autocast(attributes.device.type, enabled=False):
                projected = (attributes @ self.matrix.flatten(2)).flatten(0, 1).unflatten(1, self.matrix.shape[2:])
            term = projected if term is None else term + projected
        return term

    def add_messages(self, out: Tensor, weight: Tensor, graph: LabelledGraph) -> Tensor:
        """out_i + sum_j weight_ij term_ij. Labels and attributes are summed first, and then projected once per node.

        Shapes: out [N, H, D], weight [2 E, H] -> [N, H, D]
        """
        if self.table is not None and self._has_few_entries(graph):
            messages = look_up_rows(self.table.flatten(0, 1), graph.get_table_rows(*self.table.shape[:2]))
            out = out.index_add(0, graph.receiver, (weight.unsqueeze(2) * messages).to(out.dtype))
        elif self.table is not None:
            table = self.table.flatten(0, 1)
            slot = graph.receiver * len(table) + graph.get_table_rows(*self.table.shape[:2])
            mass = scatter(weight, slot, dim_size=graph.rows * len(table)).unflatten(0, (graph.rows, len(table)))
            out = out + project_heads(mass.permute(2, 0, 1).contiguous(), table, out)
        if self.matrix is not None:
            attributes = self._get_attributes(graph)
            slot = 2 * graph.receiver.view(2, -1) + torch.arange(2, device=out.device).unsqueeze(1)
            sums = [  # head by head, so that no tensor has size edges x heads x edge_dim
                scatter((head.view(2, -1, 1) * attributes).flatten(0, 1), slot.flatten(), dim_size=2 * graph.rows)
                for head in weight.unbind(1)
            ]
            matrix = self.matrix.flatten(0, 1)
            out = out + project_heads(torch.stack(sums).view(len(sums), graph.rows, len(matrix)), matrix, out)
        return out

    def _has_few_entries(self, graph: LabelledGraph) -> bool:
        """Whether a message for each entry costs less than a sum for each node and label, as in a scene graph."""
        assert self.table is not None
        sides, labels, _, width = self.table.shape
        # Symbolic sizes give False, which avoids a guard and with it a recompilation.
        return statically_known_true(graph.receiver.shape[0] * width < graph.rows * sides * labels)

    def _get_attributes(self, graph: LabelledGraph) -> Tensor:
        assert self.matrix is not None and graph.edges.edge_attr is not None
        return graph.edges.edge_attr.to(self.matrix.dtype)


def look_up_rows(table: Tensor, row: Tensor) -> Tensor:
    """`table[row]`, for a small table. On a GPU the gradient of a gather would be millions of colliding atomic adds."""
    if table.is_cpu:
        return table.index_select(0, row)
    return nn.functional.embedding(row, table.flatten(1)).unflatten(1, table.shape[1:])


def project_heads(rows: Tensor, matrix: Tensor, like: Tensor) -> Tensor:
    """Each head's rows times its own matrix: [H, N, C] and [C, H, D] -> [N, H, D], in the dtype of `like`."""
    dtype = get_matmul_dtype(like)
    with torch.autocast(like.device.type, enabled=False):
        return (rows.to(dtype) @ matrix.to(dtype).transpose(0, 1)).transpose(0, 1).to(like.dtype)


def create_optional_parameter(enabled: object, *shape: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape)) if enabled else None


def reset_matrices(*matrices: Tensor | None) -> None:
    """Initialize each [2, edge_dim, ...] matrix so that attributes of unit variance give terms of unit variance."""
    for matrix in matrices:
        if matrix is not None:
            nn.init.normal_(matrix, std=matrix.shape[1] ** -0.5)


def reset_edge_terms(layer: Any) -> None:
    """Initialize the label tables and the attribute matrices of `layer`."""
    for table in (layer.label_score, layer.label_value):
        if table is not None:
            nn.init.normal_(table, std=0.3)
    reset_matrices(layer.attr_score, layer.attr_value)
