"""The attention weights that a layer returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Attention:
    """Attention weights and their edges: row `edge_index[0]` attends to row `edge_index[1]`."""

    edge_index: Tensor  # [2, P]
    weight: Tensor  # [P, H]
    edge_type: Tensor | None = None  # [P]
    incoming: Tensor | None = None  # [P] True where the input edge points from the sender to the receiver
