import json
import subprocess
import sys
from pathlib import Path

import pytest

from evaluation.counts import score_replies
from evaluation.protocols import signature
from retort.commands.score import score
from retort_core.errors import UserError
from tests.datamodules.corpora.containers import CONTAINERS
from tests.retort.made_up_runs import command_output

PREDICTIONS = ["Good morning, Anna!", "", "It costs 5 €\u2028a day."]
REFERENCES = ["good morning , Anna", "Bye.", "It costs 6 € a day."]


@pytest.fixture
def score_files(tmp_path):
    def run(predictions, references, *options, encoding="utf-8"):
        (tmp_path / "replies.txt").write_bytes(predictions.encode(encoding))
        (tmp_path / "gold.txt").write_bytes(references.encode(encoding))
        output = command_output(score, tmp_path / "replies.txt", tmp_path / "gold.txt", *options)
        return json.loads(output) if "--json" in options else output

    return run


@pytest.mark.parametrize("protocol", ["words", "released"])
def test_json_holds_the_scores_and_the_signature(score_files, protocol):
    scores = score_files("\n".join(PREDICTIONS), "\n".join(REFERENCES), "--json", "--protocol", protocol)
    assert scores == {
        **score_replies(PREDICTIONS, REFERENCES, "en", protocol),
        "signature": signature(protocol),
    }
    assert scores["n"] == 3


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_encodings_and_blank_lines_at_the_end_change_nothing(score_files, encoding, end):
    scores = score_files(
        end.join(PREDICTIONS) + end * 3, end.join(REFERENCES) + end * 2, "--json", encoding=encoding
    )
    assert scores == score_files("\n".join(PREDICTIONS), "\n".join(REFERENCES), "--json")


def test_empty_predictions_count_even_on_the_last_line(score_files):
    scores = score_files("a b\n\n", "a b\nc d\n", "--json")
    assert (scores["n"], scores["f1_word"]) == (2, pytest.approx(200 / 3))
    assert "(2 empty)" in score_files("\n\n", "a b\nc d\n")


def test_chinese_is_recognised(score_files):
    assert score_files("我 今天 很高兴", "我今天很高兴", "--json")["sacrebleu"] == pytest.approx(100)
    with pytest.raises(UserError, match="Chinese"):
        score_files("你好", "你好", "--protocol", "released")


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ("a\nb\nc\n", "a\nb\n", r"replies.txt has 3 lines and .*gold.txt has 2\."),
        ("", "a\nb\n", r"replies.txt has 0 lines and .*gold.txt has 2\."),
        ("", "\n", "gold.txt holds no references"),
        ("a\nb\nc\n", "a\n\nc\n", "gold.txt, line 2: the reference is blank"),
    ],
)
def test_files_that_do_not_pair_up_are_refused(score_files, predictions, references, message):
    with pytest.raises(UserError, match=message):
        score_files(predictions, references)


def test_a_runs_predictions_file_is_not_scored_as_text(tmp_path):
    path = tmp_path / "model.jsonl"
    path.write_text('{"id": "0:1", "prediction": "a"}\n')
    with pytest.raises(UserError, match=r"model\.jsonl has a table or JSON extension"):
        command_output(score, path, path)


def test_scoring_and_comparing_do_not_load_torch():
    imports = "evaluation.scores.reply_files, retort.cli, retort.launch.importing, retort.reports.formats"
    imports += ", retort.reports.html, retort.reports.reply_tables"
    check = f"import sys, {imports}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[2]).returncode == 0


def test_several_references_come_from_files_or_tabs(tmp_path):
    files = {
        "replies.txt": "a b\nc d\n",
        "one.txt": "x\nc d\n",
        "two.txt": "a b\n\n",
        "both.tsv": "x\ta b\nc d\t\n",
        "short.txt": "a\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def scores(*names):
        return json.loads(
            command_output(score, *(tmp_path / name for name in ("replies.txt", *names)), "--json")
        )

    assert scores("one.txt", "two.txt") == scores("both.tsv") and scores("both.tsv")[
        "bleu2"
    ] == pytest.approx(100)
    assert "nrefs:2" in scores("both.tsv")["signature"] and scores("one.txt")["bleu2"] < 100
    with pytest.raises(UserError, match=r"short\.txt has 1 lines"):
        scores("one.txt", "short.txt")


def test_japanese_is_recognised(score_files):
    assert score_files("明日は駅へ行く。", "明日は駅へ行く。", "--json")["sacrebleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("a tea@@ pot", "@@"),
        ("▁a ▁tea pot", "▁"),
        ("a tea ##pot", "##"),
        ("a <PAD> pot", "<PAD>"),
        ("a pot</s>", "</s>"),
        ("a __eou__ pot", "__eou__"),
        ("H-7\t-0.31\ta pot", "H-7"),
        ("-0.31\ta pot", "-0.31"),
        ("7 ||| a pot", "7"),
        ("7 pots @ 5 € <3 #1 my_end", None),
    ],
)
def test_what_a_decoder_left_in_is_refused_unless_it_is_wanted(score_files, line, named):
    texts = f"fine\n{line}\n", "fine\na teapot\n"
    kept = score_files(*texts, "--keep-marks")
    if named is None:
        assert score_files(*texts) == kept
    else:
        with pytest.raises(UserError, match=f"replies.txt, line 2: {named} would be scored .*--keep-marks"):
            score_files(*texts)


def test_an_escaped_line_break_is_no_word(score_files):
    texts = "Two things.\\nFirst, rest.", "Two things. First, rest."
    assert score_files(*texts, "--json")["bleu2"] == pytest.approx(100)
    assert score_files(*texts, "--json", "--keep-marks")["bleu2"] < 100


@pytest.mark.parametrize("name", ["a.jsonl", "a.tsv", "a.parquet"])
def test_one_file_may_hold_each_prediction_with_its_reference(tmp_path, name):
    replies, expected = ["Two things.\n- Rest, first.", "", "42"], ["Two things:\nrest.", "Bye.", "42"]

    def scores(*options, **columns):
        content = CONTAINERS[name](
            [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        )
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return json.loads(command_output(score, tmp_path / name, "--json", *options))["bleu2"]

    right = score_replies(replies, expected, "en")["bleu2"]
    assert scores(prompt=expected, predict=replies, label=expected) == right
    assert scores(Prediction=replies, references=[[text] for text in expected]) == right
    assert scores(reply=replies, reference=expected, other_references=[[text] for text in replies]) > right
    assert scores("--reference", "response", response=expected, output=replies) == right
    with pytest.raises(UserError, match=r"has response and output.*--prediction"):
        scores(response=expected, output=replies)
    with pytest.raises(UserError, match=r"reply 1: @@ would be scored"):
        scores(reply=["a tea@@ pot"], target=["a teapot"])
