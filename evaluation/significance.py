"""Intervals and tests that count two kinds of luck: the draw of test dialogues, and the draw of seeds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

from evaluation.catalogue import METRICS
from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from evaluation.tallies import Tally
from evaluation.training_text import TrainingText

SIGNIFICANT = 0.05  # a p-value below this
FEWEST_DIALOGUES = 10  # with fewer, resampling says too little about the variance
_VARIANCE_CONFIDENCE = 0.75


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

    def scores(self) -> dict[str, float]:
        scores = {
            name: score for name, tally in self.tallies.items() if not math.isnan(score := tally.score())
        }
        return {"n": int(self.sizes.sum())} | scores


class Variance(NamedTuple):
    """One source of luck in a figure."""

    value: float
    freedom: int

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Variance":
        return cls(float(np.var(values, ddof=1)) / len(values), len(values) - 1)


@dataclass(frozen=True)
class Difference:
    """A gap, with its 95% interval and its two-sided p-value."""

    gap: float
    margin: float
    p_value: float
    of_methods: bool  # False where it says nothing of other seeds, and so speaks of the checkpoints alone

    @property
    def interval(self) -> tuple[float, float]:
        return self.gap - self.margin, self.gap + self.margin

    @classmethod
    def tested(cls, gap: float, variances: Sequence[Variance], of_methods: bool) -> "Difference":
        """A t-test against zero, with Satterthwaite's degrees of freedom."""
        values, freedoms = np.array(variances, dtype=np.float64).T
        # What is left of exactly equal figures is rounding, which must not be tested.
        gap, error = round(gap, 12), round(math.sqrt(values.sum()), 12)
        if not error:
            return cls(gap, 0, float(gap == 0), of_methods)
        # Two seeds, or a single row's few, often agree by chance. The rule would then trust the dialogues'
        # many degrees of freedom, and call up to 13% of equal methods different. Upper limits prevent that.
        if len(variances) < 3 or freedoms.min() < 2:
            values = values * freedoms / chdtri(freedoms, _VARIANCE_CONFIDENCE)
        freedom = values.sum() ** 2 / (values**2 / freedoms).sum()
        margin = float(stdtrit(freedom, 1 - SIGNIFICANT / 2)) * error
        return cls(gap, margin, float(2 * stdtr(freedom, -abs(gap) / error)), of_methods)


@dataclass(frozen=True)
class Estimate:
    """A system's mean score over its runs, and what its luck is judged by."""

    score: float
    by_seed: dict[Hashable, float]  # empty for a system that is not trained
    deviations: np.ndarray  # see Tally
    dialogues: int

    @classmethod
    def of(cls, runs: Sequence[Tally], dialogues: int, seeds: Sequence[Hashable] = ()) -> "Estimate":
        """`seeds` names each run's. Runs of one seed share most of their luck, so they count as one."""
        scores = [run.score() for run in runs]
        by_seed = {
            seed: fmean(score for score, own in zip(scores, seeds, strict=True) if own == seed)
            for seed in seeds
        }
        return cls(fmean(scores), by_seed, np.mean([run.deviations() for run in runs], axis=0), dialogues)

    @property
    def interval(self) -> tuple[float, float]:
        """95%."""
        return self.minus(Estimate(0, {}, np.zeros(1), self.dialogues)).interval

    def minus(self, other: "Estimate", same_checkpoints: bool = False) -> Difference:
        """On the same dialogues. With `same_checkpoints`, the two are paired by seed as well."""
        variances = [Variance(float(np.square(self.deviations - other.deviations).sum()), self.dialogues - 1)]
        samples = [list(side.by_seed.values()) for side in (self, other) if side.by_seed]
        if same_checkpoints:
            samples = [[score - other.by_seed[seed] for seed, score in self.by_seed.items()]]
        if of_methods := all(len(sample) > 1 for sample in samples):
            variances += map(Variance.of_mean, samples)
        return Difference.tested(self.score - other.score, variances, of_methods)


def estimates(runs: Sequence[DialogueCounts], seeds: Sequence[Hashable] = ()) -> dict[str, Estimate]:
    """For each metric that all of a system's runs test. Too few dialogues with a score give none."""
    dialogues, *others = {len(run) for run in runs}
    if others:
        raise ValueError("The runs must hold the same dialogues.")
    found = {
        name: Estimate.of([run.tallies[name] for run in runs], dialogues, seeds)
        for name in runs[0].tested
        if dialogues >= FEWEST_DIALOGUES and all(name in run.tested for run in runs)
    }
    return {name: one for name, one in found.items() if np.isfinite(one.deviations).all()}


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected by Holm's method, which bounds the chance of any false alarm among them."""
    order = np.argsort(p_values, kind="stable")
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
