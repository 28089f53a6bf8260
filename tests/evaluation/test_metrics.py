import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu

from evaluation.counts import gram_ids, score_replies
from evaluation.metrics import ReplyScores
from evaluation.protocols import signature
from evaluation.scores.subsets import score_predictions
from retort_core.errors import UserError
from retort_core.text import word_tokens
from tests.evaluation.made_up_replies import made_up_predictions
from tests.evaluation.scoring_rank import PREDICTIONS, score_on_rank

WORDS = ["a", "A", "cat", "sat", "it’s", "no,", "3.5", "?", "你好", "Ｂ", "&amp;"]
sentences = st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join)
pairs = st.lists(st.tuples(sentences, sentences), min_size=1, max_size=6)


def scores_of(predictions, references, language="en", protocol="words"):
    metric = ReplyScores(language, protocol)
    metric.update(predictions, references)
    return {name: value.item() for name, value in metric.compute().items()}


def nltk_bleu(predictions, references, order, tokens, smoothing):
    return 100 * corpus_bleu(
        [[tokens(reference)] for reference in references],
        [tokens(prediction) for prediction in predictions],
        weights=(1 / order,) * order,
        smoothing_function=smoothing,
    )


@pytest.mark.parametrize(
    ("protocol", "tokens", "smoothing"),
    [
        ("words", word_tokens, SmoothingFunction().method1),
        ("released", str.split, SmoothingFunction().method3),
    ],
)
@given(pairs)
def test_bleu_equals_nltk(protocol, tokens, smoothing, pairs):
    predictions, references = zip(*pairs, strict=True)
    scores = scores_of(predictions, references, protocol=protocol)
    for order in (1, 2, 3, 4):
        assert scores[f"bleu{order}"] == pytest.approx(
            nltk_bleu(predictions, references, order, tokens, smoothing)
        )


def test_bleu_equals_nltk_on_a_very_long_reply():
    rows = made_up_predictions(30, seed=0)
    predictions, references = (
        [" ".join(row.prediction for row in rows)],
        [" ".join(row.reference for row in rows)],
    )
    expected = nltk_bleu(predictions, references, 4, word_tokens, SmoothingFunction().method1)
    assert scores_of(predictions, references)["bleu4"] == pytest.approx(expected)


def test_gram_ids_are_the_same_under_another_hash_seed():
    script = "from evaluation.counts import gram_ids; print(sorted(gram_ids([['a', 'b', 'c']], 2).tolist()))"
    other = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert json.loads(other) == sorted(gram_ids([["a", "b", "c"]], 2).tolist())


def test_an_order_without_a_match_is_smoothed_and_not_zero():
    predictions, references = ["the cat ran home now"], ["the cat sat at home"]
    expected = nltk_bleu(predictions, references, 4, word_tokens, SmoothingFunction().method1)
    assert expected > 0
    assert scores_of(predictions, references)["bleu4"] == pytest.approx(expected)


@pytest.mark.parametrize(("language", "tokenizer"), [("en", "13a"), ("zh", "zh"), ("ZH_cn", "zh")])
@given(pairs)
def test_sacrebleu_equals_the_library(language, tokenizer, pairs):
    predictions, references = zip(*pairs, strict=True)
    normal = [[unicodedata.normalize("NFKC", text) for text in side] for side in (predictions, references)]
    expected = sacrebleu.corpus_bleu(normal[0], [normal[1]], tokenize=tokenizer).score
    assert scores_of(predictions, references, language)["sacrebleu"] == pytest.approx(expected)


def test_distinct_f1_and_length_on_a_worked_example():
    scores = scores_of(["a b a", "b a", ""], ["a c", "bb", "d"])
    assert scores["n"] == 3
    assert scores["length"] == pytest.approx(5 / 3)
    assert scores["dist1"] == pytest.approx(100 * 2 / 5)
    assert scores["dist2"] == pytest.approx(100 * 2 / 3)
    assert scores["f1_word"] == pytest.approx(100 * 2 * 1 / (5 + 4))
    assert scores["f1_char"] == pytest.approx(100 * 2 * 2 / (5 + 5))


def test_chinese_scores_100_however_it_is_spaced():
    scores = scores_of(["我 今天 很高兴。"], ["我今天很高兴。"], "zh")
    for name in ("bleu1", "bleu4", "f1_char", "f1_word", "sacrebleu"):
        assert scores[name] == pytest.approx(100)


def test_empty_predictions_score_zero_and_still_count():
    scores = scores_of(["", " "], ["hello there", "bye"])
    assert scores.pop("n") == 2
    assert set(scores.values()) == {0}


def test_batches_and_resets_change_nothing():
    rows = made_up_predictions(10, seed=0)
    predictions, references = [row.prediction for row in rows], [row.reference for row in rows]
    metric = ReplyScores("en")
    metric.update(["forget me"], ["forget me"])
    metric.reset()
    for start in range(0, len(rows), 7):
        metric.update(predictions[start : start + 7], references[start : start + 7])
    batched = {name: value.item() for name, value in metric.compute().items()}
    assert batched == score_replies(predictions, references, "en")


def test_bad_arguments_are_refused():
    with pytest.raises(UserError, match="2 predictions for 1 references"):
        scores_of(["a", "b"], ["a"])
    with pytest.raises(UserError, match="Chinese"):
        ReplyScores("zh", "released")
    with pytest.raises(UserError, match="Did you mean words"):
        signature("word")


def test_the_signature_tells_protocols_apart():
    assert signature() == signature("words") != signature("released")


def test_ranks_agree_with_one_process(tmp_path):
    """Rank 2 has no replies, and rank 0 has none of the second task."""
    torch.multiprocessing.start_processes(score_on_rank, (tmp_path,), nprocs=3, start_method="fork")
    expected = score_predictions(PREDICTIONS)
    overall = scores_of([row.prediction for row in PREDICTIONS], [row.references for row in PREDICTIONS])
    assert len(expected) == 2 and {"all", "clean", "leaked"} <= set(expected["en-en"])
    for rank in range(3):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == [expected, overall]
