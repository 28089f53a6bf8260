"""Intervals and paired tests that take the dialogue, not the reply, as the unit of sampling.

A system is given as one DialogueCounts per training seed, and its score is their mean.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evaluation.catalogue import METRICS
from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from evaluation.tallies import Tally
from evaluation.training_text import TrainingText

ROUNDS = 1000
SIGNIFICANT = 0.05  # a p-value below this


@dataclass(frozen=True)
class DialogueCounts:
    """One system's replies to one task, tallied by dialogue under each metric that applies."""

    sizes: np.ndarray  # replies per dialogue
    tallies: dict[str, Tally]
    tested: list[str]

    @classmethod
    def of(
        cls,
        predictions: Sequence[Prediction],
        metrics: Mapping[str, Metric] = METRICS,
        training: TrainingText | None = None,
    ) -> "DialogueCounts":
        """Dialogues keep the order in which they first occur."""
        replies = Replies(predictions, training)
        tallies = {name: metric.tally(replies) for name, metric in metrics.items() if metric.applies(replies)}
        sizes = np.array([len(own) for own in replies.dialogues])
        return cls(sizes, tallies, [name for name in tallies if metrics[name].tested])

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, dialogues: Sequence[int]) -> "DialogueCounts":
        tallies = {name: tally.select(dialogues) for name, tally in self.tallies.items()}
        return DialogueCounts(self.sizes[list(dialogues)], tallies, self.tested)

    def only(self, metrics: Sequence[str]) -> "DialogueCounts":
        """To test no other metrics than these."""
        return DialogueCounts(self.sizes, self.tallies, [name for name in self.tested if name in metrics])

    def scores(self) -> dict[str, float]:
        return {"n": int(self.sizes.sum())} | {name: tally.score() for name, tally in self.tallies.items()}


def intervals(
    system: Sequence[DialogueCounts], rounds: int = ROUNDS, seed: int = 0
) -> dict[str, tuple[float, float]]:
    """95% intervals. One dialogue gives none."""
    dialogues = _shared_length(system)
    if dialogues < 2:
        return {}
    draws = np.random.default_rng(seed).multinomial(dialogues, [1 / dialogues] * dialogues, rounds)
    draws = draws.astype(np.float64)
    tallies = {name: [run.tallies[name] for run in system] for name in _shared_metrics(system)}
    return {name: seeds[0].interval(seeds, draws) for name, seeds in tallies.items()}


def paired_test(
    first: Sequence[DialogueCounts], second: Sequence[DialogueCounts], rounds: int = ROUNDS, seed: int = 0
) -> dict[str, float]:
    """Two-sided p-values by approximate randomisation.

    Each round swaps the two systems' replies in a random half of the dialogues. No dialogue is drawn twice,
    so Distinct is not deflated.
    """
    dialogues = _shared_length([*first, *second])
    swaps = (np.random.default_rng(seed).random((1 + rounds, dialogues)) < 0.5).astype(np.float64)
    swaps[0] = 0  # the observed difference
    # Cycling through both sides' seeds weighs each equally, whatever their numbers.
    pairs = [
        (first[index % len(first)].tallies, second[index % len(second)].tallies)
        for index in range(math.lcm(len(first), len(second)))
    ]
    p_values = {}
    for name in _shared_metrics([*first, *second]):
        gaps = np.abs(
            np.mean([ours[name].swapped_gaps(theirs[name], swaps) for ours, theirs in pairs], axis=0)
        )
        p_values[name] = float(np.mean(gaps >= gaps[0] - 1e-9))
    return p_values


def _shared_length(runs: Sequence[DialogueCounts]) -> int:
    lengths = {len(run) for run in runs}
    if len(lengths) != 1:
        raise ValueError(f"The runs must hold the same dialogues, but have {sorted(lengths)}.")
    return lengths.pop()


def _shared_metrics(runs: Sequence[DialogueCounts]) -> list[str]:
    return [name for name in runs[0].tested if all(name in run.tested for run in runs)]
