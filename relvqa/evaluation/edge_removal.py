"""Running a model without some of its edges, whether they are listed in the batch or are all pairs of regions."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from relvqa.data.batching.batch import PER_EDGE, Batch
from relvqa.models import Output, VQAModel
from relvqa.models.regions import get_edges
from relvqa.nn import ConvAdapter, Edges, GatedRelationConv, GraphHeads, ImplicitRelationConv, LabelledGraph

_PAIR_LAYERS = ImplicitRelationConv, GatedRelationConv, GraphHeads, ConvAdapter


def _reads_edge_list(model: VQAModel) -> bool:
    """Whether the batch lists the model's edges. Without `takes_padded_edges`, it lists even the implicit graph."""
    is_labeled = model.sizes is not None and model.sizes.num_relations > 0
    return is_labeled or (model.takes_edges and not model.takes_padded_edges)


def list_edges(model: VQAModel, batch: Batch) -> Edges:
    """Return the edges that `model` reads: those of `batch`, all pairs if a layer attends over them, or none."""
    if _reads_edge_list(model):
        return get_edges(batch)
    pairs = batch.regions.list_pairs()
    if not any(isinstance(layer, _PAIR_LAYERS) for layer in model.modules()):
        pairs = pairs[:, :0]
    return Edges(pairs, (pairs[0] != pairs[1]).long())


def _select_edges(inputs: dict[str, Any], keep_mask: Tensor) -> dict[str, Any]:
    """Return the edge tensors among `inputs`, with only the edges in `keep_mask`."""
    selected = {name: inputs[name][keep_mask] for name in PER_EDGE if inputs.get(name) is not None}
    return selected | ({"edge_index": inputs["edge_index"][:, keep_mask]} if "edge_index" in inputs else {})


def forward_with_edges(model: VQAModel, batch: Batch, edges: Edges, keep_mask: Tensor) -> Output:
    """Run `model.forward` with only the `edges` in `keep_mask` [E]. `edges` is `list_edges(model, batch)`."""
    if _reads_edge_list(model):
        return model.forward(replace(batch, **_select_edges(edges._asdict(), keep_mask)))

    # The batch has no edge list, so each kind of layer is restricted through its own interface.
    def restrict_conv(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        return arguments, keywords | _select_edges(keywords, keep_mask)

    def restrict_heads(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        sides = (getattr(arguments[-1], side, None) if arguments else None for side in ("receivers", "senders"))
        if any(side is not batch.regions for side in sides):
            return None
        undirected_mask = keep_mask & (edges.edge_index[0] <= edges.edge_index[1])  # it attends in both directions
        graph = LabelledGraph(batch.regions, directed=False, **_select_edges(edges._asdict(), undirected_mask))
        return *arguments[:-1], graph

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, ConvAdapter):
                stack.enter_context(layer.conv.register_forward_pre_hook(restrict_conv, with_kwargs=True))
            elif isinstance(layer, GraphHeads):
                stack.enter_context(layer.register_forward_pre_hook(restrict_heads))
            elif isinstance(layer, _PAIR_LAYERS):
                stack.callback(clear_masks, layer)
                set_masks(layer, keep_mask.float(), edges.edge_index, apply_sigmoid=False)
        return model.forward(batch)
