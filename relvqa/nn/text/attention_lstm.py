"""An LSTM that attends to the image before every token (Zhu, Groth, Bernstein and Fei-Fei, CVPR 2016)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from relvqa.nn.kernels.matmul import cast_block_operand, multiply_blocks
from relvqa.nn.kernels.recurrence import StepProducts
from relvqa.nn.linear import Linear
from relvqa.nn.text.recurrent import init_forget_gate, lstm_step, to_time_major
from relvqa.utils.packing import Segments, Sequences, promote_to_float32


class AttentionMemory(NamedTuple):
    """Each sequence's image, padded to K regions."""

    keys: Tensor  # [B, K, hidden]
    values: Tensor  # [B, K, region_channels]
    padding: Tensor  # [B, K], an additive mask that excludes the padding

    def select_rows(self, index: Tensor) -> "AttentionMemory":
        return AttentionMemory(*(part.index_select(0, index) for part in self))


class _InputGates(Linear):
    """An LSTM's W x + b."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_forget_gate(self.bias, self.out_features // 4)


class AttentionLSTM(nn.Module):
    """a_ti = softmax_i( w . tanh(W h_{t-1} + W' v_i) )      h_t, c_t = LSTM([x_t; sum_i a_ti v_i], h_{t-1}, c_{t-1})

    Args:
        hidden: The width of the attention's tanh.
        attend: False makes a_ti uniform.

    Shapes: x [W, in_channels], start [B, 2 * channels] -> [h_t; c_t] as [W, 2 * channels], and the maps [W, K]
    """

    def __init__(self, in_channels: int, region_channels: int, channels: int, hidden: int, attend: bool = True) -> None:
        super().__init__()
        self.channels = channels
        self.input = _InputGates(in_channels, 4 * channels)
        self.recurrent = Linear(channels + region_channels, 4 * channels, bias=False)
        self.key = Linear(region_channels, hidden) if attend else None
        if attend:
            self.query = Linear(channels, hidden, bias=False)
            self.score = Linear(hidden, 1, bias=False)

    def build_memory(self, v: Tensor, regions: Segments) -> AttentionMemory:
        """Precompute the keys and values of the regions `v` [N, region_channels]."""
        keys = v[:, :0] if self.key is None else self.key(v)
        padding = regions.to_dense(torch.zeros_like(promote_to_float32(v[:, 0])), torch.finfo(torch.float32).min)
        return AttentionMemory(regions.to_dense(keys), regions.to_dense(cast_block_operand(v)), padding)

    def _compute_attention(self, state: Tensor, view: AttentionMemory) -> Tensor:
        if self.key is None:
            return view.padding.softmax(1)
        hidden = (view.keys + self.query(state).unsqueeze(1)).tanh()
        return (view.padding + self.score(hidden).squeeze(2)).softmax(1)

    def forward(
        self, x: Tensor, sequences: Sequences, view: AttentionMemory, start: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        order = sequences.sort_by_length()
        inputs = to_time_major(self.input(x), sequences)
        gates = StepProducts(self.recurrent.weight, inputs, sequences.steps)
        start = promote_to_float32(inputs.new_zeros(len(order), 2 * self.channels)) if start is None else start[order]
        state, cell_state = start.chunk(2, dim=1)
        view = view.select_rows(order)
        states = []
        maps = []
        for time, active_count in enumerate(sequences.steps):
            state = state[:active_count]
            if active_count < len(view.keys):
                view = AttentionMemory(*(part[:active_count] for part in view))
            weight = self._compute_attention(state, view)
            context = multiply_blocks(weight.unsqueeze(1), view.values).squeeze(1)
            step_gates = promote_to_float32(gates(time, torch.cat([state, context], dim=1)))
            state, cell_state = lstm_step(step_gates, cell_state[:active_count])
            states.append(torch.cat([state, cell_state], dim=1))
            maps.append(weight)
        index = sequences.time_major_index
        return torch.cat(states).index_select(0, index), torch.cat(maps).index_select(0, index)
