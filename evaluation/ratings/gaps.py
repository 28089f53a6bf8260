"""Gaps between systems' mean ratings, with confidence intervals over both examples and raters.

A system is a way of replying, such as a model or a baseline. A gap is the difference of two means, and a
side is the ratings of one of the two systems.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evaluation.ratings.criteria import SCALE
from evaluation.statistics.significance import FEWEST_DIALOGUES, Difference, Variance, holm

# One system's grades by example name, with one grade for each rater and NaN for a blank. The part of a name
# before its first colon identifies the example's dialogue, or its group of related dialogues. Examples that
# share this part are resampled together.
Grades = Mapping[str, Sequence[float]]
Tested = TypeVar("Tested", bound=Any)  # a dataclass with a field `p`, which may be None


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
    return holm_corrected(gaps)


def holm_corrected(results: Sequence[Tested]) -> list[Tested]:
    """Apply Holm's correction to the results that have a p-value."""
    corrected = iter(holm([result.p for result in results if result.p is not None]))
    return [result if result.p is None else replace(result, p=next(corrected)) for result in results]


def _gap(systems: Mapping[str, Grades], system: str, against: str) -> RatingGap | None:
    sides = [systems[system], systems[against]]
    # An example that is left blank for one system is dropped for both. An example that only one system has is
    # kept, because the systems may have been rated on different conversations.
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


class Score(NamedTuple):
    """One grade, or one win, tie or loss, from a rater who chatted live. A conversation has one rater."""

    value: float
    rater: str
    conversation: str


def clustered_test(
    scores: Sequence[Score], against: Sequence[Score] | float, value_range: tuple[float, float]
) -> Difference | None:
    """Test the mean of `scores` against the mean of other scores, or against a number.

    On rating sheets, every rater sees every example, so `_gap` adds the variances between dialogues and
    between raters. Here a conversation has only one rater, so the variance between raters already includes
    the variance between conversations. But with few raters, its estimate may be too low by chance. The test
    therefore uses whichever variance gives the widest interval.

    Returns:
        The difference. It is None if a side has too few conversations, or if there are several raters but
        one of them gave all of a side's scores.
    """
    sides = [scores, against] if isinstance(against, Sequence) else [scores]
    if min(len({score.conversation for score in side}) for side in sides) < FEWEST_DIALOGUES:
        return None
    values = [np.array([[score.value] for score in side]) for side in sides]
    raters = [np.array([score.rater for score in side]) for side in sides]
    conversations = [np.array([score.conversation for score in side]) for side in sides]
    variances = [_clustered_variance(values, conversations)]
    if len(set(np.concatenate(raters))) > 1:
        if min(len(set(side)) for side in raters) == 1:
            return None
        variances.append(_clustered_variance(values, raters))
    # If all scores are equal, the variances above are zero. As in Agresti and Coull's interval, one imagined
    # score at each end of the range keeps a small sample from looking certain.
    padded = sum(float(np.var([*side[:, 0], *value_range], ddof=1)) / len(side) for side in values)
    variances.append(Variance(padded, sum(map(len, sides)) - 1))
    gap = _mean(values[0]) - (_mean(values[1]) if isinstance(against, Sequence) else against)
    tests = [Difference.tested(gap, [variance], of_methods=False) for variance in variances]
    return max(tests, key=lambda test: test.margin)


def _clustered_variance(values: Sequence[np.ndarray], clusters: Sequence[np.ndarray]) -> Variance:
    """Return the jackknife variance of one side's mean, or of the gap between two, over whole clusters."""
    every_cluster, sizes = np.unique(np.concatenate(clusters), return_counts=True)
    first, *second = (_means_without(*side, every_cluster) for side in zip(values, clusters, strict=True))
    # If a few raters gave most of the scores, the variance rests on those few. So the degrees of freedom come
    # from Kish's effective number of clusters, which is the actual number if their sizes are equal.
    effective_clusters = round(sizes.sum() ** 2 / np.square(sizes).sum())
    variance = _jackknife(first - second[0] if second else first)
    return variance._replace(freedom=max(1, effective_clusters - 1))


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
