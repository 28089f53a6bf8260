"""How many seeds it would take to decide a gap."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from evaluation.significance import Difference, Variance
from evaluation.tallies import Tally

POWER = 0.8
MOST_SEEDS = 100


def seeds_to_decide(
    ours: Sequence[Tally], theirs: Sequence[Tally], dialogues: int, same_checkpoints: bool
) -> int | None:
    """For a chance of POWER, if the true gap and spreads are those seen. None if MOST_SEEDS would not do.

    Each side has a tally for each seed. A side with only one is not trained. Paired sides are in one order.
    """
    sides = [
        (np.array([run.score() for run in runs]), np.array([run.deviations() for run in runs]))
        for runs in (ours, theirs)
    ]
    gap = sides[0][0].mean() - sides[1][0].mean()
    of_dialogues = float(np.square(sides[0][1].mean(axis=0) - sides[1][1].mean(axis=0)).sum())
    if same_checkpoints:
        sides = [(sides[0][0] - sides[1][0], sides[0][1] - sides[1][1])]
    trained = [(scores, deviations) for scores, deviations in sides if len(scores) > 1]
    # Some of the dialogues' variance is each seed's own luck on each dialogue, which more seeds average away.
    noises = [(float(deviations.var(axis=0, ddof=1).sum()), len(scores)) for scores, deviations in trained]
    lasting = max(0, of_dialogues - sum(noise / seeds for noise, seeds in noises))
    for seeds in range(max(len(ours), len(theirs)) + 1, MOST_SEEDS + 1):
        variances = [Variance(lasting + sum(noise for noise, _ in noises) / seeds, dialogues - 1)]
        variances += [Variance(float(scores.var(ddof=1)) / seeds, seeds - 1) for scores, _ in trained]
        error = sum(variance.value for variance in variances) ** 0.5
        if abs(gap) > Difference.tested(gap, variances, True).margin + ndtri(POWER) * error:
            return seeds
    return None
