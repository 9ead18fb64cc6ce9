"""`--conv`: a PyG layer, or a user's, as a model's relation layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from relvqa.data.batching.batch import Batch
from relvqa.models.regions import compute_centers, get_edges
from relvqa.models.sizes import Sizes
from relvqa.nn.conv.adapter import PYG_CONVS, ConvAdapter
from relvqa.plugins import find_class

ConvFactory = Callable[..., ConvAdapter]  # takes the `channels`, `question_channels` and `heads` of `ConvAdapter`


def find_conv_factory(conv: str | None, options: dict[str, Any] | None, sizes: Sizes) -> ConvFactory | None:
    """Resolve a model's options `conv` and `conv_options`. None selects the model's own layer."""
    if conv is None:
        if options:
            raise ValueError("conv_options needs a layer to be named with conv")
        return None
    if sizes.graph == "none":
        raise ValueError("conv needs a graph")
    layer = find_class(conv, nn.Module, "layer", PYG_CONVS)
    return partial(ConvAdapter, layer, num_relations=sizes.num_relations, edge_dim=sizes.edge_channels, options=options)


def run_conv(layer: ConvAdapter, x: Tensor, question: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
    geometry = {"box": batch.box, "pos": compute_centers(batch)} if layer.needs_boxes else {}
    return layer(x, get_edges(batch), question, batch.regions, rows, **geometry)
