from unittest.mock import ANY

import pytest

from evaluation.counts import score_replies
from evaluation.predictions import Prediction
from evaluation.scores.subsets import describe_references, score_predictions
from evaluation.training_text import TrainingText
from tests.evaluation.made_up_replies import made_up_predictions


def test_each_subset_is_scored_as_a_corpus_of_its_own():
    rows = made_up_predictions(9, seed=0)
    scores = score_predictions(rows)["en-en"]
    assert list(scores) == ["all", "clean", "novel", "leaked"]
    dialogues = {"all": "012345678", "clean": "124578", "novel": "2478", "leaked": "036"}
    for subset, numbers in dialogues.items():
        chosen = [row for row in rows if row.dialogue in numbers]
        expected = score_replies([row.prediction for row in chosen], [row.reference for row in chosen], "en")
        assert scores[subset] == expected | {"f1_gain": ANY}  # whose chance level is the whole task's
        assert {type(value) for value in scores[subset].values()} == {int, float}


def test_tasks_are_apart_and_empty_subsets_are_left_out():
    rows = made_up_predictions(3, 0, leaked_every=0) + made_up_predictions(3, 1, task="en-zh", leaked_every=1)
    assert {task: list(subsets) for task, subsets in score_predictions(rows).items()} == {
        "en-en": ["all", "clean", "novel"],
        "en-zh": ["all", "leaked"],
    }


def test_verbatim_compares_word_tokens_in_the_response_language():
    replies = ["I don’t know.", "i don ' t know .", "I don't know", "Danke"]
    rows = [Prediction(f"{i}:1", "de-en", ["Wo?"], "Here.", text, i == 0) for i, text in enumerate(replies)]
    scores = score_predictions(rows, TrainingText({"en": ["I don't know ."], "de": ["Danke"]}))["de-en"]
    assert {subset: figures["verbatim"] for subset, figures in scores.items()} == pytest.approx(
        {"all": 50, "clean": 100 / 3, "leaked": 100}
    )
    assert "verbatim" not in score_predictions(rows)["de-en"]["all"]


def test_references_are_described_without_the_predictions():
    rows = [Prediction(f"0:{i}", "en-en", ["?"], text, "", False) for i, text in enumerate(["a b a", "A b"])]
    assert describe_references(rows)["en-en"]["clean"] == pytest.approx(
        {"n": 2, "dist1": 40, "dist2": 200 / 3, "length": 2.5}
    )
