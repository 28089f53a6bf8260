from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from evaluation.metric import Metric
from evaluation.scores.catalogue import METRICS
from evaluation.scores.context_use import context_use, log_ratio_over_seeds
from evaluation.scores.subsets import DialogueCounts, estimates
from evaluation.statistics.per_dialogue import Sums
from evaluation.statistics.significance import Difference, Estimate, Variance, holm
from tests.evaluation.made_up_replies import made_up_predictions
from tests.marks import for_release

POPULATION, TEST_SET = 100, 40


class SameWords(Metric):
    def values(self, replies):
        return [sum(map(str.__eq__, row.prediction.split(), row.reference.split())) for row in replies]


TESTED = {name: METRICS[name] for name in ("bleu2", "bleu4", "f1_word", "dist2")} | {"mean": SameWords()}


def system(seed, dialogues=POPULATION, **traits):
    return DialogueCounts.of(made_up_predictions(dialogues, seed, **traits), TESTED)


def p_values(first, second):
    ours, theirs = estimates([first], [0]), estimates([second], [0])
    return {name: own.minus(theirs[name]).p_value for name, own in ours.items()}


def draws(trials, population, size):
    random = np.random.default_rng(0)
    return [random.choice(population, size, replace=False) for _ in range(trials)]


class Resampled(NamedTuple):
    """A statistic whose resampling is done once, for the many trials that use it."""

    value: float
    moves: np.ndarray

    def score(self):
        return self.value

    def deviations(self):
        return self.moves


@pytest.fixture(scope="module", params=[*for_release(0), 0.06], ids=["steady seeds", "lucky seeds"])
def checkpoints(request):
    """For each of 20 test sets and each metric, 30 seeds of one method."""
    luck = stats.norm.ppf(np.linspace(0, 1, 32)[1:-1]) * request.param
    seeds = [system(seed, quality=0.5 + own, skew=1.3 + own) for seed, own in enumerate(luck)]
    statistics = [
        {name: [seed.statistics[name].select(chosen) for seed in seeds] for name in TESTED}
        for chosen in draws(20, POPULATION, TEST_SET)
    ]
    return [
        {name: [Resampled(own.score(), own.deviations()) for own in row] for name, row in test_set.items()}
        for test_set in statistics
    ]


def trials(checkpoints, name, seeds):
    """1,000 pairs of rows of the same method."""
    random = np.random.default_rng(seeds)
    for test_set in checkpoints:
        for _ in range(50):
            sides = random.choice(len(test_set[name]), (2, seeds), replace=False)
            yield [Estimate.of([test_set[name][own] for own in side], TEST_SET, list(side)) for side in sides]


@pytest.mark.parametrize("seeds", [2, *for_release(3, 5)])
def test_equal_methods_are_seldom_starred(checkpoints, seeds):
    for name in TESTED:
        found = [ours.minus(theirs) for ours, theirs in trials(checkpoints, name, seeds)]
        assert all(own.of_methods for own in found)
        rate = np.mean([own.p_value < 0.05 for own in found])
        print(f"{name}, {seeds} seeds: {rate:.1%} starred")
        assert rate <= 0.065, name


def test_three_seeds_find_a_gap_of_four_standard_errors(checkpoints):
    for name in TESTED:
        pairs = list(trials(checkpoints, name, 3))
        gain = 4 * np.std([ours.score - theirs.score for ours, theirs in pairs])
        found = [replace(ours, score=ours.score + gain).minus(theirs) for ours, theirs in pairs]
        rate = np.mean([own.p_value < 0.05 and own.gap > 0 for own in found])
        print(f"{name}: {rate:.1%} found")
        assert rate >= 0.7, name


@pytest.mark.parametrize("seeds", [(2,), (3,), (2, 5)], ids=str)
@pytest.mark.parametrize("seed_error", [1, 4, 10])
def test_few_seeds_that_agree_by_chance_earn_no_star(seeds, seed_error):
    """One seed term is what kNN has against its own model, and any method against a baseline."""
    random, count = np.random.default_rng(0), 2000
    samples = [random.normal(0, seed_error * np.sqrt(2), (count, n)) for n in seeds]
    gaps = random.normal(size=count) + sum(own.mean(axis=1) for own in samples)
    found = [
        Difference.tested(gap, [Variance(1, 199), *map(Variance.of_mean, own)], True).p_value < 0.05
        for gap, *own in zip(gaps, *samples, strict=True)
    ]
    assert np.mean(found) <= 0.065


def mean_of(values):
    return Sums(np.stack([values, np.ones(len(values))], axis=1), Metric().score)


def test_seeds_alone_give_scipys_t_tests():
    ours, theirs = [3.0, 4.1, 3.4], [2.1, 2.9, 2.8]
    one, other = (Estimate.of([mean_of([own] * 20) for own in side], 20, range(3)) for side in (ours, theirs))
    for found, expected in [
        (one.minus(other), stats.ttest_ind(ours, theirs, equal_var=False)),
        (one.minus(other, paired_by_seed=True), stats.ttest_rel(ours, theirs)),
    ]:
        assert (found.p_value, *found.interval) == pytest.approx(
            (expected.pvalue, *expected.confidence_interval())
        )
    assert one.interval == pytest.approx(tuple(stats.ttest_1samp(ours, 0).confidence_interval()))


def test_single_checkpoints_get_the_paired_t_test_over_dialogues():
    theirs = np.random.default_rng(0).normal(size=12) * 5
    ours = theirs + np.random.default_rng(1).normal(size=12)
    found = Estimate.of([mean_of(ours)], 12, [0]).minus(Estimate.of([mean_of(theirs)], 12, [0]))
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert not found.of_methods and (found.gap, found.margin) == pytest.approx(
        ((high + low) / 2, (high - low) / 2), rel=0.05
    )


def test_a_baseline_needs_no_seeds_and_a_repeated_seed_is_no_second_one():
    runs = [mean_of(np.arange(20.0) + own) for own in (5, 6)]
    baseline = Estimate.of([mean_of(np.arange(20.0))], 20)
    assert Estimate.of(runs, 20, [0, 1]).minus(baseline).of_methods
    assert not Estimate.of(runs, 20, [0, 0]).minus(baseline).of_methods


def test_holm_steps_down():
    assert holm([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.6])
    assert holm([0.7, 0.6]) == [1, 1] and holm([]) == []


@pytest.fixture(scope="module")
def equals():
    return system(1, dialogues=1000), system(2, dialogues=1000)


@pytest.mark.release
def test_equal_checkpoints_are_seldom_told_apart_on_the_fewest_dialogues(equals):
    found = [p_values(*(own.select(chosen) for own in equals)) for chosen in draws(500, 1000, 10)]
    rates = {name: np.mean([trial[name] < 0.05 for trial in found]) for name in TESTED}
    assert max(rates.values()) <= 0.065, rates


@pytest.mark.parametrize(
    ("traits", "names"),
    [({"quality": 0.7}, ["bleu2", "bleu4", "f1_word", "mean"]), ({"skew": 1.1}, ["dist2"])],
)
def test_a_planted_gain_is_found(equals, traits, names):
    better = system(3, dialogues=300, **traits)
    found = [p_values(equals[0].select(chosen), better.select(chosen)) for chosen in draws(50, 300, 60)]
    assert all(np.mean([trial[name] < 0.05 for trial in found]) >= 0.9 for name in names)


def test_intervals_cover_the_score_expected_of_a_test_set_of_their_size(equals):
    samples = [estimates([equals[0].select(chosen)]) for chosen in draws(300, 1000, 60)]
    for name in TESTED:
        expected = np.mean([own[name].score for own in samples])
        coverage = np.mean([own[name].interval[0] <= expected <= own[name].interval[1] for own in samples])
        assert 0.91 <= coverage <= 0.995, name


def test_repeating_each_reply_within_its_dialogue_adds_no_confidence():
    rows = made_up_predictions(20, seed=1)
    once, fivefold = (estimates([DialogueCounts.of(rows * times)])["f1_word"] for times in (1, 5))
    assert fivefold.interval == pytest.approx(once.interval)


def test_a_system_does_not_differ_from_itself(equals):
    assert set(p_values(equals[0], equals[0]).values()) == {1}


def test_empty_replies_break_nothing_and_nine_dialogues_get_no_test():
    rows = made_up_predictions(12, seed=1)
    silent = DialogueCounts.of([replace(row, prediction="") for row in rows], TESTED)
    assert {own.interval for own in estimates([silent]).values()} == {(0, 0)}
    assert p_values(silent, DialogueCounts.of(rows, TESTED))["bleu2"] < 0.01
    assert estimates([silent.select(range(9))]) == {}


def test_the_use_of_context_counts_the_seeds_too():
    def seed(gain, dialogues=30):
        shuffled = 20 + 10 * np.random.default_rng(0).normal(gain, 0.02, dialogues)
        return context_use(np.full(dialogues, 20.0), shuffled, np.full(dialogues, 10), np.arange(dialogues))

    assert np.exp(log_ratio_over_seeds([seed(0.1)]).interval) == pytest.approx(
        seed(0.1)["ratio_interval"], abs=1e-3
    )
    assert log_ratio_over_seeds([seed(0.1), seed(0.11), seed(0.12)]).p_value < 0.05
    assert log_ratio_over_seeds([seed(0.1), seed(0.02), seed(0.3)]).p_value > 0.05
    assert log_ratio_over_seeds([seed(0.1, dialogues=9)]) is None
