"""A GRU or LSTM over packed rows."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from relvqa.nn.dropout import Dropout
from relvqa.nn.fast import is_fast_path
from relvqa.nn.kernels.recurrence import StepProducts, run_fused_rnn
from relvqa.nn.kernels.second_order import TwiceDifferentiable
from relvqa.nn.linear import linear
from relvqa.utils.packing import Sequences, promote_to_float32

Cell = Literal["gru", "lstm"]


def gru_step(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """The next state, from W x + b and U h + b', each laid out as [reset; update; new]."""
    sizes = [2 * state.shape[1], state.shape[1]]
    input_gates, input_new = from_input.split(sizes, dim=1)
    state_gates, state_new = from_state.split(sizes, dim=1)
    reset, update = (input_gates + state_gates).sigmoid().chunk(2, dim=1)
    new = torch.addcmul(input_new, reset, state_new).tanh()
    return torch.lerp(new, state, update)


def lstm_step(gates: Tensor, cell_state: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states, from W x + U h + b laid out as [input; forget; candidate; output]."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell_state = torch.addcmul(forget_gate.sigmoid() * cell_state, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def init_forget_gate(bias: Tensor, channels: int) -> None:
    """Bias the LSTM's forget gate or the GRU's update gate towards 1, to retain a question's first words."""
    nn.init.constant_(bias[channels : 2 * channels], 2.0)


def to_time_major(rows: Tensor, sequences: Sequences) -> Tensor:
    """Reorder the packed `rows` by time step."""
    return rows.new_zeros(sum(sequences.steps), rows.shape[1]).index_copy(0, sequences.time_major_index, rows)


class Recurrent(nn.Module):
    """h_t = cell(x_t, h_{t-1}), with torch's equations and parameters.

    Args:
        cell: "gru" or "lstm".

    Shapes: x [W, in_channels], the rows of `sequences` -> [W, channels]
    """

    def __init__(self, in_channels: int, channels: int, cell: Cell = "gru") -> None:
        super().__init__()
        self.in_channels = in_channels
        self.channels = channels
        self.cell = cell
        gates = {"gru": 3, "lstm": 4}[cell] * channels
        # An nn.GRU or nn.LSTM would hold these, but torch.compile refuses to trace anything that has one.
        shapes = {
            "weight_ih_l0": (gates, in_channels),
            "weight_hh_l0": (gates, channels),
            "bias_ih_l0": (gates,),
            "bias_hh_l0": (gates,),
        }
        self.rnn = nn.ParameterDict([(name, nn.Parameter(torch.empty(shape))) for name, shape in shapes.items()])
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.channels**-0.5
        for parameter in self.rnn.values():
            nn.init.uniform_(parameter, -bound, bound)
        init_forget_gate(self.rnn["bias_ih_l0"], self.channels)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        if x.is_cuda and is_fast_path():
            return self.run_fused(x, sequences)
        return self._run_steps(sequences, x, *self.rnn.values())

    def _run_steps(self, sequences: Sequences, x: Tensor, *parameters: Tensor) -> Tensor:
        """Sequences are sorted longest first, so each step uses a prefix of the previous rows, without padding."""
        input_weight, state_weight, input_bias, state_bias = parameters
        steps = sequences.steps
        inputs = linear(to_time_major(x, sequences), input_weight, input_bias)
        state_product = StepProducts(state_weight, state_bias.to(inputs.dtype).expand_as(inputs), steps)
        state = cell_state = promote_to_float32(inputs.new_zeros(steps[0], self.channels))
        states = []
        for time, from_input in enumerate(inputs.split(steps)):
            state = state[: steps[time]]
            from_state = state_product(time, state if time else None)
            if self.cell == "lstm":
                state, cell_state = lstm_step(promote_to_float32(from_input + from_state), cell_state[: steps[time]])
            else:
                state = gru_step(promote_to_float32(from_input), promote_to_float32(from_state), state)
            states.append(state)
        return torch.cat(states).index_select(0, sequences.time_major_index)

    def run_fused(self, x: Tensor, sequences: Sequences) -> Tensor:
        """Compute `forward` with torch's fused kernel, on padded sequences."""
        x = promote_to_float32(x)
        weights = list(self.rnn.values())
        words = sequences.segments
        states = words.from_dense(run_fused_rnn(self.cell, words.to_dense(x), weights))
        return TwiceDifferentiable.apply(partial(self._run_steps, sequences), states, x, *weights)


class RecurrentStack(nn.Module):
    """A stack of `Recurrent` layers.

    Args:
        cell: "gru" or "lstm".
        layers: The number of layers.
        bidirectional: Each layer also runs from the last word to the first, and returns [forward; backward].
        dropout: The dropout probability of each layer's output.

    Shapes: x [W, in_channels] -> for each layer [W, channels], or twice as wide if bidirectional
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        cell: Cell = "lstm",
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        out_channels = 2 * channels if bidirectional else channels
        widths = [in_channels] + [out_channels] * (layers - 1)
        self.forwards = nn.ModuleList(Recurrent(width, channels, cell) for width in widths)
        self.backwards = nn.ModuleList(Recurrent(width, channels, cell) for width in widths if bidirectional)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, sequences: Sequences) -> list[Tensor]:
        reverse_rows = sequences.segments.reverse_rows
        outputs = []
        for depth, layer in enumerate(self.forwards):
            states = layer(x, sequences)
            if self.backwards:
                backward_states = reverse_rows(self.backwards[depth](reverse_rows(x), sequences))
                states = torch.cat([states, backward_states], dim=1)
            x = self.dropout(states)
            outputs.append(x)
        return outputs
