"""Linear layers, and small networks built from them."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch_geometric.nn.inits import reset

from relvqa.nn.dropout import Dropout
from relvqa.nn.kernels.matmul import linear
from relvqa.nn.kernels.weight_casting import CastableLinear, get_cast_operands
from relvqa.utils.packing import Segments


class Linear(CastableLinear):
    """y = W x + b

    Args:
        in_channels: The width of x, or -1 to infer it from the first input. A subclass cannot pass -1.
        out_channels: The width of y.
        bias: Whether to learn b.
        weight_norm: Learn W as g M / ||M||_F, with one g for the whole matrix.
        init_scale: The factor applied to torch's default initialization of W.

    Shapes: x [..., in_channels] -> [..., out_channels]
    """

    def __init__(
        self, in_channels: int, out_channels: int, bias: bool = True, weight_norm: bool = False, init_scale: float = 1.0
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's constructor would initialize the parameters a second time
        self.in_features = in_channels
        self.out_features = out_channels
        self.init_scale = init_scale
        lazy = in_channels == -1
        self.weight = nn.UninitializedParameter() if lazy else nn.Parameter(torch.empty(out_channels, in_channels))
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_channels)) if bias else None)
        self.gain = nn.Parameter(torch.ones(())) if weight_norm else None
        self.reset_parameters()

    @wraps(__init__, assigned=())  # type: ignore[misc]  # inspect.signature then shows the constructor's parameters
    def __new__(cls, in_channels: int = 0, *args: Any, **kwargs: Any) -> "Linear":
        return super().__new__(_LazyLinear if cls is Linear and in_channels == -1 else cls)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if is_lazy(self.weight):
            return
        super().reset_parameters()
        self.weight.mul_(self.init_scale)
        if self.gain is not None:
            self.gain.copy_(self.weight.norm())

    def forward(self, x: Tensor) -> Tensor:
        operands = get_cast_operands(self)
        return linear(x, self.weight, self.bias, self.gain) if operands is None else linear(x, *operands)


class _LazyLinear(LazyModuleMixin, Linear):
    """A `Linear` with `in_channels=-1`, until its first call."""

    cls_to_become = Linear

    def initialize_parameters(self, x: Tensor) -> None:
        self.in_features = x.shape[-1]
        if isinstance(self.weight, nn.UninitializedParameter):
            self.weight.materialize((self.out_features, self.in_features))
            self.reset_parameters()


def add_weight_norm(module: nn.Module) -> None:
    """Weight-normalize every `Linear` in `module`, without changing its output."""
    for layer in module.modules():
        if isinstance(layer, Linear) and layer.gain is None:
            layer.gain = nn.Parameter(layer.weight.detach().norm())


def remove_weight_norm(module: nn.Module) -> None:
    """Remove weight normalization from every newly initialized `Linear` in `module`, without changing its output.

    A single gain for a whole matrix grows too slowly for a run of a few thousand steps.
    """
    for layer in module.modules():
        if isinstance(layer, Linear):
            layer.gain = None


class FC(nn.Sequential):
    """relu(W dropout(x) + b), the building block of BUTD, BAN and ReGAT.

    Args:
        dropout: The dropout probability of x.
        weight_norm: Normalize W, as in `Linear`.

    Shapes: x [..., in_channels] -> [..., out_channels]
    """

    def __init__(self, in_channels: int, out_channels: int, dropout: float = 0.0, weight_norm: bool = True) -> None:
        # He's scale: torch's default shrinks a product of two FCs to almost nothing.
        layer = Linear(in_channels, out_channels, weight_norm=weight_norm, init_scale=6**0.5)
        super().__init__(Dropout(dropout), layer, nn.ReLU(inplace=True))


class MLP(nn.Sequential):
    """W_2 dropout(relu(W_1 x + b_1)) + b_2

    Args:
        hidden: The width between the two layers.
        dropout: The dropout probability of the hidden layer.
        weight_norm: Normalize both matrices, as in `Linear`.

    Shapes: x [..., in_channels] -> [..., out_channels]
    """

    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, dropout: float = 0.0, weight_norm: bool = False
    ) -> None:
        super().__init__(
            Linear(in_channels, hidden, weight_norm=weight_norm),
            nn.ReLU(inplace=True),
            Dropout(dropout),
            Linear(hidden, out_channels, weight_norm=weight_norm),
        )


class ConditionedLinear(nn.Module):
    """W [x_i; q], computed as W_x x_i + W_q q with the second term once per question.

    Args:
        in_channels: The width of x, or -1 to infer it from the first input.
        question_channels: The width of q, likewise. With 0 the layer is a plain affine map of x.
        weight_norm: Normalize each of the two matrices, as in `Linear`.

    Shapes: x [N, in_channels], question [B, question_channels] -> [N, out_channels]. If questions
    share an image, x may hold each region once, and `rows` [N] gives each node's row in x.
    """

    def __init__(self, in_channels: int, question_channels: int, out_channels: int, weight_norm: bool = False) -> None:
        super().__init__()
        self.node = Linear(in_channels, out_channels, bias=not question_channels, weight_norm=weight_norm)
        self.question = Linear(question_channels, out_channels, weight_norm=weight_norm) if question_channels else None

    def reset_parameters(self) -> None:
        reset(self.node)
        reset(self.question)

    def forward(self, x: Tensor, question: Tensor, nodes: Segments, rows: Tensor | None = None) -> Tensor:
        out = self.node(x) if rows is None else self.node(x).index_select(0, rows)
        if self.question is None:
            return out
        return out + nodes.spread(self.question(question))


class GatedTanh(nn.Module):
    """[a; b] -> tanh(a) * sigmoid(b), which halves the width."""

    def forward(self, both: Tensor) -> Tensor:
        value, gate = both.chunk(2, dim=-1)
        return value.tanh() * gate.sigmoid()
