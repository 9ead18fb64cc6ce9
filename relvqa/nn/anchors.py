"""Scoring regions by text matches, and by their position relative to other regions that a question mentions."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from relvqa.nn.linear import Linear
from relvqa.utils.boxes import SIGNED_GEOMETRY_CHANNELS, normalize_boxes, signed_geometry
from relvqa.utils.packing import Segments, promote_to_float32

_PADDING_SCORE = -1e4


class PhraseMatching(nn.Module):
    """Scores each region against each phrase, given a logit M_it for region i and word t.

        m_it = log sigmoid( M_it )
        a_kt = softmax_t( w_k . c_t + l_k max_i m_it )          the weight of word t in phrase k
        f_ik = sum_t a_kt m_it

    The layer has no per-word weights, so a few thousand questions suffice.
    The term in l favors the words that name something in the image.

    Args:
        channels: The width of the words' contexts c.
        phrases: The number of phrases.

    Shapes:
        logits [N, T], where column t is word t of the region's question and T is the maximum question length,
        context [W, channels], batch [N], word_batch [W] -> f [N, phrases]
    """

    def __init__(self, channels: int, phrases: int) -> None:
        super().__init__()
        self.select = Linear(channels, phrases, bias=False)
        self.presence = nn.Parameter(torch.empty(phrases))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.select.reset_parameters()
        nn.init.constant_(self.presence, 0.25)

    def forward(
        self,
        logits: Tensor,
        context: Tensor,
        batch: Tensor | Segments | None = None,
        word_batch: Tensor | Segments | None = None,
    ) -> Tensor:
        nodes, words = Segments.from_aligned_batches(batch, logits, word_batch, context)
        fits = nn.functional.logsigmoid(promote_to_float32(logits))
        max_fits = words.from_dense(nodes.max(fits))
        weights = words.softmax(self.select(context) + max_fits.unsqueeze(1) * self.presence)
        return (fits.unsqueeze(2) * nodes.spread(words.to_dense(weights))).sum(1)


class AnchorGeometry(nn.Module):
    """Scores a region's position relative to each anchor, which is another object that the question mentions.

        b_jk = softmax_j( f_jk + u_k . box_j )                  over the top candidates j for anchor k
        s_ik = log sum_j b_jk exp( W_k q . relu( W g_ij ) )

    g_ij is `relvqa.utils.boxes.signed_geometry`, so "left of" differs from "right of", and q weighs its features.
    The normalized box breaks ties between candidates. Time and memory are linear in the number of regions.

    Args:
        channels: The width of the question q.
        anchors: The number of anchors.
        candidates: The number of candidate regions for each anchor.
        hidden: The number of features of a pair's geometry.

    Shapes: f [N, anchors], box [N, 4], image_size [B, 2], q [B, channels], batch [N] -> s [N, anchors]
    """

    def __init__(self, channels: int, anchors: int, candidates: int = 5, hidden: int = 32) -> None:
        super().__init__()
        self.candidates = candidates
        self.salience = nn.Linear(5, anchors, bias=False)
        self.pair = nn.Linear(SIGNED_GEOMETRY_CHANNELS, hidden)
        self.relation = Linear(channels, anchors * hidden)

    def reset_parameters(self) -> None:
        for layer in self.children():
            reset(layer)

    def forward(
        self,
        log_fits: Tensor,
        box: Tensor,
        image_size: Tensor,
        question: Tensor,
        batch: Tensor | Segments | None = None,
    ) -> Tensor:
        nodes = Segments.from_batch(batch, box, question.shape[0])
        relation = promote_to_float32(self.relation(question)).unflatten(1, (log_fits.shape[1], -1))
        with torch.autocast(box.device.type, enabled=False):
            size = nodes.spread(image_size)
            scores = nodes.to_dense(
                log_fits + self.salience(normalize_boxes(box, size)), _PADDING_SCORE, self.candidates
            )
            top_scores, top_indices = scores.mT.topk(self.candidates)  # [B, anchors, candidates]
            boxes = nodes.to_dense(box, width=self.candidates)
            box_index = top_indices.flatten(1).unsqueeze(2).expand(-1, -1, 4)
            anchors = boxes.gather(1, box_index).unflatten(1, top_indices.shape[1:])
            anchors = nodes.spread(anchors)  # [N, anchors, candidates, 4]
            geometry = signed_geometry(anchors, box[:, None, None].expand_as(anchors), size[:, None, None])
            relation_scores = (self.pair(geometry).relu() * nodes.spread(relation).unsqueeze(2)).sum(3)
            return (nodes.spread(top_scores.log_softmax(2)) + relation_scores).logsumexp(2)
