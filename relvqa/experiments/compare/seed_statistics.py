"""Statistics over seeds: a row's confidence interval, and its gain over the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

ResultsBySeed = dict[int, dict[str, Any]]  # of one row, with the keys that `measure_splits` adds
ResultsByRow = dict[str, ResultsBySeed]


@dataclass
class Gain:
    """`mean` and `p` are None where they would mislead, and `reason` then explains that in the caption."""

    mean: float | None = None
    p: float | None = None
    reason: str | None = None


def compute_confidence_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% Student's t interval."""
    half_width = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None
    return float(np.mean(values)), half_width


def get_accuracies(runs: ResultsBySeed, split: str) -> dict[int, float]:
    return {seed: run["scores"][split]["accuracy"] for seed, run in runs.items() if split in run["scores"]}


def compute_gain(runs: ResultsBySeed, baseline: ResultsBySeed, split: str) -> Gain:
    """The mean difference over the seeds that both rows have, and its two-sided p in a paired t-test."""
    accuracies = get_accuracies(runs, split)
    baseline_accuracies = get_accuracies(baseline, split)
    seeds = [seed for seed in accuracies if seed in baseline_accuracies]
    if not seeds:
        return Gain(reason=f"No gain or p, because no seed has a score on {split} in both the row and the baseline.")
    paired_runs = [row[seed] for row in (runs, baseline) for seed in seeds]
    if len({run["question_digests"][split] for run in paired_runs}) > 1:
        return Gain(reason=f"No gain or p, because the baseline was scored on other {split} questions or answers.")
    if any(run["selected_on"] == split for run in paired_runs):
        return Gain(reason=f"No gain or p, because {split} chose the epoch of the row or the baseline.")
    differences = [accuracies[seed] - baseline_accuracies[seed] for seed in seeds]
    mean = float(np.mean(differences))
    if len(seeds) == 1:
        return Gain(mean, reason="No p, because the t-test needs at least two seeds.")
    if np.ptp(differences) < 1e-9:
        return Gain(mean, reason="No p, because the gain is equal for every seed, so the t-test is undefined.")
    return Gain(mean, float(stats.ttest_1samp(differences, 0).pvalue))
