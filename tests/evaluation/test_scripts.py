"""Scores and tokens in scripts other than Latin and Han."""

import re
import unicodedata
from dataclasses import replace

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from evaluation.counts import score_replies
from evaluation.predictions import Prediction
from evaluation.scores.baselines import TrainingExamples, copy_replies
from evaluation.scores.subsets import score_predictions
from evaluation.training_text import TrainingText
from retort_core.errors import UserError
from retort_core.text import letter_tokens, unspaced_language, word_tokens
from tests.small_models import demo_corpus


@pytest.mark.parametrize(
    "text",
    [
        "मेरी दादी चाय पीती",  # Hindi
        "আমি বাড়ি যাচ্ছি",  # Bengali
        "நான் வீட்டுக்குப் போகிறேன்",  # Tamil
        "ذَهَبَ الوَلَدُ",  # Arabic with its vowels
        "שָׁלוֹם עוֹלָם",  # Hebrew with its vowels
        "من می\u200cروم",  # Persian, with a non-joiner inside a word
        "저는 학생입니다",  # Korean
        "ẹ̀kọ́ dára",  # Yoruba, whose marks have no composed form
    ],
)
def test_a_word_keeps_its_marks(text):
    words = unicodedata.normalize("NFKC", text).split()
    assert letter_tokens(f"{text}!") == words and word_tokens(unicodedata.normalize("NFD", f"{text}!")) == [
        *words,
        "!",
    ]


@pytest.mark.parametrize(
    ("text", "tokens", "language"),
    [
        ("ｺｰﾋｰが好き。", "コ ー ヒ ー が 好 き 。", "ja"),
        ("กินข้าว", "กิ น ข้ า ว", "th"),
        ("ສະບາຍດີ", "ສ ະ ບ າ ຍ ດີ", "lo"),
        ("សួស្តី", "សួ ស្ តី", "km"),
        ("မင်္ဂလာ", "မ င်္ ဂ လာ", "my"),
        ("我买了iPhone15", "我 买 了 iphone15", "zh"),
        ("𠮷々", "𠮷 々", "zh"),
        ("I like 茶 a lot", "i like 茶 a lot", None),
        ("ok👍🏽❤️🇮🇹", "ok 👍🏽 ❤️ 🇮🇹", None),
    ],
)
def test_a_script_without_spaces_has_a_token_for_each_letter(text, tokens, language):
    assert word_tokens(text) == tokens.split() and unspaced_language(text) == language


@given(st.text(st.sampled_from([*map(chr, range(128)), *"éßÜ’“…€°½你好，。"])))
def test_latin_and_han_text_has_the_first_releases_tokens(text):
    folded = unicodedata.normalize("NFKC", text).replace("’", "'").lower()
    assert word_tokens(text) == re.findall(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+|\S", folded)


def test_hindi_replies_that_share_no_word_score_nothing():
    scores = score_replies(["मेरी दादी चाय पीती"], ["तेरी नानी खीर खाती"], "hi")
    assert (scores["bleu1"], scores["f1_word"], scores["length"]) == (0, 0, 4)


@pytest.mark.parametrize(
    ("code", "reply", "reference"),
    [
        ("ja-JP", "駅まで歩いて行きます。", "駅まで走って行きますよ。"),
        ("th", "วันนี้อากาศดีมาก", "วันนี้อากาศร้อนมาก"),
    ],
)
def test_sacrebleu_counts_characters_where_there_are_no_spaces(code, reply, reference):
    expected = sacrebleu.corpus_bleu([reply], [[reference]], tokenize="char").score
    assert score_replies([reply], [reference], code)["sacrebleu"] == pytest.approx(expected) and expected > 20
    # A run whose data.language was left at its default.
    row = Prediction("0:1", "en-en", ["?"], reference, reply, False)
    assert score_predictions([row])["en-en"]["all"]["sacrebleu"] == pytest.approx(expected)
    with pytest.raises(UserError, match="splits at spaces"):
        score_replies([reply], [reference], code, "released")


def test_copy_finds_a_context_by_part_of_a_run_of_kana():
    contexts = [["おはようございます"], ["といれはどこですか"]]
    assert copy_replies(
        TrainingExamples(contexts, ["greeting", "way"]), [["あのうといれはどこでしょう"]]
    ) == ["way"]


def test_replies_in_another_of_the_runs_languages_are_counted():
    splits, languages = demo_corpus(None).splits, ("en", "de", "it", "zh")
    text = {
        split: {name: [line for own in splits[split] for line in own.utterances[name]] for name in languages}
        for split in ("train", "test")
    }
    row = Prediction("0:1", "de-it", ["?"], "Sì.", "", False)

    def share(replies, known=languages):
        rows = [replace(row, prediction=reply) for reply in replies]
        training = TrainingText({name: text["train"][name] for name in known})
        return score_predictions(rows, training)["de-it"]["all"].get("wrong_language")

    assert share(text["test"]["it"]) < 1 and share(["", "42", "?"]) == 0
    assert all(share(text["test"][name]) > 95 for name in ("en", "de", "zh"))
    assert share(text["test"]["en"], known=["it"]) is None
