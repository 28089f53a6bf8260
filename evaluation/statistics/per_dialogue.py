"""A metric's sufficient statistics for each dialogue, from which any subset is scored and resampled."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, count, pairwise, starmap
from typing import Any, Protocol, Self

import numpy as np

from evaluation.counts import percent

_BOOTSTRAP_ROUNDS = 1000

Formula = Callable[[np.ndarray], np.ndarray]  # from totals (..., columns) to scores (...)
# The units that the bootstrap resamples. A unit is one dialogue's position, or the positions of a group of
# related dialogues, such as the parts of one conversation.
Units = Sequence[int | Sequence[int]]


class Statistic(Protocol):
    """One metric's statistics for each dialogue, for the replies of one system (a model or a baseline)."""

    def __len__(self) -> int: ...

    def select(self, units: Units) -> Self:
        """Keep only these dialogues. The dialogues of a unit are merged, and so resampled together."""

    def score(self) -> float: ...

    def deviations(self) -> np.ndarray:
        """Return each resample's score minus the mean over resamples.

        The deviations are scaled so that their squares sum to the score's variance.

        All systems get the same resamples. Deviations can therefore be averaged over seeds, and subtracted
        between systems.
        """


@dataclass(frozen=True)
class Sums:
    """Counts that add up over dialogues. The score's variance is estimated by the bootstrap."""

    counts: np.ndarray  # (dialogues, columns)
    formula: Formula

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, units: Units) -> "Sums":
        return Sums(unit_sums(self.counts, units), self.formula)

    def score(self) -> float:
        return float(self.formula(self.counts.sum(axis=0)))

    def deviations(self) -> np.ndarray:
        dialogues = len(self.counts)
        scores = self.formula(_bootstrap_draws(dialogues) @ self.counts)
        # The factor n / (n - 1) corrects the bias of the bootstrap's variance.
        return (scores - scores.mean()) * math.sqrt(dialogues / (dialogues - 1) / (len(scores) - 1))


def ratio(totals: np.ndarray) -> np.ndarray:
    """Divide the first column by the second. The result is NaN where nothing was counted."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return totals[..., 0] / totals[..., 1]


@dataclass(frozen=True)
class Means(Sums):
    """A mean that keeps each reply's value, so that two systems can be compared on the same examples."""

    values: list[np.ndarray]  # the values of each dialogue's replies; NaN for an ungraded reply

    @classmethod
    def of(cls, values: Sequence[Sequence[float | None] | np.ndarray]) -> "Means":
        flat = np.array(list(chain(*values)), dtype=np.float64)
        spans = list(starmap(slice, pairwise(accumulate(map(len, values), initial=0))))
        graded, is_graded = np.nan_to_num(flat), np.isfinite(flat)
        counts = [(graded[span].sum(), np.count_nonzero(is_graded[span])) for span in spans]
        return cls(np.array(counts, dtype=np.float64).reshape(-1, 2), ratio, [flat[span] for span in spans])

    def select(self, units: Units) -> "Means":
        # A metric may have been computed on only a sample of the dialogues. The other dialogues have no
        # values, and are dropped so that they do not add to the sample size.
        values = _concatenate_by_unit(self.values, units)
        sampled = np.array([len(unit) > 0 for unit in values], dtype=bool)
        return Means(unit_sums(self.counts, units)[sampled], ratio, [unit for unit in values if len(unit)])


def unit_sums(counts: np.ndarray, units: Units) -> np.ndarray:
    members = list(map(_members, units))
    starts = np.cumsum([0, *map(len, members)])[:-1]
    return np.add.reduceat(counts[list(chain(*members))], starts)


def _concatenate_by_unit(arrays: Sequence[np.ndarray], units: Units) -> list[np.ndarray]:
    return [np.concatenate([arrays[dialogue] for dialogue in _members(unit)]) for unit in units]


def _members(unit: int | Sequence[int]) -> Sequence[int]:
    return [unit] if isinstance(unit, (int, np.integer)) else unit


@lru_cache(maxsize=1)
def _bootstrap_draws(dialogues: int) -> np.ndarray:
    """Return how often each dialogue is drawn in each bootstrap round, as (rounds, dialogues)."""
    probabilities = np.full(dialogues, 1 / dialogues)
    return (
        np.random.default_rng(0).multinomial(dialogues, probabilities, _BOOTSTRAP_ROUNDS).astype(np.float64)
    )


@dataclass(frozen=True)
class DistinctGrams:
    """The statistics of Distinct: the number of distinct n-grams divided by the number of all n-grams.

    The variance is estimated by the jackknife, because the bootstrap repeats dialogues, which lowers
    Distinct.
    """

    ids: list[np.ndarray]  # the ids of each dialogue's distinct n-grams
    totals: np.ndarray  # (dialogues,)

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, units: Units) -> "DistinctGrams":
        ids = _concatenate_by_unit(self.ids, units)
        distinct = [
            grams if len(_members(unit)) == 1 else np.unique(grams)
            for grams, unit in zip(ids, units, strict=True)
        ]
        return DistinctGrams(distinct, unit_sums(self.totals, units))

    def score(self) -> float:
        return float(percent(len(np.unique(np.concatenate(self.ids))), self.totals.sum()))

    def deviations(self) -> np.ndarray:
        # Leaving a dialogue out removes the n-grams that occur in no other dialogue.
        dialogues = len(self.ids)
        dialogue_of_gram = np.repeat(np.arange(dialogues), [len(grams) for grams in self.ids])
        _, first_seen, occurrences = np.unique(
            np.concatenate(self.ids), return_index=True, return_counts=True
        )
        unique_grams = np.bincount(dialogue_of_gram[first_seen[occurrences == 1]], minlength=dialogues)
        scores = percent(len(occurrences) - unique_grams, self.totals.sum() - self.totals)
        return (scores - scores.mean()) * math.sqrt((dialogues - 1) / dialogues)


def statistic_to_json(statistic: Statistic) -> dict[str, Any]:
    """Return the statistics in a JSON-serialisable form, from which no text can be recovered."""
    if isinstance(statistic, Means):
        rows = (row.tolist() for row in statistic.values)
        return {"values": [[None if math.isnan(value) else value for value in row] for row in rows]}
    if isinstance(statistic, Sums):
        columns = (column.astype(int) if (column % 1 == 0).all() else column for column in statistic.counts.T)
        return {"columns": [column.tolist() for column in columns]}
    if not isinstance(statistic, DistinctGrams):
        raise TypeError(f"A {type(statistic).__name__} cannot be stored.")
    # The ids are hashes, which could be reversed by trying n-grams. So each n-gram is stored as its frequency
    # rank instead. N-grams that occur in only one dialogue, as most do, are only counted for that dialogue.
    frequencies = Counter(np.concatenate(statistic.ids).tolist())
    ranks = {gram: rank for rank, (gram, dialogues) in enumerate(frequencies.most_common()) if dialogues > 1}
    shared = [sorted(ranks[gram] for gram in ids.tolist() if gram in ranks) for ids in statistic.ids]
    unique = [len(ids) - len(shared_ids) for ids, shared_ids in zip(statistic.ids, shared, strict=True)]
    return {"shared": shared, "unique": unique, "totals": statistic.totals.tolist()}


def statistic_from_json(content: dict[str, Any], formula: Formula) -> Statistic:
    """Restore what `statistic_to_json` returned. Only plain `Sums` use the metric's `formula`."""
    if "columns" in content:
        counts = np.array(content["columns"], dtype=np.float64).T
        if "values" in content:  # a migrated record: its sums are exact, but its values are estimates
            return Means(counts, ratio, Means.of(content["values"]).values)
        return Sums(counts, formula)
    if "values" in content:
        return Means.of(content["values"])
    unused_ids = count(-1, -1)
    ids = [
        np.array([*shared, *(next(unused_ids) for _ in range(unique))], dtype=np.int64)
        for shared, unique in zip(content["shared"], content["unique"], strict=True)
    ]
    return DistinctGrams(ids, np.array(content["totals"]))
