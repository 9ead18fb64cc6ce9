"""Running a custom graph builder as format 1 did."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch_geometric.data import Data

from relvqa.data.edges.builder import BuilderPipeline

EDGES_ONLY = "format_1_edges_only"  # the graph option that a migration writes


class EdgesOnly(nn.Module):
    """Runs a builder's `steps`, and keeps only the edges and edge types that they return."""

    def __init__(self, steps: Sequence[Any]) -> None:
        super().__init__()
        self.steps = list(steps)
        self.networks = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, data: Data) -> Data:
        output = data.clone()
        for step in self.steps:
            output = step(output)
        return data.update({key: output[key] for key in ("edge_index", "edge_type") if key in output})


def _keep_only_edges(builder: BuilderPipeline) -> None:
    builder.requires_grad_(False)
    builder.steps = [EdgesOnly(builder.steps)]


def split_builder_options(
    options: Mapping[str, Any],
) -> tuple[dict[str, Any], Callable[[BuilderPipeline], None] | None]:
    """Return the builder's arguments in `options`, and the function that adapts it in place if the run needs one."""
    arguments = dict(options)
    return arguments, _keep_only_edges if arguments.pop(EDGES_ONLY, False) else None
