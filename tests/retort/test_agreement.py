"""`retort agreement` on files of records. Rating sheets are in test_ratings.py."""

import json

import numpy as np
import pandas as pd
import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from scipy.stats import spearmanr

from evaluation.metric import Metric
from evaluation.ratings.agreement import correlation
from retort.commands.agreement import agreement
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output


class Threes(Metric):
    def values(self, replies):
        return [row.prediction.count("w3") or None for row in replies]


class FirstWord(Metric):
    def values(self, replies):
        return [row.prediction[:2] == row.reference[:2] for row in replies]


OWN = [f"metrics.threes._target_={__name__}.Threes", f"metrics.first._target_={__name__}.FirstWord"]


def made_up(count):
    random = np.random.default_rng(0)

    def text():
        return " ".join(f"w{word}" for word in random.integers(5, size=random.integers(3, 9)))

    return [
        {
            "context": ["Hello, you.", f"Turn {number // 3}"],
            "reply": text(),
            "reference": text(),
            "rating": random.integers(1, 6, size=3).tolist(),
        }
        for number in range(count)
    ]


def saved(folder, records):
    (path := folder / "rated.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def figures(path, *settings):
    return json.loads(command_output(agreement, path, *settings, "--json"))


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr("evaluation.ratings.agreement._ROUNDS", 100)


@pytest.mark.usefixtures("few_resamples")
def test_the_figures_are_scipys_correlations_of_nltks_scores(tmp_path):
    records = made_up(30)
    found = figures(saved(tmp_path, records))["all"]
    smoothing = SmoothingFunction().method1
    bleu = [
        round(sentence_bleu([one["reference"].split()], one["reply"].split(), (0.5, 0.5), smoothing), 12)
        for one in records
    ]
    ratings = np.array([one["rating"] for one in records])
    assert found["bleu2"]["spearman"] == pytest.approx(spearmanr(bleu, ratings.mean(axis=1)).statistic)
    assert found["bleu2"]["low"] < found["bleu2"]["spearman"] < found["bleu2"]["high"]
    others = np.stack([np.delete(ratings, rater, axis=1).mean(axis=1) for rater in range(3)], axis=1)
    assert found["raters"]["spearman"] == pytest.approx(spearmanr(ratings.ravel(), others.ravel()).statistic)
    assert found["raters"]["n"] == 30 and "dist1" not in found


def test_copies_of_a_reply_to_one_context_do_not_narrow_the_interval():
    first, noise = np.random.default_rng(0).normal(size=(2, 100))
    once = correlation(first, first + noise, np.arange(100))
    copied = correlation(*(np.tile(own, 5) for own in (first, first + noise, np.arange(100))))
    assert copied[:3] == pytest.approx(once[:3])
    # Fisher's transformation, with Fieller's variance for ranks.
    expected = np.tanh(np.arctanh(once.spearman) + np.array([-1.96, 1.96]) * np.sqrt(1.06 / 97))
    assert (once.low, once.high) == pytest.approx(expected, abs=0.04)


def test_a_metric_counts_on_the_replies_that_it_can_score(tmp_path):
    records = [one | {"rating": len(one["reply"])} for one in made_up(12)]
    lacking = [one | {"reference": None} for one in records]
    path = saved(tmp_path, [*(one | {"set": "bare"} for one in lacking), *records[:7], *lacking[7:]])
    found = figures(path, *OWN)
    assert set(found["bare"]) == {"length", "threes"}
    assert found["bare"]["length"] == {"spearman": pytest.approx(1), "low": None, "high": None, "n": 12}
    assert found["bare"]["threes"]["n"] == sum("w3" in one["reply"] for one in records) < 12
    assert (found["all"]["first"]["n"], found["all"]["bleu1"]["n"], found["all"]["length"]["n"]) == (7, 7, 12)
    assert "bare, 12 rated replies" in command_output(agreement, path)
    with pytest.raises(UserError, match="first scores none of these en-en replies"):
        figures(saved(tmp_path, lacking), *OWN)


def test_ratings_that_never_vary_have_no_correlation(tmp_path):
    found = figures(saved(tmp_path, [one | {"rating": 3} for one in made_up(30)]))
    assert {one["spearman"] for one in found["all"].values()} == {None}


def test_a_table_gives_what_json_lines_gives(tmp_path):
    table = pd.DataFrame(records := made_up(9)).rename(columns=str.title)
    table.to_csv(tmp_path / "rated.csv", sep=";", encoding="utf-8-sig")
    table.to_parquet(tmp_path / "rated.parquet")
    expected = figures(saved(tmp_path, records))
    assert figures(tmp_path / "rated.csv") == figures(tmp_path / "rated.parquet") == expected


@pytest.mark.usefixtures("few_resamples")
def test_a_context_is_one_however_it_is_spelt(tmp_path):
    records = made_up(30)
    pasted = [records[0] | {"context": ["hello ,\u00a0you", "Turn 0"]}, *records[1:]]
    assert figures(saved(tmp_path, pasted)) == figures(saved(tmp_path, records))


@pytest.mark.parametrize("summary", [np.sum, np.mean])
def test_a_row_of_totals_is_no_reply_but_an_empty_reply_is(tmp_path, summary):
    records, last = made_up(7), {"context": "Total", "reply": ""}
    rating = round(summary([np.mean(one["rating"]) for one in records]), 2)
    with pytest.raises(UserError, match=r"line 8: .* summary row\. It has no reply, .* sum or mean"):
        figures(saved(tmp_path, [*records, last | {"rating": rating}]))
    assert figures(saved(tmp_path, [*records, last | {"rating": 1}]))["all"]["length"]["n"] == 8


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"context": ["a"], "response": "b", "rating": 1}, "there is no reply"),
        ({"context": [], "reply": "b", "rating": 1}, "the context is blank"),
        ({"context": [{"text": "a"}], "reply": "b", "rating": 1}, "expected text"),
        ({"context": ["a"], "reply": "b", "rating": "good"}, "the rating must be a number"),
        ({"context": ["a"], "reply": "b", "rating": None}, "the rating must be a number"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=rf"rated.jsonl, line 3: {message}"):
        figures(saved(tmp_path, [*made_up(2), record]))
