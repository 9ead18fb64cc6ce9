"""The length of a run at `--size small`."""

import pytest

from relvqa.training.setup.recipe import count_small_epochs


@pytest.mark.parametrize(
    ("question_count", "mean_regions", "expected"),
    [(500, 6, 24), (48_000, 7.5, 8), (48_000, 2, 8), (32_000, 12, 8), (48_000, 100, 4), (100_000, 6, 6)],
)
def test_the_epochs_fit_the_budget_within_the_limits(question_count, mean_regions, expected):
    assert count_small_epochs(question_count, mean_regions, max_epochs=24) == expected


def test_a_models_own_limit_overrides_the_minimum():
    assert count_small_epochs(440_000, 36, max_epochs=2) == 2
