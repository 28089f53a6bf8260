"""Whole conversations in HTML reports and on rating sheets. A script makes up these ratings."""

import json
import re
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import spearmanr

from evaluation.conversations.catalogue import CONVERSATION_METRICS
from evaluation.conversations.conversation import Conversation, read_conversations, write_conversations
from evaluation.conversations.metric import Conversations
from evaluation.ratings.criteria import DIALOGUE_LEVEL
from retort.commands.agreement import agreement
from retort.commands.compare import compare
from retort.commands.ratings import app as ratings
from retort.reports import charts
from retort.reports.display import score_text
from retort.reports.html import write_run_report
from retort.reports.runs import compare_runs, open_results
from retort.reports.transcripts import Transcript, sample_for_page
from retort.run.folder import RunFolder
from retort.run.score_record import ScoreRecord
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.browser import Browser, needs_chromium
from tests.retort.made_up_metrics import write_corpus
from tests.retort.made_up_runs import AWKWARD_REPLIES, command_output
from tests.retort.real_runs import ROOT, copy_of
from tests.retort.small_studies import study_file, study_here
from tests.retort.test_html import Page
from tests.retort.test_ratings import read_sheet, results_of, write_sheet

COUNT, TURNS = 12, 3
ROWS = {"Greedy": {}, "Sampled": {"decode": "sample"}}
EXHIBITS = {
    "Chats": {"kind": "conversations", "samples": 2},
    "Sheets": {"kind": "ratings", "criteria": DIALOGUE_LEVEL, "samples": 3, "raters": 1},
    "Echoes": {"kind": "table", "metrics": "chat_echo"},
    "Curve": {"kind": "curve", "metrics": "chat_echo"},
}


def write_study(folder, corpus):
    settings = {
        **{"data": "custom", "data.root": str(corpus), "data.limit": None, "data.test_examples": 2},
        **{"conversations": "self", "conversations.count": COUNT, "conversations.turns": TURNS},
        **{"knn": "none", "decode.max_tokens": 4, "decode.min_tokens": 2},
    }
    return study_file(folder, settings=settings, rows=ROWS, exhibits=EXHIBITS)


@pytest.fixture(scope="module")
def study(shared_folder):
    def fill(folder):
        write_corpus(folder / "corpus", 24)
        study_here(write_study(folder, folder / "corpus"), folder / "out")

    return shared_folder("study of conversations", fill)


@pytest.fixture(scope="module")
def runs(study):
    return {row: RunFolder(study / "out" / "runs" / row / "seed=0") for row in ROWS}


def held(run, system="model"):
    return read_conversations(run.conversations(system))


def measured(run, name, system="model"):
    return CONVERSATION_METRICS[name].measure(Conversations(held(run, system)))


def edit_scores(run, **changes):
    """Change the stored scores of a run's model's conversations."""
    record = ScoreRecord.read(run.score_record("model"))
    task = replace(
        record.tasks["en-en"], conversations=replace(record.tasks["en-en"].conversations, **changes)
    )
    replace(record, tasks={"en-en": task}).write(run.score_record("model"))


@pytest.fixture
def figures(monkeypatch):
    """Make the charts' functions return their figures in place of images."""
    monkeypatch.setattr(charts, "_data_url", lambda figure: figure)


def test_a_chart_has_each_systems_mean_at_each_turn_over_its_seeds(runs, figures):
    (whole,) = compare_runs(open_results(run.path for run in runs.values()))
    (comparison,) = whole.conversations
    greedy, sampled = comparison.entries[:2]
    greedy.__dict__["distinct_runs"] = [*greedy.runs, *sampled.runs]  # as if they were two seeds
    drawn = charts.turn_charts(comparison)
    assert list(drawn) == ["Chat-repetition", "Chat-echo", "Conversations without a loop (%)"]
    figure = drawn["Conversations without a loop (%)"]
    labels = [text.get_text() for text in figure.legends[0].texts]
    lines = dict(zip(labels, (line.get_xydata() for line in figure.axes[0].lines), strict=True))
    seeds = [measured(run, "chat_turns_to_loop").by_turn for run in runs.values()]
    assert list(lines) == [*ROWS, "copy", "parrot", "random", "constant"] and seeds[0] != seeds[1]
    assert lines["constant"].tolist() == [[1, 100], [2, 0], [3, 0]]
    assert lines["Sampled"][:, 1] == pytest.approx(seeds[1])
    assert lines["Greedy"][:, 1] == pytest.approx(np.mean(seeds, axis=0))
    (band,) = figure.axes[0].collections
    assert set(band.get_paths()[0].vertices[:, 1]) == {*seeds[0], *seeds[1]}


@needs_chromium
def test_a_browser_shows_one_openings_transcripts_side_by_side_as_text(runs, tmp_path):
    sampled = copy_of(runs["Sampled"], tmp_path / "run")
    chats, awkward = held(sampled), " ".join([*AWKWARD_REPLIES[:3], "w" * 200])
    turns = [
        message | {"content": text}
        for message, text in zip(chats[4].messages[-TURNS:], [awkward, "A partner", ""], strict=True)
    ]
    chats[4] = replace(chats[4], messages=[*chats[4].messages[:-TURNS], *turns], self_chat=False)
    write_conversations(sampled.conversations("model"), chats)
    command_output(compare, runs["Greedy"].path, sampled.path, "--html", tmp_path / "page.html")

    def corners():
        return browser.evaluate("""[...document.querySelectorAll('[data-opening="4"] .transcript')]
          .map((column) => column.querySelector("p").getBoundingClientRect()).map((box) => [box.x, box.y])""")

    with Browser(tmp_path) as browser:
        browser.open((tmp_path / "page.html").as_uri())
        browser.evaluate("""{const menu = document.querySelector("[data-chooses=opening]");
          menu.value = "4"; menu.dispatchEvent(new Event("input"))}""")
        assert browser.texts(".transcript h4") == [*ROWS, "people"]
        opening = [message["content"] for message in chats[4].messages[: chats[4].opening]]
        assert browser.texts("[data-opening] dd") == opening
        people = held(sampled, "people")[4].replies
        assert browser.texts(".scored") == [*held(runs["Greedy"])[4].replies, awkward, "", *people]
        assert browser.texts(".partner") == ["A partner"] and not browser.errors
        assert browser.texts(".transcript small") == [
            f"{metric.title} {score_text(measured(run, name).values[4])}"
            for run in runs.values()
            for name, metric in list(CONVERSATION_METRICS.items())[:3]
            if measured(run, name).values[4] is not None
        ]
        assert len({x for x, _ in corners()}) == 3 and len({y for _, y in corners()}) == 1
        browser.resize(360, 700)
        assert len({x for x, _ in corners()}) == 1
        assert browser.evaluate("document.body.scrollWidth") <= 360
        browser.send(
            "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}]
        )
        style = "getComputedStyle(document.querySelector('.scored'))"
        ink, paper = (
            fmean(map(int, re.findall(r"\d+", browser.evaluate(f"{style}.{name}"))))
            for name in ("color", "backgroundColor")
        )
        assert paper < 80 and ink > 200


def test_a_report_refuses_conversations_that_are_not_the_scored_ones(runs, tmp_path, figures):
    run = copy_of(runs["Greedy"], tmp_path / "run")
    write_run_report(run)
    assert f"This page shows {COUNT} of the {COUNT} self-chats" in run.report.read_text()
    write_conversations(run.conversations("model"), held(run)[1:])
    with pytest.raises(UserError, match=r"model\.jsonl no longer holds"):
        write_run_report(run)


@pytest.mark.parametrize(("turns", "shown"), [(2, 200), (100, 44), (10_000, 1)])
def test_a_page_gets_about_a_megabyte_of_transcripts_at_most(turns, shown):
    chat = Conversation("0", "zh-zh", [{"role": "user", "content": "好" * 10}] * turns)
    openings = [[Transcript(str(number), chat, {})] * 3 for number in range(2000 if turns < 1000 else 3)]
    numbers = [int(transcripts[0].label) for transcripts in sample_for_page(openings, most=200)]
    assert len(numbers) == shown and fmean(numbers) == pytest.approx(len(openings) / 2, abs=1)


def test_a_study_has_the_charts_from_its_scores_alone_and_its_exhibits_from_its_runs(study, runs, tmp_path):
    page = Page(study / "out" / "report.html")
    assert [image["alt"] for image in page.all("img")][1::2] == ["Chat-echo, by turn", "Curve"]
    assert len(page.all("h4")) == 2 * len(ROWS) and held(runs["Sampled"])[3].replies[0] in page.texts
    assert "### Echoes: custom en-en, 12 self-chats" in (study / "out" / "tables.md").read_text()
    items = read_json(study / "out/ratings/Sheets/key.json")["items"].values()
    assert sorted(item["systems"] for item in items) == [["Greedy"]] * 3 + [["Sampled"]] * 3

    shutil.copytree(study / "out" / "scores", tmp_path / "out" / "scores")
    study_here(study / "study.yaml", tmp_path / "out", "--report")
    without_runs = Page(tmp_path / "out" / "report.html")
    assert without_runs.all("img") == page.all("img") and not without_runs.all("h4")
    assert "This exhibit needs the finished run folder of Greedy, seed=0." in without_runs.texts
    with pytest.raises(UserError, match="Chats needs `conversations` in the row Greedy"):
        study_here(study_file(tmp_path, rows=ROWS, exhibits=EXHIBITS), tmp_path / "other", "--plan")


def export(folder, *arguments):
    command_output(
        ratings, "export", *arguments, "--criteria", DIALOGUE_LEVEL, "--out", folder, "--raters", 2
    )
    return read_json(folder / "key.json")["items"], sorted((folder / "sheets").glob("*.csv"))


def test_sheets_of_conversations_are_blind_and_give_gaps_and_agreement(runs, tmp_path):
    items, sheets = export(tmp_path, *(run.path for run in runs.values()))
    assert not re.search("greedy|sampled|tiny|model", "".join(sheet.read_text().lower() for sheet in sheets))
    loops = {
        (row, chat.id): value
        for row, run in runs.items()
        for chat, value in zip(held(run), measured(run, "chat_turns_to_loop").values, strict=True)
    }
    grades = {(row, name): int(name) % 2 + (row == "Sampled") * (int(name) % 3 > 0) for row, name in loops}
    for sheet in sheets:
        rows = read_sheet(sheet)
        assert len(rows) == 2 * COUNT and {row["conversation"].count("(bot): ") for row in rows} == {TURNS}
        sources = [(items[row["item"]]["systems"][0], items[row["item"]]["example"]) for row in rows]
        write_sheet(sheet, [row | {"coherence": grades[key]} for row, key in zip(rows, sources, strict=True)])

    (gap,) = results_of(tmp_path)["gaps"]["custom en-en"]["coherence"]
    paired = [grades["Sampled", chat.id] - grades["Greedy", chat.id] for chat in held(runs["Greedy"])]
    assert (gap["system"], gap["gap"]) == ("Sampled", pytest.approx(fmean(paired)))
    margin = 2.201 * np.std(paired, ddof=1) / COUNT**0.5  # Student's t, with the conversation as the unit
    assert gap["gap"] - gap["low"] == pytest.approx(margin, rel=1e-3)
    correlation = json.loads(command_output(agreement, tmp_path, "--json"))["custom en-en coherence"]
    expected = spearmanr(list(loops.values()), list(grades.values())).statistic
    assert correlation["chat_turns_to_loop"]["spearman"] == pytest.approx(expected)


def test_neither_length_nor_setup_can_reveal_a_system(runs, tmp_path):
    items, (sheet, _) = export(tmp_path / "a", runs["Greedy"].path, "--system", "people", "--system", "model")
    assert {system for item in items.values() for system in item["systems"]} == {"people", "tiny"}
    assert {row["conversation"].count("(bot): ") for row in read_sheet(sheet)} == {1}  # as the corpus has

    other = copy_of(runs["Sampled"], tmp_path / "run")
    setup = ScoreRecord.read(other.score_record("model")).tasks["en-en"].conversations.setup
    edit_scores(other, setup=replace(setup, partner="another"))
    with pytest.raises(UserError, match="rate each kind on its own sheets"):
        export(tmp_path / "b", runs["Greedy"].path, other.path)
    with pytest.raises(UserError, match="holds no conversations"):
        export(tmp_path / "c", ROOT / "tests/retort/format_6/finished")
