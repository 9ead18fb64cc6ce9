"""Matching a question's words with the terms of a graph, and reading the words that match."""

import torch
from torch import Tensor, nn

from relvqa.nn.attention.labeled import Edges
from relvqa.nn.conv.label_sums import get_edge_weights
from relvqa.nn.linear import Linear
from relvqa.nn.text.terms import contains_word
from relvqa.utils.packing import Segments, promote_to_float32

MATCH_KINDS = "name", "whole name", "attribute", "outgoing label", "incoming label"


def match_words(
    node_terms: Tensor, word_terms: Tensor, label_terms: Tensor, edges: Edges, nodes: Segments, words: Segments
) -> Tensor:
    """m_itk, from 0 to 1: whether word t matches node i in each way k of `MATCH_KINDS`. It has no parameters.

    A word matches a term that contains its stem, and a whole name only if it is that name. A label counts with
    its edge's weight, and a self-loop has none.

    Shapes:
        node_terms [N, S, TERM_WIDTH], each node's name and then its attributes; word_terms [W, TERM_WIDTH];
        label_terms [num_relations, TERM_WIDTH] -> [N, T, kinds], where column t is word t of the node's question
    """
    question_terms = words.to_dense(word_terms)
    node_words = nodes.spread(question_terms)
    contains = contains_word(node_terms, node_words.unsqueeze(1))
    is_name = contains[:, 0] & (node_terms[:, 0, :1] == node_words[..., 0])
    node_matches = torch.stack([contains[:, 0], is_name, contains[:, 1:].any(1)], dim=2).float()

    label_matches = contains_word(label_terms, question_terms.unsqueeze(1)).flatten(0, 1).float()
    subject, target = edges.edge_index.unbind(0)
    rows = nodes.batch.index_select(0, subject) * len(label_terms) + edges.edge_type.clamp(min=0)
    weights = get_edge_weights(edges, torch.float32) * (subject != target)
    edge_matches = label_matches.index_select(0, rows) * weights.unsqueeze(1)
    sums = [torch.zeros_like(node_matches[..., 0]).index_add(0, end, edge_matches) for end in (subject, target)]
    return torch.cat([node_matches, torch.stack(sums, dim=2).clamp(max=1)], dim=2)


class MatchReader(nn.Module):
    """A node reads the words that match it, and a word reads whether any node does.

        forward:         out_i = sum_k V_k sum_t m_itk h_t / max(1, sum_t m_itk)
        embed_presence:  out_t = U [ max_i m_itk for each k ]

    The state h_t says which role word t has in the question, so a node learns that it is the subject, say, without
    the model having to learn which word names it.

    Args:
        channels: The width of h and of a node's output.
        word_channels: The width of a word's output, which is meant to be added to its embedding.
        kinds: The number of ways in which a word can match.

    Shapes: m [N, T, kinds], as from `match_words`; h [W, channels] -> [N, channels]
    """

    def __init__(self, channels: int, word_channels: int, kinds: int = len(MATCH_KINDS)) -> None:
        super().__init__()
        self.values = Linear(channels, kinds * channels)
        self.presence = nn.Parameter(torch.empty(kinds, word_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.values.reset_parameters()
        nn.init.normal_(self.presence, std=0.5)

    def embed_presence(self, matches: Tensor, nodes: Segments, words: Segments) -> Tensor:
        """[W, word_channels]"""
        best_matches = nodes.max(matches.flatten(1)).unflatten(1, matches.shape[1:])
        return words.from_dense(best_matches) @ self.presence

    def forward(self, matches: Tensor, states: Tensor, nodes: Segments, words: Segments) -> Tensor:
        """`nodes` and `words` must share their blocks, as those of a `Batch` do."""
        word_mask = words.to_dense(matches.new_ones(states.shape[0], 1))
        matches = matches * nodes.spread(word_mask)
        weights = matches / matches.sum(1, keepdim=True).clamp(min=1)
        values = promote_to_float32(self.values(states)).unflatten(1, (matches.shape[2], -1))
        blocks = zip(nodes.to_blocks(weights), words.to_blocks(values), strict=True)
        with torch.autocast(states.device.type, enabled=False):
            outputs = [weight[:, :, : value.shape[1]].flatten(2) @ value.flatten(1, 2) for weight, value in blocks]
        return nodes.from_blocks(torch.cat([output.flatten(0, 1) for output in outputs]))
