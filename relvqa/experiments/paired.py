"""A paired t-test of two runs' scores on the same questions, with its standard error clustered by image."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

MIN_IMAGES = 10  # a clustered standard error is unreliable with fewer clusters


@dataclass
class PairedTestResult:
    """One value for each group. `ci95` and `p` are NaN where there are too few images, or the variance is zero."""

    mean: np.ndarray
    ci95: np.ndarray  # half the width of the 95% interval
    p: np.ndarray  # two-sided


class QuestionGroups:
    """Questions grouped by, for example, their type. The scores of questions about one image are correlated.

    Args:
        groups, images: [questions] each question's group index and image index. No group is empty.
    """

    def __init__(self, groups: np.ndarray, images: np.ndarray) -> None:
        self.groups = groups
        self.sizes = np.bincount(groups)
        image_count = int(images.max()) + 1
        clusters, self._cluster = np.unique(groups.astype(np.int64) * image_count + images, return_inverse=True)
        self._cluster_group = clusters // image_count
        self._image_counts = np.bincount(self._cluster_group)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, values) / self.sizes

    def run_t_test(self, differences: np.ndarray) -> PairedTestResult:
        """With G images, n questions, and r_g the sum of d - mean(d) over image g's questions,

        error^2 = G / (G - 1) * sum_g r_g^2 / n^2,   and mean(d) / error ~ t(G - 1).
        """
        mean = self.compute_means(differences)
        residuals = np.bincount(self._cluster, differences - mean[self.groups])
        squares = np.bincount(self._cluster_group, residuals**2)
        tested = (self._image_counts >= MIN_IMAGES) & (squares > 1e-12)
        degrees = self._image_counts[tested] - 1
        error = np.sqrt(squares[tested] * (degrees + 1) / degrees) / self.sizes[tested]
        result = PairedTestResult(mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan))
        result.ci95[tested] = stats.t.ppf(0.975, degrees) * error
        result.p[tested] = 2 * stats.t.sf(np.abs(mean[tested]) / error, degrees)
        return result
