"""Loading a user's graph builder, running it, and validating its output."""

import copy
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform, Compose

from relvqa.data.edges.base import MAX_LABELS
from relvqa.data.edges.random_state import save_random_state
from relvqa.data.edges.transforms import Transform, apply_transform_step, flatten_transform, get_transform_labels
from relvqa.data.image import MAX_REGIONS
from relvqa.data.question_graph import update_terms
from relvqa.plugins import get_short_name
from relvqa.plugins.instances import load_instance
from relvqa.plugins.loading import list_defined_classes, load_object, require_single
from relvqa.plugins.specs import PICKLE_SUFFIX
from relvqa.utils.boxes import box_center
from relvqa.utils.errors import InputError
from relvqa.utils.options import convert_value

# The attributes that a builder may return. Models do not read `pos`, which is an input for building edges.
_OUTPUT_KEYS = {"x", "box", "pos", "image_size", "names", "terms", "num_nodes"}
_OUTPUT_KEYS |= {"edge_index", "edge_type", "edge_attr", "edge_weight"}


def create_builder(spec: str, options: Mapping[str, Any], supplied: Mapping[str, int]) -> "BuilderPipeline":
    """Load the builder `spec`. Its constructor gets `options`, and those `supplied` arguments that it requires."""
    target = load_instance(spec) if spec.endswith(PICKLE_SUFFIX) else load_object(spec)
    if isinstance(target, types.ModuleType):
        target = _find_builder(target, spec)
    if inspect.isclass(target):
        if not issubclass(target, BaseTransform | nn.Module):
            raise InputError(f"{spec}: a graph builder must be a subclass of BaseTransform or of nn.Module")
        return BuilderPipeline(_instantiate_builder(target, spec, options, supplied), spec)
    if not callable(target):
        raise InputError(f"a graph builder must take and return a Data, which {target!r} does not")
    if options:
        raise InputError(f"{get_short_name(spec)} is already an instance, and takes no --graph-options")
    builder = BuilderPipeline(target, spec)
    return copy.deepcopy(builder) if builder.is_trainable else builder  # models must not share parameters


def _find_builder(module: types.ModuleType, spec: str) -> Any:
    instances = {name: item for name, item in vars(module).items() if isinstance(item, BaseTransform)}
    composed = {name: item for name, item in instances.items() if isinstance(item, Compose)}
    transforms = composed or list_defined_classes(module, BaseTransform) or instances
    candidates = transforms or list_defined_classes(module, nn.Module)
    return require_single(candidates, spec, "graph builder (a BaseTransform or an nn.Module)")


def _instantiate_builder(cls: type, spec: str, options: Mapping[str, Any], supplied: Mapping[str, int]) -> Transform:
    parameters = inspect.signature(cls).parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    arguments: dict[str, Any] = {name: value for name, value in supplied.items() if name in required}
    for name, value in options.items():
        annotation = parameters[name].annotation if name in parameters else inspect.Parameter.empty
        arguments[name] = convert_value(value, annotation, f"{spec}'s argument {name}")
    try:
        return cls(**arguments)
    except Exception as error:
        raise InputError(f"{spec}: cannot be built from --graph-options {dict(options)}: {error}") from error


class BuilderPipeline(nn.Module):
    """Runs a transform, or each step of a `Compose`, and raises `InputError` if the output is invalid."""

    def __init__(self, transform: Transform, spec: str) -> None:
        super().__init__()
        self.name = get_short_name(spec) if spec.endswith(PICKLE_SUFFIX) else spec
        self.steps = list(flatten_transform(transform))
        self.networks = nn.ModuleList(step for step in self.steps if isinstance(step, nn.Module))
        self.reads_question = any(getattr(step, "reads_question", False) for step in [transform, *self.steps])
        self.labels = get_transform_labels(transform)
        self.hides_boxes = False  # under `no-boxes` and `no-relations`: `x` must not depend on the boxes

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def forward(self, data: Data) -> Data:
        """Return the graph for `data`, one image without edges, which is not modified."""
        location = f"{self.name}, on image {data.image_id}"
        # Both runs start from the same random state, so only the boxes can make their nodes differ.
        random_state = save_random_state() if self.hides_boxes else None
        built = self._run_steps(data, location)
        try:
            _check_attributes(built, data)
            _check_nodes(built, data)
            check_edges(built, len(self.labels) or (2 if self.is_trainable else MAX_LABELS))
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
        if random_state is not None and not torch.equal(built.x, data.x):
            random_state.close()
            if not torch.equal(built.x, self._run_steps(_randomize_boxes(data), location).x.float()):
                raise InputError(
                    f"{location}: returned an `x` that depends on the boxes, so --control no-boxes and no-relations "
                    "cannot remove the geometry; put it in edge_attr instead"
                )
        return built

    def _run_steps(self, data: Data, location: str) -> Data:
        built = data.clone()  # a builder may write in place
        built.edge_index = data.x.new_zeros(2, 0, dtype=torch.long)
        try:
            for step in self.steps:
                has_labels = bool(self.labels) and isinstance(built, Data)
                built = apply_transform_step(step, built, has_labels) if has_labels else step(built)
        except Exception as error:
            raise InputError(f"{location}: {type(error).__name__}: {error}{self._format_hint(error, data)}") from error
        if not isinstance(built, Data):
            raise InputError(f"{location}: returned {type(built).__name__}; a builder returns its Data")
        return built

    def _format_hint(self, error: Exception, data: Data) -> str:
        description = getattr(error, "name", None) or str(error)
        names_question = any(key in description for key in ("text", "tokens", "question"))
        if names_question and isinstance(error, AttributeError | KeyError):
            return " (a builder gets the question as `text` and `tokens` if it sets `reads_question = True`)"
        return "" if "box" in data else " (the features come without boxes)"


def _randomize_boxes(data: Data) -> Data:
    """Return a copy of `data` with other valid boxes, in an image of another size."""
    randomized = copy.copy(data)
    randomized.image_size = data.image_size + torch.tensor([7, 13])
    corners = torch.rand(len(data.box), 2, 2, generator=torch.Generator().manual_seed(0)).sort(dim=1).values
    randomized.box = (corners * randomized.image_size).flatten(1)
    randomized.pos = box_center(randomized.box)
    return randomized


def _check_attributes(built: Data, original: Data) -> None:
    """Reject attributes that no model reads, which would otherwise be ignored silently."""
    for key in sorted(set(built.keys()) - _OUTPUT_KEYS):
        if key not in original and not key.startswith("_"):
            raise ValueError(f"returned `{key}`, which no model reads; delete it, or use x, edge_attr or edge_weight")
        if key == "grid" and not torch.equal(built.grid[:1], original.grid):
            raise ValueError("changed `grid`, which a builder may only read")


def _check_nodes(built: Data, original: Data) -> None:
    x = built.x
    if not isinstance(x, Tensor) or x.dim() != 2 or x.shape[1] == 0:
        raise ValueError(f"x must be a tensor of shape [nodes, channels]; got {_describe_value(x)}")
    if not 0 < len(x) <= MAX_REGIONS:
        raise ValueError(f"returned {len(x)} nodes, where 1 to {MAX_REGIONS} are possible")
    built.x = _to_finite_float(x, "x")
    built.num_nodes = None
    if len(built.get("names", ())) != len(x):
        built.names = None
    update_terms(built, original)
    if "box" not in original:
        if "box" in built:
            raise ValueError("returned `box`, but the features come without boxes or image sizes")
        return
    if "box" not in built or "image_size" not in built:
        raise ValueError("must keep `box` and `image_size`")
    built.image_size = _to_finite_float(built.image_size, "image_size").view(-1, 2)[:1]
    nodes_appended = len(x) > len(built.box) and torch.equal(x[: len(built.box), : original.x.shape[1]], original.x)
    if nodes_appended:  # an appended node without a box gets the whole image
        whole_image = nn.functional.pad(built.image_size, (2, 0))
        built.box = torch.cat([built.box, whole_image.expand(len(x) - len(built.box), 4)])
    if built.box.shape != (len(x), 4):
        raise ValueError(f"returned {len(x)} nodes but `box` of shape {list(built.box.shape)}; each needs its box")
    built.box = _to_finite_float(built.box, "box")
    if (built.box[:, 2:] < built.box[:, :2]).any():
        raise ValueError("returned an inverted box; boxes must be x1, y1, x2, y2")


def check_edges(built: Data, label_count: int) -> None:
    """Validate the edge attributes of `built`, and convert them in place to the dtypes and shapes that models read."""
    index = built.edge_index
    if not _is_integer_tensor(index, 2) or len(index) != 2:
        raise ValueError(f"edge_index must be an integer tensor of shape [2, E]; got {_describe_value(index)}")
    count = index.shape[1]
    edge_type = built.get("edge_type", index[0] != index[1])
    if not _is_integer_tensor(edge_type, 1) or len(edge_type) != count:
        raise ValueError(f"edge_type must be an integer tensor with one entry for each edge ({count})")
    built.edge_index = _require_range(index.long(), built.num_nodes, "node")
    built.edge_type = _require_range(edge_type.long(), min(label_count, MAX_LABELS), "edge type")

    if (attr := built.edge_attr) is not None:
        if not isinstance(attr, Tensor) or attr.dim() not in (1, 2) or len(attr) != count:
            raise ValueError(f"edge_attr must have one row for each edge ({count}); got {_describe_value(attr)}")
        built.edge_attr = _to_finite_float(attr if attr.dim() == 2 else attr.unsqueeze(1), "edge_attr")
    if (weight := built.edge_weight) is not None:
        if not isinstance(weight, Tensor) or weight.shape not in ((count,), (count, 1)):
            raise ValueError(f"edge_weight must have one entry for each edge ({count}); got {_describe_value(weight)}")
        if (weight < 0).any():
            raise ValueError("edge_weight must not be negative; put signed values in edge_attr")
        built.edge_weight = _to_finite_float(weight.flatten(), "edge_weight")


def _describe_value(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _is_integer_tensor(value: object, dimensions: int) -> bool:
    return isinstance(value, Tensor) and value.dim() == dimensions and not value.is_floating_point()


def _require_range(values: Tensor, limit: int, name: str) -> Tensor:
    if values.numel() and (values.min() < 0 or values.max() >= limit):
        invalid = values[(values < 0) | (values >= limit)]
        hint = "; name every type in `labels`" if name == "edge type" else ""
        raise ValueError(f"returned the {name} {int(invalid[0])}, outside 0 to {limit - 1}{hint}")
    return values


def _to_finite_float(values: Tensor, name: str) -> Tensor:
    if not values.detach().float().sum().isfinite():
        raise ValueError(f"{name} holds NaN or infinity")
    return values.float()


def require_layout(builder: BuilderPipeline, graph: Data, layout: dict[str, int | bool]) -> None:
    """Raise `InputError` if the feature widths of `graph` differ from `layout`, and add any that `layout` lacks."""
    actual: dict[str, int | bool] = {"the width of x": graph.x.shape[1]}
    if graph.edge_index.shape[1]:  # a graph without edges does not determine the edge features
        actual["the width of edge_attr"] = 0 if graph.edge_attr is None else graph.edge_attr.shape[1]
        actual["the presence of edge_weight"] = graph.edge_weight is not None
    for name, value in actual.items():
        if layout.setdefault(name, value) != value:
            raise InputError(f"{builder.name}: {name} is {value} on one image and {layout[name]} on another")
