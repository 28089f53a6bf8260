"""Two rows are compared on the same tokens and the same examples, and shown as the user asks."""

import base64
import math
import re
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from evaluation.metric import Replies
from evaluation.predictions import read_predictions, write_predictions
from retort.commands.compare import compare
from retort.commands.measure import measure
from retort.run.opening import open_run
from retort_core.errors import UserError
from retort_core.files import write_json
from tests.evaluation.made_up_replies import made_up_predictions
from tests.retort.made_up_metrics import Grade, with_grade, write_corpus
from tests.retort.made_up_runs import command_output, compared, made_up_run
from tests.retort.real_runs import train_here

pytestmark = pytest.mark.usefixtures("without_report")

TOKENIZERS = {
    "few_words": ["model.scratch_tokens=words", "model.vocabulary=30"],
    "all_words": ["model.scratch_tokens=words"],
    "subwords": ["model.vocabulary=300"],
}


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    """A barely trained model for each tokenizer."""
    folder = tmp_path_factory.mktemp("tokenizers")
    write_corpus(folder / "corpus", 12)
    data = ["data=custom", f"data.root={folder / 'corpus'}", "data.limit=null"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return {
            name: train_here(
                folder / name, *data, "knn=none", "trainer.max_steps=1", f"model.name={name}", *words
            )
            for name, words in TOKENIZERS.items()
        }


def rows_with(metric, *runs):
    return {system for _, _, system, name in compared(*(run.path for run in runs)) if name == metric}


def test_unknown_words_win_neither_perplexity_nor_bits_per_byte(tokenized):
    few, full = tokenized["few_words"], tokenized["all_words"]
    assert rows_with("perplexity", few) == {"few_words"} and not rows_with("perplexity", few, full)
    assert rows_with("bits_per_byte", few, full) == {"all_words"}


def test_bits_per_byte_compares_lossless_tokenizers(tokenized):
    runs = {name: tokenized[name] for name in ("all_words", "subwords")}
    table = compared(*(run.path for run in runs.values()))
    for name, folder in runs.items():
        run = open_run(folder.path)
        references = [row.reference for row in run.predictions("model")]
        tokens = sum(len(ids) + 1 for ids in run.tokenizer.encode(references))
        scores = run.scores()["systems"]["model"]["en-en"]["all"]
        expected = tokens * math.log2(scores["perplexity"]) / len("".join(references).encode())
        assert scores["bits_per_byte"] == pytest.approx(expected)
        assert float(table["en-en", "all", name, "bits_per_byte"]["score"]) == pytest.approx(expected)
    assert table["en-en", "all", "subwords", "bits_per_byte"]["p"]


def graded_line(tmp_path, model, knn):
    """Return kNN's line of the table and the run, where each system's replies follow their position."""
    run = made_up_run(tmp_path / "run", dialogues=40, leaked_every=0)
    rows = read_predictions(run.predictions("model"))
    for system, reply in (("model", model), ("knn", knn)):
        replies = [replace(row, prediction=reply(place)) for place, row in enumerate(rows)]
        write_predictions(run.predictions(system), replies)
    command_output(measure, run.path, *with_grade(tmp_path))
    return compared(run.path, "--subset", "all")["en-en", "all", "tiny + knn", "grade"], run


def test_a_system_that_is_mostly_gibberish_gets_no_mark(tmp_path):
    line, run = graded_line(
        tmp_path,
        lambda place: ["bad", "fair", "good"][place % 3],
        lambda place: "zzz" if place % 5 else "good",
    )
    assert float(line["gap"]) > 0.5 and not line["mark"]
    text = " ".join(command_output(compare, run.path).split())
    assert "the missing grades could reverse the gap" in text and "kNN helps" not in text


def test_a_gap_uses_the_examples_that_are_graded_for_both_and_a_safe_one_is_marked(tmp_path):
    """kNN's only ungraded replies are where the model does best, so the two means understate its lead."""
    line, run = graded_line(
        tmp_path,
        lambda place: "good" if place % 10 == 0 else ["bad", "fair"][place % 2],
        lambda place: "zzz" if place % 10 == 0 else "good",
    )
    count = len(read_predictions(run.predictions("model")))
    expected = fmean(2 - place % 2 for place in range(count) if place % 10)
    assert float(line["gap"]) == pytest.approx(expected) and line["mark"]


def test_counts_without_each_replys_value_keep_their_scores_and_their_caution(tmp_path):
    """Earlier releases stored only each dialogue's sum and count."""
    before, run = graded_line(tmp_path, lambda _: "fair", lambda place: "zzz" if place % 3 else "good")
    shutil.rmtree(run.scores)
    for system in ("model", "knn"):
        replies = Replies(read_predictions(run.predictions(system)))
        sums = replies.by_dialogue(np.array(Grade().counts(replies))).tolist()
        write_json(run.path / "predictions" / "counts" / f"{system}.json", {"en-en": {"grade": sums}})
    after = compared(run.path)["en-en", "all", "tiny + knn", "grade"]
    assert (after["score"], after["gap"], after["mark"]) == (before["score"], before["gap"], "") and after[
        "p"
    ]


@pytest.mark.release
def test_intervals_stay_within_a_metrics_range(tmp_path):
    runs = [
        made_up_run(
            tmp_path / name, {"seed": seed}, edit=lambda row, name=name: replace(row, prediction=name)
        )
        for seed, name in enumerate(["bad", "good"])
    ]
    other = made_up_run(
        tmp_path / "fair", {"model.name": "fair"}, edit=lambda row: replace(row, prediction="fair")
    )
    again = made_up_run(
        tmp_path / "again",
        {"model.name": "fair", "seed": 1},
        edit=lambda row: replace(row, prediction="fair"),
    )
    paths = [run.path for run in (other, again, *runs)]
    command_output(measure, *paths, *with_grade(tmp_path))
    line = compared(*paths)["en-en", "all", "tiny", "grade"]
    assert [float(line[key]) for key in ("low", "high", "gap_low", "gap_high")] == [0, 2, -2, 2]


def test_a_value_outside_the_declared_range_is_refused():
    metric = Grade()
    metric.value_range = (0, 1)
    with pytest.raises(UserError, match=r"Grade gave 2, which is outside its value_range of \(0, 1\)"):
        metric.statistic(Replies(replace(row, prediction="good") for row in made_up_predictions(2, 0)))


def test_a_sweep_plots_the_metrics_that_were_asked_for(tmp_path):
    runs = [made_up_run(tmp_path / f"{lr}", {"optim.lr": lr, "knn.name": "none"}).path for lr in (0.1, 0.2)]
    page, options = tmp_path / "page.html", ["--subset", "leaked", "--metrics", "bleu3,length,f1_char"]
    text = command_output(compare, *runs, "--by", "optim.lr", *options, "--html", page)
    headings = [line.split()[2:] for line in text.splitlines() if line.split()[:2] == ["System", "optim.lr"]]
    assert headings == [["BLEU-3", "Length"], ["F1-char"]]
    chart = base64.b64decode(
        re.search(r'base64,([^"]+)" alt="Scores by', page.read_text("utf-8"))[1]
    ).decode()
    assert "BLEU-3" in chart and "BLEU-2" not in chart


def test_rows_from_different_corpora_are_labelled_by_their_corpus(tmp_path):
    runs = []
    for size, name in enumerate(["chats", "mails"], start=1):
        settings = {"data.root": name, "data.batch_size": size, "knn.name": "none"}
        runs.append(made_up_run(tmp_path / name, settings, leaked_every=size + 1))
        runs[-1].record.write_text(runs[-1].record.read_text().replace("0" * 64, str(size) * 64))
    labels = {system for _, _, system, _ in compared(*(run.path for run in runs))}
    assert {"copy data.root=chats", "copy data.root=mails", "tiny data.root=mails data.batch_size=2"} < labels
