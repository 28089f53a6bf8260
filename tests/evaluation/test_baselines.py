from dataclasses import replace

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from datamodules.audit.audited import AuditedCorpus
from datamodules.corpora import dailydialog
from datamodules.dialogue import ReadRequest
from datamodules.examples import DividedCorpus
from datamodules.settings import DataSettings
from evaluation.counts import score_replies
from evaluation.predictions import Prediction
from evaluation.scores import baselines
from evaluation.scores.baselines import (
    TrainingExamples,
    constant_reply,
    copy_replies,
    parrot_replies,
    random_replies,
)
from evaluation.scores.subsets import score_predictions
from retort_core.errors import UserError
from retort_core.text import word_tokens
from tests.evaluation.made_up_replies import made_up_predictions


def test_copy_finds_the_nearest_context_across_blocks(monkeypatch):
    monkeypatch.setattr(baselines, "_TRAIN_BLOCK", 37)
    monkeypatch.setattr(baselines, "_QUERY_BLOCK", 11)
    contexts = [row.context for row in made_up_predictions(60, seed=0)]
    train, queries = contexts[:150], contexts[150:]
    vectorizer = TfidfVectorizer(
        tokenizer=word_tokens, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True
    )
    known = vectorizer.fit_transform(map(" ".join, train))
    similarity = (vectorizer.transform(map(" ".join, queries)) @ known.T).toarray()
    replies = copy_replies(TrainingExamples(train, [str(row) for row in range(len(train))]), queries)
    assert np.array_equal([int(reply) for reply in replies], similarity.argmax(1))


def test_copy_answers_a_context_without_known_words():
    train = TrainingExamples([["a"], ["b"]], ["first", "second"])
    assert copy_replies(train, [["zzz"], [""]]) == ["first", "first"]
    assert copy_replies(train, []) == []


def test_random_replies_are_training_responses_chosen_by_seed():
    responses = [str(number) for number in range(50)]
    replies = random_replies(responses, 80, seed=1)
    assert len(replies) == 80
    assert set(replies) <= set(responses)
    assert replies == random_replies(responses, 80, seed=1) != random_replies(responses, 80, seed=2)


def test_no_training_responses_is_an_error():
    with pytest.raises(UserError, match="training response"):
        copy_replies(TrainingExamples([], []), [["a"]])
    with pytest.raises(UserError, match="training response"):
        random_replies([], 1, seed=0)


def test_the_constant_reply_has_the_best_word_f1_against_the_other_responses():
    responses = [row.reference for row in made_up_predictions(15, seed=0)]

    def f1(place):
        others = responses[:place] + responses[place + 1 :]
        return score_replies([responses[place]] * len(others), others, "en")["f1_word"]

    assert constant_reply(responses) == responses[max(range(len(responses)), key=f1)]
    assert constant_reply(["only"]) == "only"


@pytest.fixture(scope="module")
def real_examples(corpora):
    """DailyDialog's training and test examples under HDLD's division."""
    corpus, settings = (
        dailydialog.read(ReadRequest(corpora / "dailydialog", ("en",))),
        DataSettings(turns="hdld"),
    )
    divided = DividedCorpus(AuditedCorpus.audit(corpus, settings), settings)
    return [
        [Prediction(**own, prediction="") for own in divided.described(split)]
        for split in ("train", "test", "valid")
    ]


def scores_of(examples, replies):
    rows = [replace(row, prediction=reply) for row, reply in zip(examples, replies, strict=True)]
    return score_predictions(rows)["en-en"]


@pytest.mark.release
def test_parrot_scores_on_dailydialog(real_examples):
    _, test, _ = real_examples
    scores = scores_of(test, parrot_replies([row.context for row in test]))
    names = ("bleu1", "bleu2", "bleu3", "bleu4", "dist1", "dist2", "f1_word", "f1_char")
    assert [round(scores["all"][name], 2) for name in names] == [
        17.17,
        6.95,
        3.5,
        1.93,
        8.34,
        43.22,
        17.75,
        52.91,
    ]
    assert {subset: (figures["n"], round(figures["bleu4"], 2)) for subset, figures in scores.items()} == {
        "all": (3659, 1.93),
        "clean": (2558, 1.89),
        "novel": (2054, 1.81),
        "leaked": (1101, 2.01),
    }


@pytest.mark.release
def test_copy_scores_on_dailydialog(real_examples):
    train, test, valid = real_examples
    examples = test + valid
    replies = copy_replies(
        TrainingExamples([row.context for row in train], [row.reference for row in train]),
        [row.context for row in examples],
    )
    bleu4 = {subset: figures["bleu4"] for subset, figures in scores_of(test, replies[: len(test)]).items()}
    assert bleu4 == pytest.approx({"all": 32.84, "clean": 2.53, "novel": 1.20, "leaked": 88.10}, abs=0.01)
    novel = scores_of(valid, replies[len(test) :])["novel"]
    assert (novel["n"], round(novel["bleu4"], 2)) == (2217, 1.73)
    reworded = [(row, reply) for row, reply in zip(test, replies, strict=False) if row.subset == "clean"]
    assert round(scores_of(*zip(*reworded, strict=True))["all"]["bleu4"], 2) == 9.07


def test_copy_reads_a_bounded_part_of_a_long_context():
    old, recent = ["apple"] * 900, [f"word{number}" for number in range(50)]
    assert baselines._context_terms([*old, *recent]) == baselines._context_terms(recent)
    assert "word0" in baselines._context_terms(recent)
