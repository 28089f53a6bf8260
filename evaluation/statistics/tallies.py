"""What a metric keeps of each dialogue: enough to score any choice of dialogues, and to resample them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Protocol, Self

import numpy as np

from evaluation.counts import percent

_BOOTSTRAP_ROUNDS = 1000

Units = Sequence[int | Sequence[int]]  # each is the position of a dialogue, or those of a group's dialogues


class Tally(Protocol):
    def __len__(self) -> int: ...

    def select(self, units: Units) -> Self:
        """Keep these dialogues. Those of one unit are merged, so that they are resampled together."""

    def score(self) -> float: ...

    def deviations(self) -> np.ndarray:
        """How far each resample of the dialogues moves the score. Their squares sum to its variance.

        All systems get the same resamples, so these average over seeds and subtract between systems.
        """


@dataclass(frozen=True)
class Sums:
    """Counts that add up over dialogues. They are resampled by the bootstrap."""

    counts: np.ndarray  # (dialogues, columns)
    formula: Callable[[np.ndarray], np.ndarray]  # from totals (..., columns) to scores (...)

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, units: Units) -> "Sums":
        return Sums(unit_sums(self.counts, units), self.formula)

    def score(self) -> float:
        return float(self.formula(self.counts.sum(axis=0)))

    def deviations(self) -> np.ndarray:
        dialogues = len(self.counts)
        scores = self.formula(_bootstrap_draws(dialogues) @ self.counts)
        # The bootstrap divides by n where an unbiased variance has n - 1.
        return (scores - scores.mean()) * math.sqrt(dialogues / (dialogues - 1) / (len(scores) - 1))


def ratio(totals: np.ndarray) -> np.ndarray:
    """Divide the first column by the second. Where nothing was counted, the score is NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return totals[..., 0] / totals[..., 1]


@dataclass(frozen=True)
class Means(Sums):
    """A mean that keeps each reply's value, so that two systems can be compared on the same examples."""

    values: list[np.ndarray]  # for each dialogue; NaN for a reply that has none

    @classmethod
    def of(cls, values: Sequence[Sequence[float | None] | np.ndarray]) -> "Means":
        arrays = [np.array(dialogue, dtype=np.float64) for dialogue in values]
        counts = [(np.nansum(dialogue), np.isfinite(dialogue).sum()) for dialogue in arrays]
        return cls(np.array(counts, dtype=np.float64).reshape(-1, 2), ratio, arrays)

    @classmethod
    def of_sums(cls, counts: np.ndarray, sizes: Sequence[int] | np.ndarray) -> Sums:
        """Estimate the values from each dialogue's sum and count alone. Other counts stay as they are."""
        if counts.shape[1] != 2 or not ((counts[:, 1] % 1 == 0) & (counts[:, 1] <= sizes)).all():
            return Sums(counts, ratio)
        values = [
            np.where(np.arange(size) < row[1], ratio(row), np.nan)
            for row, size in zip(counts, sizes, strict=True)
        ]
        return cls(counts, ratio, values)

    def select(self, units: Units) -> "Means":
        return Means(unit_sums(self.counts, units), ratio, _unit_lists(self.values, units))

    def listed(self) -> list[list[float | None]]:
        """Return the values in a form that JSON can hold."""
        return [[None if math.isnan(value) else value for value in row.tolist()] for row in self.values]


def unit_sums(counts: np.ndarray, units: Units) -> np.ndarray:
    members = list(map(_members, units))
    starts = np.cumsum([0, *map(len, members)])[:-1]
    return np.add.reduceat(counts[list(chain(*members))], starts)


def _unit_lists(arrays: Sequence[np.ndarray], units: Units) -> list[np.ndarray]:
    return [np.concatenate([arrays[dialogue] for dialogue in _members(unit)]) for unit in units]


def _members(unit: int | Sequence[int]) -> Sequence[int]:
    return unit if isinstance(unit, Sequence) else [unit]


@lru_cache(maxsize=1)
def _bootstrap_draws(dialogues: int) -> np.ndarray:
    """(rounds, dialogues): how often each resample holds each dialogue."""
    shares = np.full(dialogues, 1 / dialogues)
    return np.random.default_rng(0).multinomial(dialogues, shares, _BOOTSTRAP_ROUNDS).astype(np.float64)


@dataclass(frozen=True)
class DistinctGrams:
    """Distinct n-grams over all n-grams. A bootstrap's repeats deflate that, so it takes the jackknife."""

    ids: list[np.ndarray]  # of each dialogue's distinct n-grams
    totals: np.ndarray  # (dialogues,)

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, units: Units) -> "DistinctGrams":
        ids = _unit_lists(self.ids, units)
        distinct = [
            grams if len(_members(unit)) == 1 else np.unique(grams)
            for grams, unit in zip(ids, units, strict=True)
        ]
        return DistinctGrams(distinct, unit_sums(self.totals, units))

    def score(self) -> float:
        return float(percent(len(np.unique(np.concatenate(self.ids))), self.totals.sum()))

    def deviations(self) -> np.ndarray:
        """Leaving a dialogue out removes the n-grams that it alone has."""
        dialogues = len(self.ids)
        holders = np.repeat(np.arange(dialogues), [len(own) for own in self.ids])
        _, first_seen, seen_in = np.unique(np.concatenate(self.ids), return_index=True, return_counts=True)
        lost = np.bincount(holders[first_seen[seen_in == 1]], minlength=dialogues)
        scores = percent(len(seen_in) - lost, self.totals.sum() - self.totals)
        return (scores - scores.mean()) * math.sqrt((dialogues - 1) / dialogues)
