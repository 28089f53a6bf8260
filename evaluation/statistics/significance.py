"""Confidence intervals and significance tests, which include the variance between training seeds.

A system is a way of replying, such as a model or a baseline. It may have several runs, one for each training
seed. A gap is the difference between two systems' scores.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

from evaluation.statistics.per_dialogue import Means, Statistic

SIGNIFICANT = 0.05  # the significance level
FEWEST_DIALOGUES = 10  # resampling fewer dialogues gives no reliable variance
# Two methods with the same seed share their data order and often their initial weights, so their scores may
# correlate. Pairing runs by seed removes that shared variance, but halves the degrees of freedom. With fewer
# seeds than this, pairing helps only if the correlation is high. benchmarks/pairing.py simulates both tests.
FEWEST_PAIRED_SEEDS = 5
_VARIANCE_CONFIDENCE = 0.75  # the level of a variance's upper confidence limit; see `Difference.tested`
_UNBOUNDED = (-math.inf, math.inf)


class Variance(NamedTuple):
    """One source of variance in a score, with its degrees of freedom."""

    value: float
    freedom: int

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Variance":
        return cls(float(np.var(values, ddof=1)) / len(values), len(values) - 1)


@dataclass(frozen=True)
class Difference:
    """The gap between two scores, with the standard error and degrees of freedom for a t-test."""

    gap: float
    error: float  # the standard error
    freedom: float  # the degrees of freedom
    # Whether the error includes the variance between training seeds, so that the result is about the training
    # methods. If not, the result holds only for these checkpoints.
    of_methods: bool
    limit: float = math.inf  # the largest gap that the metric's range allows
    # The lowest and highest gap that filling in missing values could give, if the metric left some replies
    # ungraded (NaN).
    extremes: tuple[float, float] | None = None

    @classmethod
    def tested(cls, gap: float, variances: Sequence[Variance], of_methods: bool) -> "Difference":
        """Combine the sources of variance, with Satterthwaite's degrees of freedom."""
        values, freedoms = np.array(variances, dtype=np.float64).T
        # Equal scores may differ by floating-point error, which must not count as a gap.
        gap, error = round(gap, 12), round(math.sqrt(values.sum()), 12)
        if not error:
            return cls(gap, 0, math.inf, of_methods)
        # `variances` has a term for the test dialogues, and up to two for seeds. With only two seeds or one
        # seed term, the variance between seeds is often near zero by chance. Satterthwaite's formula then
        # gives too many degrees of freedom, and the false positive rate reaches 13%. Using each variance's
        # upper confidence limit in the formula prevents that.
        if len(variances) < 3 or freedoms.min() < 2:
            values = values * freedoms / chdtri(freedoms, _VARIANCE_CONFIDENCE)
        return cls(gap, error, float(values.sum() ** 2 / (values**2 / freedoms).sum()), of_methods)

    @property
    def is_reversible(self) -> bool:
        """Whether the gap's sign could change if the replies that the metric left ungraded had values."""
        if self.extremes is None:
            return False
        return min(self.gap, *self.extremes) <= 0 <= max(self.gap, *self.extremes)

    @property
    def p_value(self) -> float:
        """The two-sided p-value for the null hypothesis that the gap is zero."""
        return 1.0 if self.is_reversible else min(1.0, 2 * self.p_beyond(abs(self.gap)))

    def p_beyond(self, distance: float) -> float:
        """Return the one-sided p-value of a gap that exceeds the null hypothesis's value by `distance`."""
        return float(stdtr(self.freedom, -distance / self.error) if self.error else distance <= 0)

    @property
    def margin(self) -> float:
        """Half the width of the 95% confidence interval."""
        return self._margin(SIGNIFICANT)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval."""
        return self.interval_at(SIGNIFICANT)

    def interval_at(self, level: float) -> tuple[float, float]:
        """Return the confidence interval that matches a two-sided test at this significance level."""
        margin = self._margin(level)
        return max(self.gap - margin, -self.limit), min(self.gap + margin, self.limit)

    def _margin(self, level: float) -> float:
        return float(stdtrit(self.freedom, 1 - level / 2)) * self.error


@dataclass(frozen=True)
class Estimate:
    """A system's mean score over its runs, with what is needed to estimate its variance."""

    score: float
    by_seed: dict[Hashable, float]  # empty for a system that is not trained
    deviations: np.ndarray  # scaled errors of resampled scores; their squares sum to the test-set variance
    dialogues: int
    runs: Sequence[Statistic] = ()
    seeds: Sequence[Hashable] = ()

    @classmethod
    def of(cls, runs: Sequence[Statistic], dialogues: int, seeds: Sequence[Hashable] = ()) -> "Estimate":
        """Average the runs' scores. `seeds` has each run's seed, and `by_seed` gets each seed's mean."""
        scores = [run.score() for run in runs]
        by_seed = {
            seed: fmean(score for score, other in zip(scores, seeds, strict=True) if other == seed)
            for seed in seeds
        }
        deviations = np.mean([run.deviations() for run in runs], axis=0)
        return cls(fmean(scores), by_seed, deviations, dialogues, runs, seeds)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval."""
        return self.minus(Estimate(0, {}, np.zeros(1), self.dialogues)).interval

    def minus(self, other: "Estimate", paired_by_seed: bool = False) -> Difference:
        """Return the gap to `other`, paired by dialogue.

        With `paired_by_seed`, which needs the same seeds on both sides, the variance between seeds is that
        of each seed's gap. Otherwise each side adds the variance of its seeds' scores.
        """
        variances = [Variance(float(np.square(self.deviations - other.deviations).sum()), self.dialogues - 1)]
        samples = [list(side.by_seed.values()) for side in (self, other) if side.by_seed]
        if paired_by_seed:
            samples = [[score - other.by_seed[seed] for seed, score in self.by_seed.items()]]
        if of_methods := all(len(sample) > 1 for sample in samples):
            variances += map(Variance.of_mean, samples)
        return Difference.tested(self.score - other.score, variances, of_methods)


def estimate(runs: Sequence[Statistic], seeds: Sequence[Hashable] = ()) -> Estimate | None:
    """Return the estimate from one system's runs, or None if too few dialogues have a score."""
    dialogues, *other_sizes = {len(run) for run in runs}
    if other_sizes:
        raise ValueError("The runs must hold the same dialogues.")
    if dialogues < FEWEST_DIALOGUES:
        return None
    result = Estimate.of(runs, dialogues, seeds)
    return result if np.isfinite(result.deviations).all() else None


def compare_estimates(
    system: Estimate,
    baseline: Estimate,
    paired_by_seed: bool = False,
    value_range: tuple[float, float] = _UNBOUNDED,
) -> Difference | None:
    """Return the gap on the examples that have a value in every run, or None if there are too few."""
    limit = value_range[1] - value_range[0]
    system_runs, baseline_runs = (
        [run for run in side.runs if isinstance(run, Means)] for side in (system, baseline)
    )
    values = [np.concatenate(run.values) for run in (*system_runs, *baseline_runs)]
    if not (system_runs and baseline_runs and np.isnan(values).any()):
        return replace(system.minus(baseline, paired_by_seed), limit=limit)

    is_graded = np.isfinite(values).all(axis=0)
    masks = np.split(is_graded, np.cumsum(list(map(len, system_runs[0].values)))[:-1])

    def graded(run: Means) -> Means:
        return Means.of([row[mask] for row, mask in zip(run.values, masks, strict=True) if mask.any()])

    system_graded, baseline_graded = (
        estimate(list(map(graded, system_runs)), system.seeds),
        estimate(list(map(graded, baseline_runs)), baseline.seeds),
    )
    if system_graded is None or baseline_graded is None:
        return None
    # If the metric declares no bound, use the most extreme value that it gave.
    lowest, highest = np.where(np.isfinite(value_range), value_range, [np.nanmin(values), np.nanmax(values)])

    def gap(system_fill: float, baseline_fill: float) -> float:
        system_mean = np.nan_to_num(values[: len(system_runs)], nan=system_fill).mean()
        return float(system_mean - np.nan_to_num(values[len(system_runs) :], nan=baseline_fill).mean())

    extremes = gap(lowest, highest), gap(highest, lowest)
    return replace(system_graded.minus(baseline_graded, paired_by_seed), limit=limit, extremes=extremes)


def holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, which bounds the chance of any false positive among these tests."""
    order = np.argsort(p_values, kind="stable")
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
