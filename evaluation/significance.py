"""Intervals and paired tests that take the dialogue, not the reply, as the unit of sampling.

A system is given as one DialogueCounts per training seed, and its score is their mean.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.sparse import csr_array

from evaluation.counts import (
    DISTINCT_ORDERS,
    GRAM_TOTALS,
    corpus_scores,
    count_replies,
    gram_ids,
    overlap_scores,
    percent,
)
from evaluation.predictions import Prediction

ROUNDS = 1000
CONFIDENCE = 0.95
_ROUNDS_AT_ONCE = 250


@dataclass(frozen=True)
class DialogueCounts:
    """One system's replies to one task under protocol `words`, summed by dialogue."""

    totals: np.ndarray  # (dialogues, COLUMNS)
    grams: dict[int, list[np.ndarray]]  # by order, the ids of each dialogue's distinct n-grams

    @classmethod
    def of(cls, predictions: Sequence[Prediction]) -> "DialogueCounts":
        """Dialogues keep the order in which they first occur."""
        counts = count_replies(
            [row.prediction for row in predictions],
            [row.reference for row in predictions],
            predictions[0].language,
        )
        dialogues: dict[str, list[int]] = {}
        for position, row in enumerate(predictions):
            dialogues.setdefault(row.dialogue, []).append(position)
        return cls(
            np.stack([counts.rows[positions].sum(0) for positions in dialogues.values()]),
            {
                order: [gram_ids((counts.tokens[i] for i in rows), order) for rows in dialogues.values()]
                for order in DISTINCT_ORDERS
            },
        )

    def __len__(self) -> int:
        return len(self.totals)

    def select(self, dialogues: Sequence[int]) -> "DialogueCounts":
        grams = {order: [ids[dialogue] for dialogue in dialogues] for order, ids in self.grams.items()}
        return DialogueCounts(self.totals[list(dialogues)], grams)

    def scores(self) -> dict[str, float]:
        distinct_grams = [len(np.unique(np.concatenate(self.grams[order]))) for order in DISTINCT_ORDERS]
        return corpus_scores(self.totals.sum(0), distinct_grams, smoothing=1)

    def occurrences(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        """The n-gram's id and the dialogue's position, for each n-gram in each dialogue."""
        grams = self.grams[order]
        return np.concatenate(grams), np.repeat(np.arange(len(grams)), [len(ids) for ids in grams])


def intervals(
    system: Sequence[DialogueCounts], rounds: int = ROUNDS, seed: int = 0
) -> dict[str, tuple[float, float]]:
    """95% intervals: the percentile bootstrap for BLEU and F1, the jackknife for Distinct.

    One dialogue gives none.
    """
    dialogues = _shared_length(system)
    if dialogues < 2:
        return {}
    random = np.random.default_rng(seed)
    totals = np.stack([run.totals for run in system]).astype(np.float64)
    resampled = np.concatenate(
        [
            random.multinomial(dialogues, [1 / dialogues] * dialogues, size) @ totals
            for size in _chunks(rounds)
        ],
        axis=1,
    )
    tail = (1 - CONFIDENCE) / 2
    bounds = {}
    for name, scores in overlap_scores(resampled).items():
        low, high = np.quantile(scores.mean(0), [tail, 1 - tail])
        bounds[name] = (float(low), float(high))
    return bounds | {f"dist{order}": _distinct_interval(system, order) for order in DISTINCT_ORDERS}


def paired_test(
    first: Sequence[DialogueCounts], second: Sequence[DialogueCounts], rounds: int = ROUNDS, seed: int = 0
) -> dict[str, float]:
    """Two-sided p-values for BLEU, F1 and Distinct by approximate randomisation.

    Each round swaps the two systems' replies in a random half of the dialogues. No dialogue is drawn twice,
    so Distinct is not deflated.
    """
    dialogues = _shared_length([*first, *second])
    swaps = np.random.default_rng(seed).random((1 + rounds, dialogues)) < 0.5
    swaps[0] = False  # the observed difference
    # Cycling through both sides' seeds weighs each equally, whatever their numbers.
    pairs = [
        _swapped_differences(first[index % len(first)], second[index % len(second)], swaps)
        for index in range(math.lcm(len(first), len(second)))
    ]
    gaps = {name: np.abs(np.mean([pair[name] for pair in pairs], axis=0)) for name in pairs[0]}
    return {name: float(np.mean(gap >= gap[0] - 1e-9)) for name, gap in gaps.items()}


def _shared_length(runs: Sequence[DialogueCounts]) -> int:
    lengths = {len(run) for run in runs}
    if len(lengths) != 1:
        raise ValueError(f"The runs must hold the same dialogues, but have {sorted(lengths)}.")
    return lengths.pop()


def _chunks(rounds: int) -> Iterator[int]:
    return (min(_ROUNDS_AT_ONCE, rounds - start) for start in range(0, rounds, _ROUNDS_AT_ONCE))


def _distinct_interval(system: Sequence[DialogueCounts], order: int) -> tuple[float, float]:
    """Leaving a dialogue out removes the n-grams that it alone has, so no n-gram is ever counted twice."""
    scores, without_one = [], []
    for run in system:
        ids, dialogues = run.occurrences(order)
        _, first_seen, seen_in = np.unique(ids, return_index=True, return_counts=True)
        own = np.bincount(dialogues[first_seen[seen_in == 1]], minlength=len(run))
        totals = run.totals[:, GRAM_TOTALS[order]]
        scores.append(percent(len(seen_in), totals.sum()))
        without_one.append(percent(len(seen_in) - own, totals.sum() - totals))
    error = math.sqrt((len(system[0]) - 1) * np.mean(without_one, axis=0).var())
    margin, score = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error, float(np.mean(scores))
    return max(score - margin, 0.0), min(score + margin, 100.0)


def _swapped_differences(
    first: DialogueCounts, second: DialogueCounts, swaps: np.ndarray
) -> dict[str, np.ndarray]:
    """The first system's scores less the second's, for each row of `swaps` (rounds, dialogues)."""
    moved = swaps @ (second.totals - first.totals).astype(np.float64)
    first_totals, second_totals = first.totals.sum(0) + moved, second.totals.sum(0) - moved
    first_scores, second_scores = overlap_scores(first_totals), overlap_scores(second_totals)
    for order in DISTINCT_ORDERS:
        first_distinct, second_distinct = _swapped_distinct_grams(first, second, order, swaps)
        first_scores[f"dist{order}"] = percent(first_distinct, first_totals[:, GRAM_TOTALS[order]])
        second_scores[f"dist{order}"] = percent(second_distinct, second_totals[:, GRAM_TOTALS[order]])
    return {name: first_scores[name] - second_scores[name] for name in first_scores}


def _swapped_distinct_grams(
    first: DialogueCounts, second: DialogueCounts, order: int, swaps: np.ndarray
) -> np.ndarray:
    """How many distinct n-grams each system has after each round's swaps, shape (2, rounds)."""
    first_ids, first_dialogues = first.occurrences(order)
    second_ids, second_dialogues = second.occurrences(order)
    known, grams = np.unique(np.concatenate([first_ids, second_ids]), return_inverse=True)
    in_first = np.bincount(grams[: len(first_ids)], minlength=len(known)).astype(np.int32)[:, None]
    in_second = np.bincount(grams[len(first_ids) :], minlength=len(known)).astype(np.int32)[:, None]
    # Swapping a dialogue changes by -1, 0 or 1 the number of the first system's dialogues with an n-gram.
    changes = np.repeat(np.array([-1, 1], dtype=np.int32), [len(first_ids), len(second_ids)])
    dialogues = np.concatenate([first_dialogues, second_dialogues])
    effects = csr_array((changes, (grams, dialogues)), shape=(len(known), len(first)))
    counts = []
    for start in range(0, len(swaps), _ROUNDS_AT_ONCE):
        moved = effects @ swaps[start : start + _ROUNDS_AT_ONCE].T
        counts.append([(moved > -in_first).sum(0), (moved < in_second).sum(0)])
    return np.concatenate(counts, axis=1)
