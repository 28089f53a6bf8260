from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from evaluation.counts import score_replies
from evaluation.significance import DialogueCounts, intervals, paired_test
from tests.evaluation.made_up_replies import made_up_predictions

TESTED = ("bleu1", "bleu2", "bleu3", "bleu4", "f1_char", "f1_word", "dist1", "dist2")
POPULATION = 2000
TEST_SET = 30


def system(seed, dialogues=POPULATION, **traits):
    return DialogueCounts.of(made_up_predictions(dialogues, seed, **traits))


@pytest.fixture(scope="module")
def equals():
    """Two equally good systems, on a population of dialogues from which trials draw their test sets."""
    return system(seed=1), system(seed=2)


def draws(trials, population=POPULATION, size=TEST_SET):
    random = np.random.default_rng(0)
    return [random.choice(population, size, replace=False) for _ in range(trials)]


def rejection_rates(first, second, test_sets):
    p_values = [
        paired_test([first.select(chosen)], [second.select(chosen)], rounds=99, seed=trial)
        for trial, chosen in enumerate(test_sets)
    ]
    return {name: np.mean([trial[name] <= 0.05 for trial in p_values]) for name in TESTED}


def scores_of(rows):
    return score_replies([row.prediction for row in rows], [row.reference for row in rows], "en")


def test_equal_systems_are_told_apart_in_one_trial_of_twenty(equals):
    rates = rejection_rates(*equals, draws(1000))
    assert all(0.03 <= rate <= 0.07 for rate in rates.values()), rates


def test_a_planted_gain_in_quality_is_found(equals):
    better = system(seed=3, dialogues=300, quality=0.7)
    rates = rejection_rates(equals[0], better, draws(50, population=300, size=60))
    assert all(rates[name] >= 0.9 for name in TESTED if not name.startswith("dist")), rates


def test_a_planted_gain_in_variety_is_found(equals):
    livelier = system(seed=3, dialogues=300, skew=1.1)
    rates = rejection_rates(equals[0], livelier, draws(50, population=300, size=60))
    assert min(rates["dist1"], rates["dist2"]) >= 0.9, rates


def test_intervals_cover_the_score_expected_of_a_test_set_of_their_size(equals):
    samples = [equals[0].select(chosen) for chosen in draws(300, size=60)]
    scores = [sample.scores() for sample in samples]
    bounds = [intervals([sample], rounds=250, seed=trial) for trial, sample in enumerate(samples)]
    for name in TESTED:
        expected = np.mean([trial[name] for trial in scores])
        coverage = np.mean([trial[name][0] <= expected <= trial[name][1] for trial in bounds])
        assert 0.91 <= coverage <= 0.995, name


def test_p_values_approach_those_of_scoring_every_swap_from_the_text():
    first, second = made_up_predictions(5, seed=1), made_up_predictions(5, seed=2, quality=0.8)
    gaps = []
    for swapped in product([False, True], repeat=5):
        pairs = [
            pair[:: -1 if swapped[int(pair[0].dialogue)] else 1] for pair in zip(first, second, strict=True)
        ]
        ours, theirs = map(scores_of, zip(*pairs, strict=True))
        gaps.append({name: abs(ours[name] - theirs[name]) for name in TESTED})
    exact = {name: np.mean([gap[name] >= gaps[0][name] - 1e-9 for gap in gaps]) for name in TESTED}
    sampled = paired_test([DialogueCounts.of(first)], [DialogueCounts.of(second)], rounds=20_000)
    assert sampled == pytest.approx(exact, abs=0.015)


def test_repeating_each_reply_within_its_dialogue_adds_no_confidence():
    rows = made_up_predictions(20, seed=1)
    once, fivefold = (intervals([DialogueCounts.of(rows * times)]) for times in (1, 5))
    assert fivefold["f1_word"] == pytest.approx(once["f1_word"])


def test_a_system_does_not_differ_from_itself():
    seeds = [system(seed, dialogues=10) for seed in (1, 2)]
    assert set(paired_test(seeds[:1], seeds[:1]).values()) == {1}
    assert set(paired_test(seeds, seeds[::-1]).values()) == {1}


def test_seeds_count_through_their_mean():
    weak, strong, middling = (system(1, dialogues=60, quality=quality) for quality in (0.2, 0.8, 0.5))
    low, high = intervals([weak, strong])["f1_word"]
    assert (low + high) / 2 == pytest.approx(
        (weak.scores()["f1_word"] + strong.scores()["f1_word"]) / 2, abs=0.3
    )
    assert paired_test([weak], [middling])["f1_word"] < 0.01
    assert paired_test([weak, strong], [middling])["f1_word"] > 0.05


def test_empty_replies_and_a_single_dialogue_break_nothing():
    rows = made_up_predictions(12, seed=1)
    silent = DialogueCounts.of([replace(row, prediction="") for row in rows])
    assert set(intervals([silent]).values()) == {(0, 0)}
    assert paired_test([silent], [DialogueCounts.of(rows)])["bleu1"] < 0.01
    assert intervals([silent.select([0])]) == {}
