"""`f1_gain` against its definition."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from evaluation.scores.subsets import score_predictions
from tests.evaluation.made_up_replies import made_up_predictions


def f1(reply, references):
    def against(reference):
        ours, theirs = Counter(reply.split()), Counter(reference.split())
        return 200 * (ours & theirs).total() / (ours.total() + theirs.total())

    return max(map(against, references))


def gains(rows):
    """Compute f1_gain from its equation, with every example of the other dialogues as chance."""
    return [
        f1(row.prediction, row.references)
        - fmean(f1(row.prediction, other.references) for other in rows if other.dialogue != row.dialogue)
        for row in rows
    ]


def scores(rows):
    return score_predictions(rows)["en-en"]


def test_a_small_test_set_gets_the_equation_with_one_chance_level_for_all_subsets():
    rows = made_up_predictions(7, seed=0)
    rows[0] = replace(rows[0], prediction="")
    rows[1] = replace(rows[1], other_references=["w9 w9", rows[1].prediction])
    expected = gains(rows)
    for subset, scored in scores(rows).items():
        chosen = [gain for gain, row in zip(expected, rows, strict=True) if row.is_in(subset)]
        assert scored["f1_gain"] == pytest.approx(fmean(chosen))


def test_sampled_references_come_close_to_all_of_them():
    rows = made_up_predictions(40, seed=0)
    assert scores(rows)["all"]["f1_gain"] == pytest.approx(fmean(gains(rows)), abs=0.4)


def test_common_words_earn_f1_and_no_gain():
    rows = [replace(row, prediction="w1 w1 w2 w3 w4") for row in made_up_predictions(100, seed=0)]
    scored = scores(rows)["all"]
    assert scored["f1_word"] > 30 and scored["f1_gain"] == pytest.approx(0, abs=0.05)


def test_one_dialogue_has_no_chance_level():
    assert "f1_gain" not in scores(made_up_predictions(1, seed=0))["all"]
