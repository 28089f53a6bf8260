"""Simulate the significance tests for two methods whose seeds correlate, with and without pairing the seeds.

Each trial simulates the scores of two methods, as two rows of a comparison without baselines. It tests them
with the code behind `retort compare` and a study's claims. A run's score on a dialogue is the method's true
score plus Gaussian noise (see `simulated_rows`). A "star" is a significant difference. The whole table takes
about five minutes.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import typer

from evaluation.metric import Metric
from evaluation.scores.subsets import TaskDialogues
from evaluation.statistics.significance import SIGNIFICANT, compare_estimates
from retort.reports.comparison import Comparison
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry, ScoredRun
from retort.run.score_record import MetricDescription, ScoreRecord, TaskRecord
from retort.studies.claims import SUPPORTED, verdicts
from retort.studies.schema import Claim

SEEDS, CORRELATIONS = range(2, 9), (0, 0.3, 0.6, 0.9)
_TASK, _DIALOGUES = "en-en", 10
_TEST_SET = TaskDialogues([1] * _DIALOGUES, ["novel"] * _DIALOGUES, [None] * _DIALOGUES)
# Building a comparison is slow, so each one has many metrics. Each metric is an independent trial.
_METRICS = {f"trial_{number}": MetricDescription.of(Metric()) for number in range(50)}
# The margin of the equivalence tests. A wider margin is easier to pass, so a huge one is the worst case.
_MARGIN = 100


@dataclass(frozen=True)
class Setting:
    """The variation in a simulated experiment, in units of the standard deviation between one row's seeds.

    Attributes:
        seeds: The number of seeds of each row.
        correlation: The correlation between the two rows' scores with the same seed.
        test_set_error: The standard deviation of the gap between the rows, over test sets.
        other_spread: The standard deviation between the seeds of the second row.
    """

    seeds: int
    correlation: float
    test_set_error: float = 0.25
    other_spread: float = 1

    def random(self) -> np.random.Generator:
        """Return a random generator whose seed differs for each line of the printed table."""
        return np.random.default_rng([self.seeds, round(100 * self.correlation)])


def simulated_rows(setting: Setting, gap: float, random: np.random.Generator) -> Comparison:
    """Return a comparison of the rows A and B, where the true score of A is higher by `gap`."""
    trials, seeds, correlation = len(_METRICS), setting.seeds, setting.correlation
    difficulty = random.normal(0, 5, (trials, 1, _DIALOGUES))  # of each dialogue, for both rows
    shared_luck = random.normal(size=(trials, seeds, 1))  # of each seed, for both rows
    entries = []
    for name, mean, spread in (("A", gap, 1), ("B", 0, setting.other_spread)):
        row_luck = random.normal(size=(trials, seeds, 1))  # of each seed, for this row alone
        luck = spread * (correlation**0.5 * shared_luck + (1 - correlation) ** 0.5 * row_luck)
        # How well each dialogue suits this method. This term makes the gap differ between test sets.
        affinity = random.normal(0, setting.test_set_error * (_DIALOGUES / 2) ** 0.5, (trials, 1, _DIALOGUES))
        scores = mean + difficulty + luck + affinity
        runs = [ScoredRun(_record(name, seed, scores[:, seed]), {}, Path(name)) for seed in range(seeds)]
        entries.append(Entry(name, _TASK, runs))
    return compare_entries(entries, entries[1], {}, subsets=())


def _record(row: str, seed: int, scores: np.ndarray) -> ScoreRecord:
    """Return the score record of one run, given its score in each trial and dialogue."""
    statistics = [
        {"metrics": [name], "columns": [values, [1] * _DIALOGUES]}
        for name, values in zip(_METRICS, scores.tolist(), strict=True)
    ]
    task = _SimulatedTask("", "", _TEST_SET, None, {}, statistics)
    return ScoreRecord("simulated", "model", [], _METRICS, {_TASK: task}, seed=seed, model=f"{row} {seed}")


class _SimulatedTask(TaskRecord):
    replies = ""  # there are no replies to hash


def error_rates(setting: Setting, trials: int) -> dict[str, float]:
    """Return the false positive rates of the significance test and of the equivalence test.

    The true gap is zero for the first test, and exactly the margin for the second.
    """
    random, stars, equivalences = setting.random(), [], []
    for _ in range(trials // len(_METRICS)):
        equal = simulated_rows(setting, 0, random)
        stars += [bool(score.mark) for score in equal.scores("novel")[equal.entries[0]].values()]
        at_margin = simulated_rows(setting, _MARGIN, random)
        for name in _METRICS:  # one claim at a time, so that Holm's correction does not lower the rate
            claim = Claim.model_validate({"better": "A", "than": "B", "in": name, "same_within": _MARGIN})
            (verdict,) = verdicts([claim], [at_margin])
            equivalences.append(verdict.verdict == SUPPORTED)
    return {"false star": fmean(stars), "false equivalence": fmean(equivalences)}


def power(setting: Setting, trials: int) -> dict[str, float]:
    """Return the share of trials that detect a true gap, for each of three tests.

    `rule` is Retort's choice of whether to pair the seeds. `unpaired` and `paired` force that choice.
    The gap is three times the standard error that it would have if the seeds did not correlate.
    """
    gap = 3 * ((1 + setting.other_spread**2) / setting.seeds + setting.test_set_error**2) ** 0.5
    random, found = setting.random(), defaultdict(list)
    for _ in range(trials // len(_METRICS)):
        comparison = simulated_rows(setting, gap, random)
        row_a, row_b = comparison.entries
        for name in _METRICS:
            first, second = (comparison.estimates(row, "novel")[name] for row in (row_a, row_b))
            differences = {
                "rule": comparison.difference(row_a, row_b, "novel", name),
                "unpaired": compare_estimates(first, second, paired_by_seed=False),
                "paired": compare_estimates(first, second, paired_by_seed=True),
            }
            for test, difference in differences.items():
                assert difference is not None
                found[test].append(difference.p_value < SIGNIFICANT and difference.gap > 0)
    return {test: fmean(outcomes) for test, outcomes in found.items()}


def main(
    trials: int = 2000, power_trials: int = 1000, test_set_error: float = 0.25, other_spread: float = 1
) -> None:
    """Print the error rates and the power in percent, for each number of seeds and each correlation."""
    print("seeds", "correlation", "false star", "false equivalence", "rule", "unpaired", "paired", sep="\t")
    for seeds, correlation in product(SEEDS, CORRELATIONS):
        setting = Setting(seeds, correlation, test_set_error, other_spread)
        shares = error_rates(setting, trials) | power(setting, power_trials)
        print(seeds, correlation, *(f"{100 * share:.1f}" for share in shares.values()), sep="\t", flush=True)


if __name__ == "__main__":
    typer.run(main)
