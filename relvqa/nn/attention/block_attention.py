"""The fast path of attention over all pairs, one dense block at a time. It does not return the weights."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from relvqa.nn.attention.complete import CompleteGraph, QueryKeyValue, get_matmul_dtype
from relvqa.nn.dropout import dropout

# The flash and cuDNN kernels have no gradient for a bias, and cuDNN's has applied masks incorrectly.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# On a CPU, a softmax over fewer elements than this, such as a question's words, is several times faster transposed.
_VECTOR_WIDTH = 16


def block_attention(qkv: QueryKeyValue, graph: CompleteGraph, bias: Tensor | None, drop: float) -> Tensor:
    """The output of `attention`. `bias` [P, H] is read fastest as the transpose of a contiguous tensor."""
    query, key, value = qkv
    dtype = get_matmul_dtype(value)
    # Each is [H or 1, graphs, rows or 1, columns].
    offsets = [padding.transpose(0, 1) for padding in graph.get_padding_masks(dtype)]
    if bias is not None:
        biases = graph.split_blocks(bias.T.to(dtype), 1)
        offsets = [block + offset for block, offset in zip(biases, offsets, strict=True)]
    attend = _attend_fused if value.is_cuda else _attend_unfused
    with torch.autocast(value.device.type, enabled=False):
        outputs = attend((query.to(value.dtype), key.to(value.dtype), value), graph, offsets, drop)
    return graph.from_receiver_blocks(outputs, value.dtype)


def _attend_unfused(qkv: QueryKeyValue, graph: CompleteGraph, offsets: list[Tensor], drop: float) -> list[Tensor]:
    """Attend with explicit products: torch's fused CPU kernel has neither dropout nor a gradient for the bias."""
    query, key, value = qkv
    blocks = graph.to_receiver_blocks(query), graph.to_sender_blocks(key), graph.to_sender_blocks(value), offsets
    scale = query.shape[-1] ** -0.5
    outputs = []
    for queries, keys, values, offset in zip(*blocks, strict=True):
        if keys.shape[2] < _VECTOR_WIDTH <= queries.shape[2]:
            weights = torch.add(offset.mT, keys @ queries.mT, alpha=scale).softmax(-2)
            outputs.append(dropout(weights, drop).mT @ values)
        else:
            weights = torch.add(offset, queries @ keys.mT, alpha=scale).softmax(-1)
            outputs.append(dropout(weights, drop) @ values)
    return outputs


def _attend_fused(qkv: QueryKeyValue, graph: CompleteGraph, offsets: list[Tensor], drop: float) -> list[Tensor]:
    query, key, value = qkv
    if offsets[0].requires_grad and not (query.requires_grad or key.requires_grad or value.requires_grad):
        return _attend_unfused(qkv, graph, offsets, drop)  # the kernel's backward pass can crash here
    blocks = graph.receivers.to_blocks(query), graph.senders.to_blocks(key), graph.senders.to_blocks(value)
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for *parts, offset in zip(*blocks, offsets, strict=True):
            queries, keys, values = (part.flatten(1, -3).transpose(1, 2) for part in parts)
            out = scaled_dot_product_attention(queries, keys, values, offset.transpose(0, 1), drop)
            outputs.append(out.transpose(0, 1))
    return outputs
