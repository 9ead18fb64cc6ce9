"""A PyG layer as a replacement for ReGAT's relation layer."""

import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.attention.labeled import Edges
from relvqa.nn.conv.presets import EDGE_ATTR_CONVS, UNSUPPORTED_REASONS, build_mlp, build_preset_arguments
from relvqa.nn.linear import ConditionedLinear
from relvqa.utils.errors import InputError
from relvqa.utils.options import convert_value
from relvqa.utils.packing import Segments

PYG_CONVS: dict[str, type[nn.Module]] = {
    name: getattr(torch_geometric.nn.conv, name) for name in torch_geometric.nn.conv.__all__
}

_UNLABELED_TYPE_COUNT = 2  # the self-loop, and any other edge
_EDGE_DIM_NAMES = ("edge_dim", "in_edge_channels")  # constructor parameters for the width of `edge_attr`
_MODEL_PARAMETERS = ("in_channels", "out_channels", "channels", "num_relations", "question_channels", *_EDGE_DIM_NAMES)
_FORWARD_INPUTS = (*Edges._fields, "x", "x_0", "batch", "question", "box", "pos")
_OPTION_TYPES = (int, float, bool, str, inspect.Parameter.empty)


def _get_named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self"}


def _get_constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the constructor parameters of `cls`, and those of the base classes that its `**kwargs` reach."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            constructor = vars(base)["__init__"]
            parameters = _get_named_parameters(constructor) | parameters
            if inspect.getfullargspec(constructor).varkw is None:
                break
    return parameters


def _list_missing_arguments(function: Callable[..., Any], supplied: Container[str]) -> list[inspect.Parameter]:
    parameters = _get_named_parameters(function).values()
    return [p for p in parameters if p.default is p.empty and p.name not in supplied]


def _require_supported_inputs(conv: type[nn.Module]) -> None:
    if conv in UNSUPPORTED_REASONS:
        raise InputError(f"--conv {conv.__name__} is not supported: {UNSUPPORTED_REASONS[conv]}")
    if missing := _list_missing_arguments(conv.forward, _FORWARD_INPUTS):
        raise InputError(
            f"--conv {conv.__name__} is not supported: its forward() requires {', '.join(p.name for p in missing)}, "
            f"and the available inputs are {', '.join(_FORWARD_INPUTS)}"
        )


def _require_constructor_arguments(conv: type[nn.Module], arguments: Mapping[str, Any]) -> None:
    missing = _list_missing_arguments(conv.__init__, {*arguments, "out_channels"})
    if objects := [p.name for p in missing if p.annotation not in _OPTION_TYPES and not isinstance(p.annotation, str)]:
        raise InputError(
            f"--conv {conv.__name__} requires Python objects as {', '.join(objects)}; "
            "pass them from the constructor of a subclass, and use --conv file.py:Class"
        )
    if missing:
        raise InputError(f"--conv {conv.__name__} requires {', '.join(f'--conv-options.{p.name}' for p in missing)}")


def _convert_options(name: str, options: Mapping[str, Any], parameters: dict[str, inspect.Parameter]) -> dict[str, Any]:
    """Validate `options` against the constructor `parameters` of the layer `name`, and convert their values."""
    valid_keys = [key for key in parameters if key not in _MODEL_PARAMETERS]
    converted = {}
    for key, value in options.items():
        if key not in valid_keys:
            raise InputError(f"{name} has no option {key!r}; its options are {', '.join(valid_keys) or 'none'}")
        label = f"{name}'s option {key}"
        if parameters[key].annotation is Tensor and not isinstance(value, Tensor):
            converted[key] = torch.tensor(convert_value(value, list[float], label))
        else:
            converted[key] = convert_value(value, parameters[key].annotation, label)
        if key in ("cached", "is_sorted") and converted[key]:
            raise InputError(f"{label} must be false: every batch has new, unsorted edges")
    return converted


class ConvAdapter(nn.Module):
    """out = relu( conv(W [x_i; q], edges) ), where the signatures of `conv` determine how it is built and called.

    The layer gets the graph's edges without padding, so a message flows from subject to object, and adds no
    self-loops. Labels are passed as `edge_type` if `forward` has that parameter, and otherwise as one-hot columns
    before `edge_attr`. Without an `edge_weight` parameter, the weights multiply `edge_attr`. An input that cannot be
    passed in any form is an error. `forward` may also take `batch`, `question`, `box`, `pos` (centers) and `x_0`.

    Args:
        conv: The layer's class.
        channels: The width of x and of the output. Heads that the layer concatenates share it.
        question_channels: The width of q. With 0, the nodes are not conditioned on the question.
        num_relations: The number of edge types, or 0 for the implicit graph, which gets all pairs as edges.
        heads: The number of heads, if the layer has any.
        edge_dim: The width of `edge_attr`, if the graph has it.
        labels: False replaces the labels by 0 for a self-loop and 1 for any other edge.
        options: Further arguments for the layer's constructor.

    Shapes: x [N, channels], question [B, question_channels] -> [N, channels]
    """

    capturable = False  # it drops the padding edges, so its shapes vary

    def __init__(
        self,
        conv: type[nn.Module],
        channels: int,
        question_channels: int,
        num_relations: int,
        heads: int = 1,
        *,
        edge_dim: int | None = None,
        labels: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        _require_supported_inputs(conv)
        self.name = conv.__name__
        self.implicit = num_relations == 0
        self.labels = labels
        self.num_relations = num_relations if num_relations and labels else _UNLABELED_TYPE_COUNT
        self.input_names = set(_get_named_parameters(conv.forward))
        if conv in EDGE_ATTR_CONVS:
            self.input_names.add("edge_attr")  # GPSConv forwards it through **kwargs
        self.needs_boxes = bool(self.input_names & {"box", "pos"})

        parameters = _get_constructor_parameters(conv)
        takes_edge_width = conv in EDGE_ATTR_CONVS or any(name in parameters for name in _EDGE_DIM_NAMES)
        takes_attributes = "edge_attr" in self.input_names and takes_edge_width
        self.one_hot_labels = takes_attributes and "edge_type" not in self.input_names
        if edge_dim and not takes_attributes:
            raise InputError(f"{self.name} takes no `edge_attr` with an `edge_dim`, and this graph has edge attributes")
        if self.num_relations > _UNLABELED_TYPE_COUNT and not (self.one_hot_labels or "edge_type" in self.input_names):
            raise InputError(
                f"{self.name} takes neither `edge_type` nor `edge_attr`, so it cannot read this graph's labels; "
                "to ignore the labels, pass --options.label_bias false"
            )

        edge_width = (edge_dim or 0) + (self.num_relations if self.one_hot_labels else 0)
        supplied = {
            "in_channels": channels,
            "channels": channels,
            "question_channels": question_channels,
            "num_relations": self.num_relations,
            "heads": heads,
            "add_self_loops": False,
            **dict.fromkeys(_EDGE_DIM_NAMES, edge_width or None),
        }
        if "nn" in parameters and parameters["nn"].default is inspect.Parameter.empty:
            # As in GINConv. It is lazy for the layers that call it on two concatenated rows.
            supplied["nn"] = build_mlp(channels if takes_attributes else -1, channels)
        supplied |= build_preset_arguments(conv, channels, edge_width, heads)
        arguments = {name: value for name, value in supplied.items() if name in parameters}
        arguments |= _convert_options(self.name, options or {}, parameters)
        _require_constructor_arguments(conv, arguments)
        self.condition = ConditionedLinear(channels, question_channels, channels)
        inputs = self._create_dummy_inputs(channels, question_channels, edge_dim)
        self.conv = self._build_conv(conv, arguments, "out_channels" in parameters, inputs)

    def _create_dummy_inputs(self, channels: int, question_channels: int, edge_dim: int | None) -> dict[str, Any]:
        nodes = Segments.from_counts([2])
        edge_index = nodes.list_pairs()
        edges = Edges(edge_index, torch.zeros_like(edge_index[0]), torch.zeros(4, edge_dim) if edge_dim else None)
        geometry = {"box": torch.tensor([[0.0, 0, 1, 1], [1, 1, 2, 2]]), "pos": torch.eye(2)}
        return self._select_inputs(torch.zeros(2, channels), edges, torch.zeros(1, question_channels), nodes, geometry)

    def _build_conv(self, conv: type, arguments: dict[str, Any], has_width: bool, inputs: dict[str, Any]) -> nn.Module:
        """Build the layer and run it on `inputs`, to detect concatenated heads and to materialize lazy weights."""
        channels = self.condition.node.out_features

        def build_and_run(out_channels: int) -> tuple[nn.Module, int]:
            try:
                layer = conv(**arguments, **({"out_channels": out_channels} if has_width else {}))
                with torch.no_grad():
                    width = layer.eval()(**inputs).shape[1]
            except ImportError as error:
                raise InputError(f"--conv {self.name} requires a package that is not installed: {error}") from error
            except Exception as error:
                raise InputError(f"{self.name} failed on a dummy graph: {type(error).__name__}: {error}") from error
            return layer.train(), width

        layer, width = build_and_run(channels)
        copies = width // channels
        if copies > 1 and channels % copies == 0:
            layer, width = build_and_run(channels // copies)
        if width != channels:
            raise InputError(
                f"{self.name} cannot give {channels} channels: it returns {width}. If it concatenates outputs, set "
                f"their number to a divisor of {channels}, as with --conv-options.heads or --conv-options.powers"
            )
        return layer

    def reset_parameters(self) -> None:
        reset(self.condition)
        reset(self.conv)

    def forward(
        self, x: Tensor, edges: Edges, question: Tensor, nodes: Segments, rows: Tensor | None = None, **geometry: Tensor
    ) -> Tensor:
        """`geometry` holds `box` and `pos`, for a layer that takes them. For `rows`, see `ConditionedLinear`."""
        dtype = self.condition.node.weight.dtype
        conditioned = self.condition(x, question, nodes, rows).to(dtype)
        edges = self._remove_padding(edges, nodes)
        inputs = self._select_inputs(conditioned, edges, question.to(dtype), nodes, geometry)
        # Some of PyG's layers fail under autocast, and in bf16 a CPU keeps a kernel for every number of edges.
        with torch.autocast(x.device.type, enabled=False):
            return self.conv(**inputs).relu()

    def _remove_padding(self, edges: Edges, nodes: Segments) -> Edges:
        """Return `edges` without its padding entries. It synchronizes with the device."""
        if self.implicit:
            edge_index = nodes.list_pairs()
            return Edges(edge_index, (edge_index[0] != edge_index[1]).long())
        keep_index = edges.mask.nonzero().squeeze(1)
        edge_index = edges.edge_index[:, keep_index]
        edge_type = edges.edge_type[keep_index] if self.labels else (edge_index[0] != edge_index[1]).long()
        features = (None if tensor is None else tensor[keep_index] for tensor in (edges.edge_attr, edges.edge_weight))
        return Edges(edge_index, edge_type, *features)

    def _select_inputs(
        self, x: Tensor, edges: Edges, question: Tensor, nodes: Segments, geometry: dict[str, Tensor]
    ) -> dict[str, Any]:
        edge_index, edge_type, edge_attr, edge_weight = edges
        if self.one_hot_labels:
            one_hot = (edge_type.unsqueeze(1) == torch.arange(self.num_relations, device=x.device)).to(x.dtype)
            edge_attr = one_hot if edge_attr is None else torch.cat([one_hot, edge_attr.to(x.dtype)], dim=1)
        if edge_weight is not None and "edge_weight" not in self.input_names:
            if edge_attr is None:
                raise InputError(f"{self.name} takes no `edge_weight`, and this graph has edge weights")
            edge_attr = edge_attr * edge_weight.unsqueeze(1)
        available = Edges(edge_index, edge_type, edge_attr, edge_weight)._asdict() | geometry
        available |= {"x": x, "x_0": x, "batch": nodes.batch, "question": question}
        return {name: value for name, value in available.items() if name in self.input_names}
