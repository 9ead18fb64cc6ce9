"""Scoring regions against a question's phrases, through chains of relations."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from relvqa.nn.attention import Edges
from relvqa.nn.attention.complete import to_additive_mask
from relvqa.nn.conv.inputs import check_edges
from relvqa.nn.grounding import Grounding
from relvqa.nn.linear import Linear
from relvqa.nn.pairs import PairBlock, PairFeatures
from relvqa.utils.packing import Segments, promote_to_float32

_LINK_CHANNELS = 32
_GAIN = 0.3  # scales a word's learned bias and gains, so that training does not quickly override `matches`
_EPS = 1e-6


class GroundingOutput(NamedTuple):
    log_fits: Tensor  # [N, phrases] log p
    support: Tensor  # [B, phrases] v
    phrase_weights: Tensor  # [W, phrases] g


class WordLinks(nn.Module):
    """The probability that word s describes the object of word t, as "red" and "cube" do in "left of the red cube".

        A_ts = sigmoid( q_t . k_s / sqrt(D) + bias_t,dir - sum over the words u between them of stop_u,dir )

    q, k, bias and stop are projections of the word contexts, and `dir` is whether s follows t. At initialization a word
    links to all later words and to almost no earlier ones. A_tt is 0.

    Args:
        channels: The width of the words' contexts.

    Shapes: context [W, channels] -> [graphs, words, words] for each block of `words`
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project = Linear(channels, 2 * _LINK_CHANNELS + 4, init_scale=0.5)

    def reset_parameters(self) -> None:
        self.project.reset_parameters()

    def forward(self, context: Tensor, words: Segments) -> list[Tensor]:
        blocks = words.to_blocks(promote_to_float32(self.project(context)))
        with torch.autocast(context.device.type, enabled=False):
            return [self._compute_links(block) for block in blocks]

    def _compute_links(self, projected: Tensor) -> Tensor:
        query, key, stops, bias = projected.split([_LINK_CHANNELS, _LINK_CHANNELS, 2, 2], dim=2)
        stops = softplus(stops - 2.5)
        inclusive_sums = stops.cumsum(1)
        exclusive_sums = inclusive_sums - stops
        forward_logits = (bias[..., :1] + 2 + inclusive_sums[..., :1]) - exclusive_sums[..., :1].mT
        backward_logits = (bias[..., 1:] - 3 - exclusive_sums[..., 1:]) + inclusive_sums[..., 1:].mT
        position = torch.arange(projected.shape[1], device=projected.device)
        offset = position - position.unsqueeze(1)
        logits = query @ key.mT * _LINK_CHANNELS**-0.5 + torch.where(offset > 0, forward_logits, backward_logits)
        return logits.sigmoid() * (offset != 0)


class WordGrounding(Grounding):
    """Scores each region ("red") and each pair of regions ("left") against each word, and chains these scores.

        m_ti     = log sigmoid( x_i . W e_t / sqrt(C) + bias_t + match_ti )         region i fits word t
        z_tij    = (1 - n_t) R e_t . [f_ij; 1]                                      pair (i, j) fits word t
        a_tj     = softmax_j( sum_s A_ts (m_sj + r_sj) )                            j is the object of word t
        r_ti     = log sum_j a_tj sigmoid( z_tij + 3 )                              from r = 0, once for each hop
        log p_ik = sum_t ( g_kt m_ti + g'_kt r_ti )                                 region i fits phrase k
        v_k      = sum_i softmax_i( sum_t g_kt m_ti ) sum_t g'_kt sum_j a_tj z_tij  the phrase's relation score

    f is `PairFeatures`, A is `WordLinks`, and g is a word's weight in a phrase, as in `PhraseGrounding`.
    g' is g shifted by a quarter of the sentence, since a relation follows its subject. There is no parser: A and g are
    learned from answers. m and z depend on the context-free embedding e_t, so they transfer between sentences.

    With `matches`, logits M that a word names a region, let l_ti = log sigmoid(M_ti) and L_t = max_i l_ti. Then

        match_ti = (1 + b_t) (l_ti - L_t) + b'_t (L_t / 3 + 1)        n_t = min( 1, exp(L_t) / 0.88 )

    so a word selects the region that it names without training, and is then not used as a relation. Without `matches`,
    both are 0.

    Args:
        channels: The width C of the regions and of the words' contexts.
        word_channels: The width of the context-free word embeddings.
        phrases: The number of phrases.
        num_relations: Edge types lie in [0, num_relations). With 0, the edges must be empty.
        hops: The longest chain of relations that it can follow. It adds no parameters.
        pair_channels: Half the width of f.
        edge_dim: The width of `edge_attr`, if there is one.
        geometry: False keeps the boxes out of f.
        matched: Whether `forward` takes `matches`.
        feature_channels: The width of `features`, the raw region features, if f is to compare those instead of x.

    Shapes:
        x [N, C], edge_index [2, E], edge_type [E], embedded [W, word_channels], context [W, C], batch [N],
        word_batch [W], box [N, 4], image_size [B, 2], edge_attr [E, edge_dim], edge_weight [E],
        features [N, feature_channels], matches [N, T], where column t is word t of the region's question
        -> `GroundingOutput`
    """

    def __init__(
        self,
        channels: int,
        word_channels: int,
        phrases: int,
        num_relations: int = 0,
        *,
        hops: int = 3,
        pair_channels: int = 32,
        edge_dim: int | None = None,
        geometry: bool = True,
        matched: bool = False,
        feature_channels: int | None = None,
    ) -> None:
        super().__init__(channels, word_channels, phrases)
        if hops < 1:
            raise ValueError(f"`hops` must be at least 1, got {hops}")
        self.hops = hops
        self.num_relations = num_relations
        self.edge_dim = edge_dim
        self.feature_channels = feature_channels
        self.pairs = PairFeatures(feature_channels or channels, pair_channels, num_relations, edge_dim, geometry)
        self.links = WordLinks(channels)
        self.relation = Linear(word_channels, self.pairs.out_channels + 1, init_scale=0)
        self.match_gain = Linear(word_channels, 2, init_scale=0) if matched else None

    def _reset_biases(self) -> None:
        super()._reset_biases()
        nn.init.zeros_(self.word_bias.weight)
        nn.init.constant_(self.word_bias.bias, 2 / _GAIN)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        embedded: Tensor,
        context: Tensor,
        batch: Tensor | Segments | None = None,
        word_batch: Tensor | Segments | None = None,
        box: Tensor | None = None,
        image_size: Tensor | None = None,
        matches: Tensor | None = None,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        features: Tensor | None = None,
    ) -> GroundingOutput:
        nodes, words = Segments.from_aligned_batches(batch, x, word_batch, context)
        edges = Edges(edge_index, edge_type, edge_attr, edge_weight)
        check_edges(edges, self.edge_dim, self.num_relations, batch, nodes)
        if (matches is None) != (self.match_gain is None):
            raise ValueError("`matches` must be passed if and only if the layer has matched=True")
        if (features is None) != (self.feature_channels is None):
            raise ValueError("`features` must be passed if and only if the layer has `feature_channels`")

        phrase_logits = promote_to_float32(self.compute_phrase_logits(context, words))
        phrase_weights = phrase_logits.sigmoid()
        relation_weights = (phrase_logits - self.slope / 2).sigmoid()
        fits, relations = self._score_words(x, embedded, matches, nodes, words)
        blocks = zip(
            fits,
            relations,
            self.pairs(x if features is None else features, edges, box, image_size, nodes),
            self.links(context, words),
            words.to_blocks(torch.cat([phrase_weights, relation_weights], dim=1)),
            nodes.split_slots(to_additive_mask(~nodes.mask, phrase_weights.dtype)),
            words.split_slots(words.mask.unsqueeze(1)),
            strict=True,
        )
        with torch.autocast(x.device.type, enabled=False):
            sums = torch.cat([self._follow_relations(*block).flatten(0, 1) for block in blocks])
        region_scores, relation_scores, scores = nodes.from_blocks(sums).chunk(3, dim=1)
        return GroundingOutput(
            region_scores + relation_scores, nodes.sum(nodes.softmax(region_scores) * scores), phrase_weights
        )

    def _score_words(
        self, x: Tensor, embedded: Tensor, matches: Tensor | None, nodes: Segments, words: Segments
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each block, m [graphs, words, regions], and (1 - n) R e [graphs, words, width of f + 1]."""
        keys = words.to_blocks(promote_to_float32(self.word(embedded)) * x.shape[1] ** -0.5)
        bias = _GAIN * promote_to_float32(self.word_bias(embedded))
        relation = promote_to_float32(self.relation(embedded))
        with torch.autocast(x.device.type, enabled=False):
            logits = [key @ rows.mT for key, rows in zip(keys, nodes.to_blocks(promote_to_float32(x)), strict=True)]
        if matches is not None and self.match_gain is not None:
            log_matches = logsigmoid(promote_to_float32(matches))
            max_match = words.from_dense(nodes.max(log_matches)).unsqueeze(1)
            gain, presence = (_GAIN * promote_to_float32(self.match_gain(embedded))).chunk(2, dim=1)
            bias = bias - (1 + gain) * max_match + presence * (max_match / 3 + 1)
            relation = relation * (1 - max_match.exp() / 0.88).clamp(min=0)
            parts = zip(logits, words.to_blocks(1 + gain), nodes.to_blocks(log_matches), strict=True)
            logits = [block + gains * match[..., : block.shape[1]].mT for block, gains, match in parts]
        fits = [logsigmoid(block + offset) for block, offset in zip(logits, words.to_blocks(bias), strict=True)]
        return fits, words.to_blocks(relation)

    def _follow_relations(
        self,
        fit: Tensor,
        relation: Tensor,
        pairs: PairBlock,
        links: Tensor,
        gates: Tensor,
        padding: Tensor,
        mask: Tensor,
    ) -> Tensor:
        """One block -> [graphs, regions, 3 * phrases]: the sums of g m, of g' r, and of g' sum_j a z.

        `padding` [graphs, regions] is an additive region mask, and `mask` [graphs, words, 1] is the word mask.
        """
        scores = pairs.compute_scores(relation)
        pair_fits = (scores + 3).sigmoid()
        links = links * mask.mT
        region_scores = links @ fit + padding.unsqueeze(1)
        anchor_logits = region_scores
        for hop in range(1, self.hops + 1):
            anchor = anchor_logits.softmax(2).unsqueeze(2)
            relation_scores = ((pair_fits * anchor).sum(3) + _EPS).log()
            if hop < self.hops:
                anchor_logits = region_scores + links @ relation_scores
        phrase_weights, relation_weights = (gates * mask).chunk(2, dim=2)
        return torch.cat(
            [
                fit.mT @ phrase_weights,
                relation_scores.mT @ relation_weights,
                (scores * anchor).sum(3).mT @ relation_weights,
            ],
            dim=2,
        )
