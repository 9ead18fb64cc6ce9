"""Scoring regions against a question's soft phrases, and against the relation between two phrases."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.attention import CompleteGraph, Edges
from relvqa.nn.attention.complete import to_additive_mask
from relvqa.nn.axes import Axes, Axis, declare_output_axis
from relvqa.nn.conv.inputs import check_edge_shapes
from relvqa.nn.conv.label_sums import sum_label_scores
from relvqa.nn.linear import Linear, linear
from relvqa.utils.packing import Segments, promote_to_float32


class Grounding(nn.Module):
    """The base of `PhraseGrounding` and `WordGrounding`: the word-region scores, and the phrase weights."""

    def __init__(self, channels: int, word_channels: int, phrases: int) -> None:
        super().__init__()
        self.word = Linear(word_channels, channels)
        self.word_bias = Linear(word_channels, 1)
        self.membership = Linear(channels, phrases)
        self.slope = nn.Parameter(torch.empty(phrases))
        self._reset_biases()

    def reset_parameters(self) -> None:
        for layer in self.children():
            reset(layer)
        self._reset_biases()

    def _reset_biases(self) -> None:
        nn.init.constant_(self.word_bias.bias, 2.0)  # most words fit initially, so their product is not zero
        nn.init.constant_(self.slope[0::2], -8.0)
        nn.init.constant_(self.slope[1::2], 8.0)

    def compute_phrase_logits(self, context: Tensor, words: Segments) -> Tensor:
        """[W, phrases]"""
        position = 2 * (words.position + 0.5) / words.spread(words.counts) - 1
        return self.membership(context) + position.unsqueeze(1) * self.slope

    def compute_alignment_loss(
        self, x: Tensor, embedded: Tensor, nodes: Segments, words: Segments, scale: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """[B]: the contrastive loss of each question's image among those of the batch, with the same r_i and W e_t.

            score(image, question) = log mean_i exp( s r_i . W sum_t e_t / sqrt(C) )

        Questions mention objects in their images, so this aligns words with regions without answers.
        `scale` is s. It is learned, since in some datasets a question says little about its image.
        `mask` [B] is 0 for padding examples, whose images are excluded from the softmax.
        """
        similarity = promote_to_float32(linear(x, scale * self.word(words.sum(embedded)))) * x.shape[1] ** -0.5
        max_match = nodes.max(similarity.detach())
        scores = max_match + nodes.mean((similarity - nodes.spread(max_match)).exp()).log()  # [images, questions]
        if mask is None:
            return -scores.log_softmax(0).diagonal()
        return -(scores + to_additive_mask(mask == 0, scores.dtype).unsqueeze(1)).log_softmax(0).diagonal() * mask


class PhraseGrounding(Grounding):
    """A region fits a phrase if it fits all of the phrase's words: a soft AND.

        g_kt     = sigmoid( w_k . c_t + l_k (2 t / T - 1) )         the weight of word t in phrase k
        m_it     = sigmoid( r_i . W e_t / sqrt(C) + b . e_t )       the fit of region i to word t
        log p_ik = sum_t g_kt log m_it

    m depends on the context-free embedding e_t and g on the context c_t, so a word's fit transfers between sentences.
    The slopes l_k are initialized with alternating signs. Otherwise all phrases converge to the same words, and
    questions about two objects are not learned.

    Args:
        channels: The width C of the regions and of the words' contexts.
        word_channels: The width of the context-free word embeddings.
        phrases: The number of phrases.

    Shapes: regions [N, C], embedded [W, word_channels], context [W, C] -> log p [N, phrases], g [W, phrases]
    """

    def forward(
        self, regions: Tensor, embedded: Tensor, context: Tensor, nodes: Segments, words: Segments
    ) -> tuple[Tensor, Tensor]:
        phrase_weights = self.compute_phrase_logits(context, words).sigmoid()
        graph = CompleteGraph(nodes, words)
        products = promote_to_float32(
            graph.compute_dot_products(regions.unsqueeze(1), self.word(embedded).unsqueeze(1))
        )
        fit = products * regions.shape[1] ** -0.5
        fit = nn.functional.logsigmoid(fit + self.word_bias(embedded).index_select(0, graph.get_endpoints()[1]))
        log_p = graph.aggregate_values(fit * graph.get_pair_mask().unsqueeze(1), phrase_weights.unsqueeze(1))
        return promote_to_float32(log_p.squeeze(1)), phrase_weights


class RelationGrounding(nn.Module):
    """For two phrases, scores whether a region has the question's relation to the other phrase's regions.

        c_kij    = sum over the edges between i and j of ( sum_t W_k e_t )_label        by direction
                   + (r_i * W'_k q) . r_j / sqrt(C)
        log s_ik = sum_j softmax_j( log p_jk' ) log sigmoid( c_kij + 2 )                k' is the other phrase

    Each word scores the edge labels and `edge_attr` ("left"), and the question selects the channels that two regions
    must share ("same color"). Both terms are direct, because message passing learns them slowly or not at all.
    `edge_weight` scales an edge's score.

    Args:
        channels: The width C of the regions and of the question.
        word_channels: The width of the context-free word embeddings.
        num_relations: The number of edge types.
        edge_dim: The width of `edge_attr`, if there is one.

    Shapes:
        log p [N, 2], r [N, C], e [W, word_channels], q [B, C],
        edges: (edge_index [2, E], edge_type [E]), which edge_attr and edge_weight may follow
        -> log s [N, 2]
    """

    def __init__(self, channels: int, word_channels: int, num_relations: int, edge_dim: int | None = None) -> None:
        super().__init__()
        self.edge_dim = edge_dim
        self.label_scores = Linear(word_channels, (num_relations + (edge_dim or 0)) * 2 * 2, init_scale=0)
        self.similarity = Linear(channels, 2 * channels, init_scale=0)

    def named_axes(self) -> Axes:
        return declare_output_axis("label_scores", Axis("labels", group=2 * 2))

    def forward(
        self,
        log_fits: Tensor,
        regions: Tensor,
        embedded: Tensor,
        question: Tensor,
        edges: Edges | tuple[Tensor, Tensor],
        nodes: Segments,
        words: Segments,
    ) -> Tensor:
        edges = Edges(*edges)
        check_edge_shapes(edges, self.edge_dim)
        graph = CompleteGraph(nodes, nodes)
        label_scores = self.label_scores(words.sum(embedded)).unflatten(1, (-1, 2, 2))
        edge_scores = sum_label_scores(label_scores, edges, nodes, graph)
        x = regions.unsqueeze(1).expand(-1, 2, -1)
        channel_weights = nodes.spread(self.similarity(question)).view_as(x)
        similarity = graph.compute_dot_products(x * channel_weights, x) * regions.shape[1] ** -0.5
        log_relations = nn.functional.logsigmoid(edge_scores + similarity + 2) * graph.get_pair_mask().unsqueeze(1)
        other_phrase = nodes.softmax(log_fits).flip(1)
        return graph.aggregate_values(log_relations, other_phrase.unsqueeze(2)).squeeze(2)
