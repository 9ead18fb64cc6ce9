"""The frequency baseline of scene graph generation, which reads only the two names of a pair."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from relvqa.data.edges.predicted import read_region_names
from relvqa.data.regions.regions import Regions
from relvqa.relations.annotations import Annotations, Examples


class FrequencyBaseline:
    """Predicts the most frequent predicate in `annotations` for a pair's two names.

    It backs off to the most frequent for the object's name, and then overall. The score of a pair is the number of
    triples with its names, divided by the number of region pairs with them.
    """

    def __init__(self, annotations: Annotations) -> None:
        regions = annotations.regions
        self._name_codes = {name: code for code, name in enumerate(regions.term_table)}
        keys = []
        predicates = []
        for examples in annotations.iterate_examples(annotations.images):
            keys += self._compute_pair_keys(regions, examples)[examples.annotated.cpu().numpy()].tolist()
            predicates += examples.predicate.tolist()
        self._by_pair = _find_most_frequent(keys, predicates)
        self._by_object = _find_most_frequent([key % len(self._name_codes) for key in keys], predicates)
        self._default = int(np.bincount(predicates, minlength=1).argmax())

        self._keys, triple_counts = np.unique(np.array(keys, np.int64), return_counts=True)
        pair_counts = np.zeros(len(self._keys) + 1)
        for examples in annotations.iterate_examples(annotations.images):
            rows = self._find_rows(self._compute_pair_keys(regions, examples))
            pair_counts += np.bincount(rows, minlength=len(pair_counts))
        self._scores = np.append(triple_counts / pair_counts[:-1], 0).clip(max=1)

    def _compute_pair_keys(self, regions: Regions, examples: Examples) -> np.ndarray:
        """Return an integer for the names of each pair, or -1 for a self-loop."""
        codes = np.array([self._name_codes.get(name, 0) for name in read_region_names(regions, examples.images)])
        subject, target = examples.pairs.cpu().numpy()
        return np.where(subject == target, -1, codes[subject] * len(self._name_codes) + codes[target])

    def _find_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return the indices of `keys` in `_keys`, or `len(_keys)` for a pair of names that has no triple."""
        rows = np.searchsorted(self._keys, keys)
        return np.where(np.append(self._keys, -1)[rows] == keys, rows, len(self._keys))

    def _predict_predicate(self, key: int) -> int:
        return self._by_pair.get(key) or self._by_object.get(key % len(self._name_codes), self._default)

    def predict_relations(self, regions: Regions, examples: Examples) -> tuple[Tensor, Tensor]:
        """Return the score of each pair of `examples`, and the predicate of each annotated pair."""
        keys = self._compute_pair_keys(regions, examples)
        predicates = list(map(self._predict_predicate, keys[examples.annotated.cpu().numpy()].tolist()))
        score = torch.from_numpy(self._scores[self._find_rows(keys)])
        return score.to(examples.pairs.device), examples.predicate.new_tensor(predicates)


def _find_most_frequent(keys: list[int], predicates: list[int]) -> dict[int, int]:
    """Return the most frequent of the `predicates` that occur with each of `keys`."""
    return dict(entry for entry, _ in reversed(Counter(zip(keys, predicates, strict=True)).most_common()))
