"""What a metric keeps of each dialogue: enough to score any choice of dialogues, and to resample them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, Self

import numpy as np

from evaluation.counts import percent

_BOOTSTRAP_ROUNDS = 1000


class Tally(Protocol):
    def select(self, dialogues: Sequence[int]) -> Self: ...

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

    def select(self, dialogues: Sequence[int]) -> "Sums":
        return Sums(self.counts[list(dialogues)], self.formula)

    def score(self) -> float:
        return float(self.formula(self.counts.sum(axis=0)))

    def deviations(self) -> np.ndarray:
        dialogues = len(self.counts)
        scores = self.formula(_bootstrap_draws(dialogues) @ self.counts)
        # The bootstrap divides by n where an unbiased variance has n - 1.
        return (scores - scores.mean()) * math.sqrt(dialogues / (dialogues - 1) / (len(scores) - 1))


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

    def select(self, dialogues: Sequence[int]) -> "DistinctGrams":
        return DistinctGrams([self.ids[dialogue] for dialogue in dialogues], self.totals[list(dialogues)])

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
