"""The rule for pairing seeds, and the error rates of the tests that follow it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.pairing import CORRELATIONS, SEEDS, Setting, error_rates, power, simulated_rows
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry


@pytest.mark.parametrize(
    ("seeds", "first_seed_of_b", "scipy_test"),
    [(4, 0, stats.ttest_ind), (5, 0, stats.ttest_rel), (5, 1, stats.ttest_ind)],
    ids=["four seeds", "five seeds", "five other seeds"],
)
@pytest.mark.parametrize("correlation", [0, 0.9])
def test_rows_are_paired_from_five_equal_seeds_on_whatever_their_scores(
    seeds, first_seed_of_b, scipy_test, correlation
):
    a, b = simulated_rows(Setting(seeds, correlation, test_set_error=0), 1, np.random.default_rng(0)).entries
    runs = [
        replace(run, record=replace(run.record, seed=run.record.seed + first_seed_of_b)) for run in b.runs
    ]
    b = Entry(b.name, b.task, runs)
    comparison = compare_entries([a, b], b, {}, subsets=())
    scores = (list(comparison.estimates(row, "novel")["trial_0"].by_seed.values()) for row in (a, b))
    difference = comparison.difference(a, b, "novel", "trial_0")
    assert difference.gap / difference.error == pytest.approx(scipy_test(*scores).statistic)


def test_pairing_finds_a_gap_that_correlated_seeds_would_hide():
    shares = power(Setting(5, 0.9), trials=100)
    assert shares["rule"] == shares["paired"] > shares["unpaired"] + 0.05


@pytest.mark.release
@pytest.mark.parametrize("correlation", CORRELATIONS)
@pytest.mark.parametrize("seeds", SEEDS)
def test_false_stars_and_false_equivalences_are_rare(seeds, correlation):
    """The limit of 6.5% is three standard errors above the nominal 5%, given 2,000 trials."""
    shares = error_rates(Setting(seeds, correlation), trials=2000)
    assert shares["false star"] <= 0.065 and shares["false equivalence"] <= 0.065, shares
