"""Ranking the edges of one question's graph by their effect on a model's answer.

    m(S)      = z_a - log sum_{b != a} exp(z_b)       the logits z with the edges S; a is the answer with all edges E
    effect(G) = ( m(E) - m(E - G) + m(G) - m({}) ) / 2

Under a softmax, the margin m is the answer's log-odds, which still changes where the probability rounds to 1. The
second difference credits a group of edges G that is sufficient but redundant. Self-loops are never removed.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from relvqa.data.batching.batch import Batch
from relvqa.data.loading.loader import BatchLoader
from relvqa.evaluation.edge_removal import forward_with_edges, list_edges
from relvqa.explain.scene import Edge, format_label
from relvqa.nn import Edges
from relvqa.tasks.losses import ModelWithLoss

_MAX_EDGES = 5
_MIN_EFFECT = 0.1
_MIN_RELATIVE_EFFECT = 0.2  # of the largest effect
_SHORTLIST_SIZE = 24  # pairs
_MAX_MEASURED_REGIONS = 36
_PART_COUNT = 12
_KEPT_PART_COUNT = 4
_PAIRS_PER_BATCH = 2**15
_MAX_BATCH_SIZE = 64

# Takes a group's key and a (subject, object, type) triple in each row. Returns whether the edge is in the group.
Membership = Callable[[Tensor, Tensor], Tensor]


def _touches_part(region_parts: Tensor, parts: Tensor, triples: Tensor) -> Tensor:
    return (region_parts[triples[:, :2]] == parts[:, None]).any(1)


def _joins_pair(pairs: Tensor, triples: Tensor) -> Tensor:
    return (triples[:, :2] == pairs).all(1) | (triples[:, :2] == pairs.flip(1)).all(1)


def _equals_triple(keys: Tensor, triples: Tensor) -> Tensor:
    return (triples == keys).all(1)


class EdgeAblation:
    """Measures effects on the first question of `loader`, in float32. Each batch holds copies of that question."""

    def __init__(self, network: ModelWithLoss, loader: BatchLoader) -> None:
        self.network = network
        self.loader = loader
        self.load_copies = cache(self._load_copies)
        self.region_count = len(self.load_copies(1)[0].regions.batch)
        _, edges, triples = self.load_copies(1)
        self.triples = triples[edges.mask & (triples[:, 0] != triples[:, 1])]  # [E, 3] subject, object, type

    def _load_copies(self, count: int) -> tuple[Batch, Edges, Tensor]:
        model = self.network.model
        batch, _ = self.loader.load_batch(np.zeros(count, np.int64), share_images=True)
        batch = model.apply_text_encoder(model.apply_graph_builder(batch))
        edges = list_edges(model, batch)
        return batch, edges, torch.column_stack([*batch.regions.position[edges.edge_index], edges.edge_type])

    def _compute_logits(self, is_member: Membership, keys: Tensor, is_inserted: Tensor) -> Tensor:
        """Return [len(keys), candidate answers], with only a group's edges where `is_inserted`, else without them."""
        batch, edges, triples = self.load_copies(len(keys))
        copy_index = batch.regions.batch[edges.edge_index[0]]
        keep_mask = is_member(keys[copy_index], triples) == is_inserted[copy_index]
        keep_mask |= triples[:, 0] == triples[:, 1]
        logits = forward_with_edges(self.network.model, batch, edges, keep_mask).logits
        if batch.choices is None or self.network.objective.scores_choices:
            return logits
        columns = batch.choices.answer.unique()
        return logits[:, columns[columns < logits.shape[1]]]

    def measure_effects(self, is_member: Membership, keys: Tensor) -> Tensor:
        """Return the effect of the group of edges that each row of `keys` identifies."""
        keys = torch.cat([torch.full_like(keys[:1], -1), keys])  # the empty group gives m(E) and m({})
        is_inserted = torch.arange(2 * len(keys), device=keys.device) >= len(keys)
        batch_size = int(np.clip(_PAIRS_PER_BATCH // self.region_count**2, 1, _MAX_BATCH_SIZE))
        batches = zip(torch.cat([keys, keys]).split(batch_size), is_inserted.split(batch_size), strict=True)
        logits = torch.cat([self._compute_logits(is_member, *arguments) for arguments in batches])
        if logits.shape[1] == 1:  # a single candidate is the answer with any edges
            return logits.new_zeros(len(keys) - 1)
        answer = logits[0].argmax(0, keepdim=True)
        margins = logits[:, answer[0]] - logits.index_fill(1, answer, -torch.inf).logsumexp(1)
        removed, inserted = margins.chunk(2)
        return (removed[0] - removed[1:] + inserted[1:] - inserted[0]) / 2

    def _measure_regions(self) -> Tensor:
        """Return [N] the absolute effect of each region's edges, or 0 for a region that is eliminated.

        While there are too many regions, they are partitioned, and only the parts with the largest effects are kept.
        """
        all_regions = regions = torch.arange(self.region_count, device=self.triples.device)
        while True:
            part_count = len(regions) if len(regions) <= _MAX_MEASURED_REGIONS else _PART_COUNT
            region_parts = torch.full_like(all_regions, part_count)
            region_parts[regions] = all_regions[: len(regions)] % part_count
            effects = self.measure_effects(partial(_touches_part, region_parts), all_regions[:part_count]).abs()
            if part_count == len(regions):
                return pad(effects, (0, 1))[region_parts]
            regions = all_regions[torch.isin(region_parts, effects.topk(_KEPT_PART_COUNT).indices)]

    def rank_pairs(self) -> tuple[Tensor, Tensor]:
        """Return connected pairs of regions [P, 2] and the effects of their edges, in descending order.

        If there are many pairs, only those are measured whose two regions' edges have the largest effects.
        """
        pairs = self.triples[:, :2].sort(1).values.unique(dim=0)
        if len(pairs) > min(self.region_count, _MAX_MEASURED_REGIONS) + _SHORTLIST_SIZE:
            pairs = pairs[self._measure_regions()[pairs].prod(1).topk(_SHORTLIST_SIZE).indices]
        effects, order = self.measure_effects(_joins_pair, pairs).sort(descending=True, stable=True)
        return pairs[order], effects

    def rank_triples(self, pairs: Tensor) -> list[list[int]]:
        """Return the edges between `pairs` as (subject, object, type), in descending order of their own effects."""
        triples = torch.cat([self.triples[_joins_pair(pair[None], self.triples)] for pair in pairs])
        if len(triples) > len(pairs):
            triples = triples[self.measure_effects(_equals_triple, triples).argsort(descending=True, stable=True)]
        return triples.tolist()


@torch.no_grad()
def find_supporting_edges(network: ModelWithLoss, loader: BatchLoader, labels: list[str]) -> list[Edge] | None:
    """Return an edge for each of the pairs that most support the answer, or None if the model reads no edge.

    It has the direction of the pair's most effective edge, and all `labels` of that direction in order of effect.
    """
    ablation = EdgeAblation(network, loader)
    if not len(ablation.triples):
        return None
    pairs, effects = (values[:_MAX_EDGES] for values in ablation.rank_pairs())
    pairs = pairs[effects >= max(_MIN_EFFECT, _MIN_RELATIVE_EFFECT * float(effects[0]))]
    triples = ablation.rank_triples(pairs) if labels and len(pairs) else []
    edges = []
    for pair, effect in zip(pairs.tolist(), effects.tolist(), strict=False):
        direction = next((triple[:2] for triple in triples if sorted(triple[:2]) == pair), pair)
        names = dict.fromkeys(format_label(labels[triple[2]]) for triple in triples if triple[:2] == direction)
        label = ", ".join(names) or "paired with"
        edges.append(Edge(direction[0], direction[1], label, effect / float(effects[0]), effect))
    return edges
