"""Gaps between systems' mean ratings, with confidence intervals over both examples and raters.

A system is a way of replying, such as a model or a baseline. A gap is the difference of two means.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from evaluation.ratings.criteria import SCALE
from evaluation.statistics.significance import FEWEST_DIALOGUES, Difference, Variance, holm

# One system's grades by example name, with one grade for each rater and NaN for a blank. A name starts with
# the example's dialogue, or group of related dialogues, and a colon. Examples with the same start are
# resampled together.
Grades = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class RatingGap:
    """One system's mean rating minus another's. With too few ratings, it has no interval and no p-value."""

    system: str
    against: str
    gap: float
    raters: int
    low: float | None = None  # `low` and `high` bound the 95% confidence interval
    high: float | None = None
    p: float | None = None


def rating_gaps(systems: Mapping[str, Grades]) -> list[RatingGap]:
    """Compare each pair of systems under one criterion, with Holm's correction over the pairs."""
    gaps = [gap for against, system in combinations(systems, 2) if (gap := _gap(systems, system, against))]
    corrected = iter(holm([gap.p for gap in gaps if gap.p is not None]))
    return [gap if gap.p is None else replace(gap, p=next(corrected)) for gap in gaps]


def _gap(systems: Mapping[str, Grades], system: str, against: str) -> RatingGap | None:
    sides = [systems[system], systems[against]]
    # An example that is left blank for one system is dropped for both. An example that only one system has is
    # kept, as happens when each system held different conversations.
    blank = {example for side in sides for example, grades in side.items() if np.isnan(grades).all()}
    examples = [sorted(side.keys() - blank) for side in sides]
    if not all(examples):
        return None
    grades = [np.array([side[name] for name in names]) for side, names in zip(sides, examples, strict=True)]
    dialogues = [np.array([name.partition(":")[0] for name in names]) for names in examples]
    raters = np.flatnonzero(np.isfinite(np.concatenate(grades)).any(axis=0))
    result = RatingGap(system, against, _mean(grades[0]) - _mean(grades[1]), len(raters))
    if min(len(set(names)) for names in dialogues) < FEWEST_DIALOGUES:
        return result

    every_dialogue = np.unique(np.concatenate(dialogues))
    without_each = [_means_without(*side, every_dialogue) for side in zip(grades, dialogues, strict=True)]
    variances = [_jackknife(without_each[0] - without_each[1])]
    if len(raters) > 1:
        means = np.array([[_mean(np.delete(side, rater, axis=1)) for rater in raters] for side in grades])
        variances.append(_jackknife(means[0] - means[1]))
    if not np.isfinite(variances).all():  # happens if a single rater gave all of one system's ratings
        return result
    difference = Difference.tested(result.gap, variances, of_methods=False)
    low, high = np.clip(difference.interval, SCALE[0] - SCALE[-1], SCALE[-1] - SCALE[0]).tolist()
    return replace(result, low=low, high=high, p=difference.p_value)


def _mean(grades: np.ndarray) -> float:
    """Return the mean of `grades` (examples, raters). Every rated example has the same weight."""
    rated = grades[np.isfinite(grades).any(axis=1)]
    return float(np.nanmean(rated, axis=1).mean()) if len(rated) else np.nan


def _means_without(grades: np.ndarray, dialogues: np.ndarray, left_out: np.ndarray) -> np.ndarray:
    """Return the mean rating with each dialogue of `left_out` removed in turn."""
    is_kept = dialogues != left_out[:, None]
    return is_kept @ np.nanmean(grades, axis=1) / is_kept.sum(axis=1)


def _jackknife(gaps: np.ndarray) -> Variance:
    """Return the jackknife estimate of a gap's variance, from the gap's leave-one-out values."""
    return Variance(float(np.var(gaps)) * (len(gaps) - 1), len(gaps) - 1)
