"""MFB's pooling of many regions with one question, with the sum over factors computed first."""

import torch
from torch import Tensor, nn

from relvqa.nn.fast import is_cpu_fast_path
from relvqa.utils.packing import Segments

_MIN_SAVED_MULTIPLICATIONS = 2**26  # multiplications saved for each question
_OVERHEAD = 8  # the cost of a contraction, in rows of the plain product
_TILE = 8, 100  # questions, and output channels, whose contracted matrices stay in the cache together
_WIDTH_STEP = 8  # blocks are padded to a multiple of this, so that their products have few shapes


def should_contract(x: Tensor, weight: Tensor, factors: int, regions: Segments) -> bool:
    rows_saved = len(x) / regions.size * (1 - 2 / factors) - _OVERHEAD
    return is_cpu_fast_path(x) and weight.numel() * rows_saved >= _MIN_SAVED_MULTIPLICATIONS


def contract_factors(x: Tensor, weight: Tensor, bias: Tensor, question: Tensor, regions: Segments) -> Tensor:
    """sum_k q_k * (U_k x + b_k), as (sum_k diag(q_k) U_k) x: one matrix for each question, as large as one U_k.

    Shapes: x [N, C], weight [K * O, C], bias [K * O], question [B, K, O] -> [N, O]
    """
    questions, outputs = _TILE
    factors = question.shape[1]
    tiles = weight.unflatten(0, (factors, -1)).transpose(0, 1).to(question.dtype).split(outputs)
    graph_index = torch.cat([block[:, 0] for block in regions.split_slots(regions.batch[regions.row])])
    blocks = [part for block in regions.to_blocks(x.to(question.dtype)) for part in block.split(questions)]
    gates = question[graph_index].permute(2, 0, 1).contiguous().split([len(block) for block in blocks], dim=1)

    slots = []
    for block, block_gates in zip(blocks, gates, strict=True):
        width = block.shape[1]
        padded = nn.functional.pad(block, (0, 0, 0, -width % _WIDTH_STEP))
        matrices = (torch.bmm(gate, tile) for gate, tile in zip(block_gates.split(outputs), tiles, strict=True))
        pooled = torch.cat([matrix.transpose(0, 1) @ padded.mT for matrix in matrices], dim=1)
        slots.append(pooled.mT[:, :width].flatten(0, 1))
    shift = (question * bias.view(factors, -1)).sum(1)
    return regions.from_blocks(torch.cat(slots)) + regions.spread(shift)
