"""The number of seeds that would decide a gap, against simulated studies with that many."""

import numpy as np
import pytest

from evaluation.metric import Metric
from evaluation.power import seeds_to_decide
from evaluation.significance import SIGNIFICANT, Estimate
from evaluation.tallies import Sums

DIALOGUES = 60


def seeds(random, count, mean, of_dialogues, spread=1.0):
    values = (
        mean + of_dialogues + random.normal(0, spread, (count, 1)) + random.normal(0, 3, (count, DIALOGUES))
    )
    return [Sums(np.column_stack([one, np.ones(DIALOGUES)]), Metric().score) for one in values]


def study(random, count, gap):
    return [seeds(random, count, mean, random.normal(0, 1, DIALOGUES)) for mean in (gap, 0)]


def test_that_many_seeds_find_the_gap_about_four_times_in_five():
    random, gap, pilot = np.random.default_rng(0), 1.2, 12
    advised = [seeds_to_decide(*study(random, pilot, gap), DIALOGUES, False) for _ in range(41)]
    count = int(np.median([one or 100 for one in advised]))
    found = [
        Estimate.minus(
            *(Estimate.of(side, DIALOGUES, range(count)) for side in study(random, count, gap))
        ).p_value
        for _ in range(200)
    ]
    assert count > pilot + 1 and np.mean(np.array(found) < SIGNIFICANT) == pytest.approx(0.8, abs=0.1)


def test_no_seeds_decide_a_gap_that_the_dialogues_hide():
    random, swings = np.random.default_rng(0), np.tile([9, -9], DIALOGUES // 2)
    ours, theirs = seeds(random, 3, 1, swings, spread=0), seeds(random, 3, 0, 0, spread=0)
    assert seeds_to_decide(ours, theirs, DIALOGUES, False) is None
