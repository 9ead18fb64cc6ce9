"""Copying an answer from a graph."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.attention.labeled import Edges
from relvqa.nn.conv.label_sums import get_edge_weights
from relvqa.nn.linear import Linear
from relvqa.nn.text.terms import contains_word, find_terms
from relvqa.utils.packing import Segments, promote_to_float32

_EXCLUDED = -1e4
_TINY = 1e-30


class GraphTerms(NamedTuple):
    """The texts of a batch, as rows of `hash_terms`."""

    nodes: Tensor  # [N, S, TERM_WIDTH] each node's name, and then its attributes
    words: Tensor  # [W, TERM_WIDTH]
    labels: Tensor  # [num_relations, TERM_WIDTH]
    answers: Tensor  # [A, TERM_WIDTH]


class CopyHead(nn.Module):
    """Adds to each answer's logit z_a the scores of the names, attributes and edge labels that spell that answer.

        s_a     = W J . e_a / sqrt(D)                                           how well answer a suits the question
        c_is    = log attention_i + s_a + b_kind(J) + sum_t g(h_t) [term s of node i contains word t]
        c_ij    = log w_ij + s_a + b_edge(J) + ( U J . x_i + U' J . x_j ) / sqrt(C)             for an edge i -> j
        out_a   = log( exp( z_a + s_a + sum_t g'(h_t) [word t is a] ) + sum of exp(c) over the terms that are a )

    The scores share one softmax, as in CopyNet (Gu et al., 2016), so an answer that training never gave can win.
    g lets the question offer an answer ("red or blue?") or rule it out ("What is on the table?").

    Args:
        channels: The width C of the nodes x and of the word states h.
        joint_channels: The width of the joint vector J.
        term_channels: The width D of the answers' embeddings e.

    Shapes: z [B, A], J [B, joint_channels], attention [N, 1], x [N, C], h [W, C], e [A, D] -> [B, A]
    """

    def __init__(self, channels: int, joint_channels: int, term_channels: int) -> None:
        super().__init__()
        self.query = Linear(joint_channels, term_channels)
        self.kind_bias = Linear(joint_channels, 3, init_scale=0)
        self.endpoints = Linear(joint_channels, 2 * channels, init_scale=0)
        self.mention = Linear(channels, 2, init_scale=0)

    def reset_parameters(self) -> None:
        for layer in self.children():
            reset(layer)

    def forward(
        self,
        logits: Tensor,
        joint: Tensor,
        attention: Tensor,
        x: Tensor,
        states: Tensor,
        answer_embeddings: Tensor,
        terms: GraphTerms,
        edges: Edges,
        nodes: Segments,
        words: Segments,
    ) -> Tensor:
        suitability = promote_to_float32(self.query(joint) @ answer_embeddings.T) * answer_embeddings.shape[1] ** -0.5
        copy_gain, generation_gain = promote_to_float32(self.mention(states)).unbind(1)
        name_bias, attribute_bias, edge_bias = promote_to_float32(self.kind_bias(joint)).unbind(1)

        mentions = contains_word(terms.nodes, nodes.spread(words.to_dense(terms.words)).unsqueeze(1))
        node_scores = (mentions * nodes.spread(words.to_dense(copy_gain)).unsqueeze(1)).sum(2)
        is_name = torch.arange(terms.nodes.shape[1], device=x.device) == 0
        node_scores = node_scores + nodes.spread(name_bias.unsqueeze(1).where(is_name, attribute_bias.unsqueeze(1)))
        node_scores = node_scores + (attention + _TINY).log()
        node_cells = self._to_cells(terms.nodes, nodes.batch.unsqueeze(1), terms.answers)

        edge_batch = nodes.batch.index_select(0, edges.edge_index[0])
        edge_scores = self._score_edges(joint, x, edges, nodes) + edge_bias.index_select(0, edge_batch)
        label_answers = find_terms(terms.labels, terms.answers)
        edge_cells = label_answers.index_select(0, edges.edge_type.clamp(min=0)) + edge_batch * (logits.shape[1] + 1)

        cells = torch.cat([node_cells.flatten(), edge_cells])
        scores = torch.cat([node_scores.flatten(), edge_scores])
        generated = nn.functional.pad(promote_to_float32(logits), (0, 1)).flatten()
        generated = generated.index_add(0, self._to_cells(terms.words, words.batch, terms.answers), generation_gain)
        shift = generated.detach().scatter_reduce(0, cells, scores.detach(), "amax")
        total = (generated - shift).exp().index_add(0, cells, (scores - shift.index_select(0, cells)).exp())
        return (total.log() + shift).view(logits.shape[0], -1)[:, :-1] + suitability

    @staticmethod
    def _to_cells(terms: Tensor, batch: Tensor, answers: Tensor) -> Tensor:
        """Indices into a flattened [B, A + 1], whose last column takes the terms that are no answer."""
        return find_terms(terms, answers) + batch * (len(answers) + 1)

    def _score_edges(self, joint: Tensor, x: Tensor, edges: Edges, nodes: Segments) -> Tensor:
        """[E]"""
        queries = nodes.spread(self.endpoints(joint)).unflatten(1, (2, -1))
        as_subject, as_object = (promote_to_float32(queries * x.unsqueeze(1)).sum(2) * x.shape[1] ** -0.5).unbind(1)
        subject, target = edges.edge_index.unbind(0)
        weights = get_edge_weights(edges, as_subject.dtype)
        scores = as_subject.index_select(0, subject) + as_object.index_select(0, target) + (weights + _TINY).log()
        return scores.where(edges.mask & (subject != target), _EXCLUDED)
