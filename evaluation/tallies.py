"""What a metric keeps of each dialogue: enough to score any choice of dialogues, and to resample them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol, Self

import numpy as np
from scipy.sparse import csr_array

from evaluation.counts import percent

CONFIDENCE = 0.95
_ROUNDS_AT_ONCE = 250


class Tally(Protocol):
    def select(self, dialogues: Sequence[int]) -> Self: ...

    def score(self) -> float: ...

    @classmethod
    def interval(cls, seeds: Sequence[Self], draws: np.ndarray) -> tuple[float, float]:
        """Of the seeds' mean score. `draws` (rounds, dialogues) counts each dialogue in each resample."""

    def swapped_gaps(self, other: Self, swaps: np.ndarray) -> np.ndarray:
        """This score less the other's, once the dialogues in `swaps` (rounds, dialogues) trade places."""


@dataclass(frozen=True)
class Sums:
    """Counts that add up over dialogues. The interval is the percentile bootstrap's."""

    counts: np.ndarray  # (dialogues, columns)
    formula: Callable[[np.ndarray], np.ndarray]  # from totals (..., columns) to scores (...)

    def select(self, dialogues: Sequence[int]) -> "Sums":
        return Sums(self.counts[list(dialogues)], self.formula)

    def score(self) -> float:
        return float(self.formula(self.counts.sum(axis=0)))

    @classmethod
    def interval(cls, seeds: Sequence["Sums"], draws: np.ndarray) -> tuple[float, float]:
        resampled = np.mean([seed.formula(draws @ seed.counts) for seed in seeds], axis=0)
        low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return float(low), float(high)

    def swapped_gaps(self, other: "Sums", swaps: np.ndarray) -> np.ndarray:
        moved = swaps @ (other.counts - self.counts)
        return self.formula(self.counts.sum(axis=0) + moved) - self.formula(other.counts.sum(axis=0) - moved)


@dataclass(frozen=True)
class DistinctGrams:
    """Distinct n-grams over all n-grams. A bootstrap's repeats deflate that, so it takes the jackknife."""

    ids: list[np.ndarray]  # of each dialogue's distinct n-grams
    totals: np.ndarray  # (dialogues,)

    def select(self, dialogues: Sequence[int]) -> "DistinctGrams":
        return DistinctGrams([self.ids[dialogue] for dialogue in dialogues], self.totals[list(dialogues)])

    def score(self) -> float:
        return float(percent(len(np.unique(np.concatenate(self.ids))), self.totals.sum()))

    @classmethod
    def interval(cls, seeds: Sequence["DistinctGrams"], draws: np.ndarray) -> tuple[float, float]:
        without_one = np.mean([seed._without_each() for seed in seeds], axis=0)
        error = math.sqrt((len(without_one) - 1) * without_one.var())
        margin = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error
        score = float(np.mean([seed.score() for seed in seeds]))
        return max(score - margin, 0.0), min(score + margin, 100.0)

    def swapped_gaps(self, other: "DistinctGrams", swaps: np.ndarray) -> np.ndarray:
        ours, theirs = self._swapped_distinct(other, swaps.astype(bool))
        moved = swaps @ (other.totals - self.totals)
        return percent(ours, self.totals.sum() + moved) - percent(theirs, other.totals.sum() - moved)

    def _occurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """The n-gram's id and the dialogue's position, for each n-gram in each dialogue."""
        return np.concatenate(self.ids), np.repeat(np.arange(len(self.ids)), [len(own) for own in self.ids])

    def _without_each(self) -> np.ndarray:
        """Leaving a dialogue out removes the n-grams that it alone has."""
        ids, dialogues = self._occurrences()
        _, first_seen, seen_in = np.unique(ids, return_index=True, return_counts=True)
        own = np.bincount(dialogues[first_seen[seen_in == 1]], minlength=len(self.ids))
        return percent(len(seen_in) - own, self.totals.sum() - self.totals)

    def _swapped_distinct(self, other: "DistinctGrams", swaps: np.ndarray) -> np.ndarray:
        """How many distinct n-grams each system has after each round's swaps, shape (2, rounds)."""
        (our_ids, our_dialogues), (their_ids, their_dialogues) = self._occurrences(), other._occurrences()
        known, grams = np.unique(np.concatenate([our_ids, their_ids]), return_inverse=True)
        in_ours = np.bincount(grams[: len(our_ids)], minlength=len(known)).astype(np.int32)[:, None]
        in_theirs = np.bincount(grams[len(our_ids) :], minlength=len(known)).astype(np.int32)[:, None]
        # Swapping a dialogue changes by -1, 0 or 1 the number of our dialogues that have an n-gram.
        changes = np.repeat(np.array([-1, 1], dtype=np.int32), [len(our_ids), len(their_ids)])
        dialogues = np.concatenate([our_dialogues, their_dialogues])
        effects = csr_array((changes, (grams, dialogues)), shape=(len(known), len(self.ids)))
        counts = []
        for start in range(0, len(swaps), _ROUNDS_AT_ONCE):
            moved = effects @ swaps[start : start + _ROUNDS_AT_ONCE].T
            counts.append([(moved > -in_ours).sum(0), (moved < in_theirs).sum(0)])
        return np.concatenate(counts, axis=1)
