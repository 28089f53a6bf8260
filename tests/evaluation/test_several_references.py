import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu

from evaluation.counts import score_replies
from evaluation.metrics import ReplyScores
from evaluation.scores.reply_files import read_aligned


def sentences(shortest):
    return st.lists(st.sampled_from("abcd"), min_size=shortest, max_size=7).map(" ".join)


@given(
    st.lists(st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=4)), min_size=1, max_size=6)
)
def test_bleu_is_that_of_nltk_and_of_sacrebleu(examples):
    replies, references = zip(*examples, strict=True)
    scores = score_replies(replies, references, "en")
    for order in (1, 2, 3, 4):
        expected = corpus_bleu(
            [[text.split() for text in own] for own in references],
            [reply.split() for reply in replies],
            [1 / order] * order,
            SmoothingFunction().method1,
        )
        assert scores[f"bleu{order}"] == pytest.approx(100 * expected)
    columns = [[own[column] if column < len(own) else None for own in references] for column in range(4)]
    assert scores["sacrebleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, columns).score)


def test_each_f1_takes_the_reference_that_suits_it_best():
    scores = score_replies(["tea now", "no"], [["eat won", "tea at five", " "], "no way"], "en")
    assert scores["f1_word"] == pytest.approx(100 * 2 * (1 + 1) / (5 + 3))
    assert scores["f1_char"] == pytest.approx(100 * 2 * (6 + 2) / (12 + 7))


def test_the_torchmetrics_metric_takes_them_too():
    metric = ReplyScores("en")
    metric.update(["a b c d"], [["x", "a b c d"]])
    assert metric.compute()["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "expected"), [("test.refs", [38.67, 15.16, 6.98, 3.63]), ("test.res", [16.57, 6.24, 3.04, 1.70])]
)
def test_a_published_models_replies_get_nltks_scores(corpora, name, expected):
    folder = corpora / "dailydialog-eval" / "dialogps"
    scores = score_replies(*read_aligned(folder / "hyp.txt", [folder / name]), "en", "released")
    assert [round(scores[f"bleu{order}"], 2) for order in (1, 2, 3, 4)] == expected
