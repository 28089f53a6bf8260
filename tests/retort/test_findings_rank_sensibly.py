"""Findings credit relevant replies, rest on novel examples, and agree with the table below them."""

import io
import json
import re
from dataclasses import replace

import pytest
from rich.console import Console

from datamodules.corpora import dailydialog
from datamodules.dialogue import ReadRequest
from datamodules.examples import Examples
from datamodules.settings import Task
from retort.commands.compare import compare
from retort.commands.outside import import_
from retort.reports.summary import print_summary
from tests.retort.made_up_runs import command_output, compared, made_up_run, rewrite


def summary(run):
    output = io.StringIO()
    print_summary(run, Console(file=output, width=80))
    return " ".join(output.getvalue().split())


def terminal(*arguments):
    return " ".join(command_output(compare, *arguments).split())


def test_relevant_replies_beat_a_constant_that_has_more_bleu(tmp_path):
    run = made_up_run(tmp_path, {"knn.name": "none"}, dialogues=60, leaked_every=0)
    rewrite(run, "model", lambda row: max(row.reference.split(), key=lambda word: int(word[1:])))
    rewrite(run, "constant", lambda _: "w1 w1 w2 w3 w4 w5 w6")
    line = compared(run.path)["en-en", "novel", "constant", "bleu1"]
    assert float(line["gap"]) > 0 and line["mark"]
    assert "tiny beats every baseline" in summary(run)


def test_a_summary_says_that_lookup_wins_on_leaks_and_the_model_on_novel_examples(tmp_path):
    run = made_up_run(tmp_path, quality=0.6, dialogues=45)
    rewrite(run, "knn", lambda row: row.reference if row.leaked else row.prediction)
    text, table = summary(run), compared(run.path)
    assert "tiny beats every baseline in F1-gain on novel examples†: +" in text
    gap = float(table["en-en", "leaked", "copy", "f1_gain"]["gap"])
    assert f"The copy baseline beats tiny on leaked examples†: +{gap:.2f} F1-gain" in text
    assert "kNN helps only on leaked examples" in text
    for subset in ("novel", "leaked"):
        line = table["en-en", subset, "tiny", "f1_gain"]
        assert f"en-en {line['examples']} {subset} {float(line['score']):.2f}" in text


def test_too_few_novel_dialogues_give_no_verdict_until_a_subset_is_named(tmp_path):
    """kNN is perfect on the paraphrases, which are clean, and useless on the few novel dialogues."""
    run = made_up_run(
        tmp_path, dialogues=18, leaked_every=0, edit=lambda row: replace(row, novel=int(row.dialogue) < 3)
    )
    rewrite(run, "knn", lambda row: "w0" if row.novel else row.reference)
    at_the_end = summary(run)
    for text in (at_the_end, terminal(run.path), terminal(run.path, "--subset", "novel")):
        assert "kNN helps" not in text and not re.search("(every|best|to a) baseline", text)
        assert "too few novel test dialogues to compare the systems: found 3, but at least 10" in text
    assert "--subset clean" in at_the_end
    assert "kNN helps on clean examples" in terminal(run.path, "--subset", "clean")


@pytest.mark.parametrize(("subset", "verdict"), [("novel", "above"), ("leaked", "below"), (None, "above")])
def test_findings_are_about_the_table_that_follows_them(tmp_path, subset, verdict):
    tiny, gpt = (
        made_up_run(tmp_path / name, {"model.name": name, "knn.name": "none"}, dialogues=30)
        for name in ("tiny", "gpt")
    )
    rewrite(gpt, "model", lambda row: "w0" if row.leaked else row.reference)
    text = terminal(tiny.path, gpt.path, *(["--subset", subset] if subset else []))
    assert f"gpt scores {verdict} tiny" in text
    count, named = re.match(r"Findings on demo en-en, (\d+) (\w+) examples", text).groups()
    assert re.search(r"demo en-en, (\d+) (\w+) examples BLEU", text).groups() == (count, named)


def test_a_summarys_table_shows_the_baseline_that_its_finding_quotes(tmp_path):
    run = made_up_run(tmp_path, {"knn.name": "none"}, quality=0.6, dialogues=24, leaked_every=0)
    # The first has the best BLEU-2, and the second the most words of the reference.
    rewrite(run, "random", lambda row: " ".join(row.reference.split()[:4] * 2))
    rewrite(run, "parrot", lambda row: " x ".join(row.reference.split()))
    rewrite(run, "constant", lambda row: " ".join(sorted(row.reference.split(), key=lambda word: word[::-1])))
    rewrite(run, "copy", lambda row: row.reference.rpartition(" ")[0])
    text = summary(run)
    assert re.search(r"against (\w+)", text)[1] == re.search(r"task examples model (\w+)", text)[1]


@pytest.mark.release
def test_peoples_replies_beat_every_baseline_on_dailydialog(corpora, tmp_path, without_report):
    lines = (corpora / "dailydialog-eval" / "gupta" / "multireftest.json").read_text("utf-8").splitlines()
    turns = [json.loads(line)["dialogue"] for line in lines]
    test = dailydialog.read(ReadRequest(corpora / "dailydialog", ("en",))).splits["test"]
    cut = Examples.cut(test, [Task("en", "en")], "hdld")
    # The first response of each turn is DailyDialog's own.
    replies = [turns[cut.dialogue[row]][len(cut.past(row)) - 1]["responses"][1] for row in range(len(cut))]
    (tmp_path / "people.txt").write_text("\n".join(replies), "utf-8")
    data = ["data=dailydialog", f"data.root={corpora / 'dailydialog'}"]
    text = command_output(
        import_, tmp_path / "people.txt", *data, "model.name=people", f"run_dir={tmp_path / 'run'}"
    )
    assert "people beats every baseline" in " ".join(text.split())
    novel = {
        system: float(scores["en-en"]["novel"]["f1_gain"])
        for system, scores in json.loads((tmp_path / "run" / "metrics.json").read_text())["systems"].items()
    }
    assert novel["model"] > novel["parrot"] > novel["copy"] > 1
    assert [novel["random"], novel["constant"]] == pytest.approx([0, 0], abs=0.5)
