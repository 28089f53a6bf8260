import csv
import json
from dataclasses import replace

import pytest
from scipy.stats import spearmanr

from evaluation.counts import score_replies
from evaluation.metric import Metric
from evaluation.predictions import read_predictions
from evaluation.ratings.scoring import read_texts, sheets_in
from evaluation.ratings.sheets import (
    Candidate,
    Key,
    reply_columns,
    usual_capitals,
    with_capitals,
    write_sheets,
)
from retort.commands.agreement import agreement
from retort.commands.ratings import app
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import AWKWARD_REPLIES, command_output, made_up_run

CRITERIA = ["readability", "coherency", "informativeness"]
GRADES = {"tiny": 0, "tiny + knn": 1, "reference": 2}


def read_sheet(path):
    with path.open(encoding="utf-8-sig", newline="") as sheet:
        return list(csv.DictReader(sheet))


def write_sheet(path, rows, encoding="utf-8", title="", spell=str, **dialect):
    with path.open("w", encoding=encoding, newline="") as sheet:
        sheet.write(title)
        csv.writer(sheet, **dialect).writerows([map(spell, rows[0]), *(row.values() for row in rows)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return made_up_run(tmp_path_factory.mktemp("run"), quality=0.1)


@pytest.fixture
def folder(run, tmp_path):
    """An export of 5 examples by 3 systems, with two sheets filled in by GRADES."""
    folder = tmp_path / "ratings"
    command_output(
        app, "export", run.path, "--out", folder, "--criteria", "hdld", "--samples", 5, "--raters", 2
    )
    for rater in (1, 2):
        fill(folder, rater, GRADES)
    return folder


def fill(folder, rater, grades, **saving):
    items, path = read_json(folder / "key.json")["items"], folder / "sheets" / f"rater-{rater}.csv"
    rows = [
        row | dict.fromkeys(CRITERIA, grades[items[row["item"]]["systems"][0]]) for row in read_sheet(path)
    ]
    write_sheet(path, rows, **saving)


def results_of(folder, *sheets):
    return json.loads(command_output(app, "score", folder, *sheets, "--json"))


def test_sheets_are_blind_shuffled_unrated_and_true_to_the_key(run, tmp_path):
    command_output(app, "export", run.path, "--out", tmp_path, "--samples", 10, "--raters", 2)
    first, second = (read_sheet(tmp_path / "sheets" / f"rater-{rater}.csv") for rater in (1, 2))
    assert list(first[0]) == ["item", "context", "reply", "fluency", "appropriateness", "informativeness"]
    assert len(first) == 30
    assert first != second
    assert sorted(first, key=str) == sorted(second, key=str)
    assert {row["fluency"] for row in first} == {""}
    given_out = "".join(path.read_text(encoding="utf-8") for path in (tmp_path / "sheets").iterdir())
    assert not any(name in given_out for name in ("tiny", "knn", "reference"))

    items = read_json(tmp_path / "key.json")["items"]
    knn = {row.id: row for row in read_predictions(run.predictions("knn"))}
    shown = {
        items[row["item"]]["example"]: row for row in first if items[row["item"]]["systems"] == ["tiny + knn"]
    }
    assert len(shown) == 10
    for example, row in shown.items():
        assert row["reply"] == knn[example].prediction.capitalize()
        assert row["context"].endswith(f"A: {knn[example].context[-1]}")
        assert not knn[example].leaked


def test_a_formula_stays_text_and_equal_replies_are_rated_once(tmp_path):
    run = made_up_run(tmp_path / "run", edit=lambda row: replace(row, prediction="=1+1"))
    systems = ["--system", "model", "--system", "knn"]
    command_output(
        app, "export", run.path, "--out", tmp_path / "out", "--samples", 2, "--raters", 1, *systems
    )
    path = tmp_path / "out" / "sheets" / "rater-1.csv"
    assert [row["reply"] for row in read_sheet(path)] == ["'=1+1"] * 2
    write_sheet(path, [row | {"fluency": 2} for row in read_sheet(path)])
    results = results_of(tmp_path / "out")
    assert results["means"]["demo en-en"] == {
        "tiny": {"n": 2, "fluency": 2},
        "tiny + knn": {"n": 2, "fluency": 2},
    }
    assert results["kappa"] == {}


def test_spacing_does_not_give_a_system_away():
    context = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    assert reply_columns(context, "Well , I ’ m  fine ... .5 !", {}) == {
        "context": "B: a\nA: b",
        "reply": "Well, I’m fine... .5!",
    }
    assert reply_columns([], "你 好 ！", {})["reply"] == "你好！"


def test_nor_does_a_lack_of_capitals():
    capitals = usual_capitals(["Well , I met Tom . May I go ?", "You may , in May . It may rain ."])
    assert (
        reply_columns([], "well , i may ask tom . he's in", capitals)["reply"]
        == "Well, I may ask Tom. He's in"
    )
    assert reply_columns([], "ask Tom . i may", capitals)["reply"] == "ask Tom. i may"


def test_sheets_give_each_metrics_agreement_with_the_raters(run, folder):
    fill(folder, 2, GRADES | {"tiny": 1}, encoding="utf-16", delimiter=";")
    found = json.loads(command_output(agreement, folder, "--json"))["demo en-en coherency"]
    examples = {entry["example"] for entry in read_json(folder / "key.json")["items"].values()}
    model, knn = (
        [row for row in read_predictions(run.predictions(name)) if row.id in examples]
        for name in ("model", "knn")
    )
    f1 = [score_replies([row.prediction], [row.reference], "en")["f1_word"] for row in model + knn]
    assert found["f1_word"]["spearman"] == pytest.approx(spearmanr(f1, [0.5] * 5 + [1] * 5).statistic)
    # The references count only for a score that does not compare with them.
    assert (found["f1_word"]["n"], found["length"]["n"], found["raters"]["n"]) == (10, 15, 15)


class GermanLength(Metric):
    def values(self, replies):
        return [len(row.prediction) if row.task == "de-de" else None for row in replies]


def test_a_given_task_replaces_the_task_of_the_sheets(folder):
    fill(folder, 2, GRADES)
    metric = f"metrics.mine._target_={__name__}.GermanLength"
    for options, scored in (([], 0), (["--task", "de-de"], 15)):
        found = json.loads(command_output(agreement, folder, metric, *options, "--json"))
        assert found["demo en-en coherency"]["mine"]["n"] == scored


def test_a_sheet_gives_back_the_text_that_was_rated(tmp_path):
    replies = [*AWKWARD_REPLIES, "", "'tis", "'=1", "12", "a \\x1b b"]
    turns = {"system": "=A1: b", "assistant": "\x07", "user": ""}
    context = [{"role": role, "content": text} for role, text in turns.items()]
    candidates = [
        Candidate("demo en-en", "0:3", "one", reply_columns(context, reply, {})) for reply in replies
    ]
    write_sheets(tmp_path / "out", candidates, "hdld", 1, 0)
    key, sheets = Key.in_folder(tmp_path / "out"), sheets_in(tmp_path / "out")
    shown = sorted(with_capitals(reply, {}) for reply in replies)
    texts = sorted(read_texts(sheets, key).values(), key=lambda text: text[1])
    assert texts == [(context, reply) for reply in shown]
    write_sheet(sheets[0], [row | {"reply": row["reply"].upper()} for row in read_sheet(sheets[0])])
    with pytest.raises(UserError, match=r"rater-1.csv, line \d+: the text of item"):
        read_texts(sheets, key)


def test_a_reply_with_no_capitals_gets_those_of_its_sentences_and_of_the_corpus_names():
    usual = usual_capitals(["Then I met Tom in the park.", "The park is near."])
    assert with_capitals("yes, i saw tom. the park was wet.", usual) == "Yes, I saw Tom. The park was wet."
    assert with_capitals("Yes, i saw tom.", usual) == "Yes, i saw tom."


def test_means_and_kappa_on_a_worked_example(folder):
    assert results_of(folder)["kappa"]["overall"] == 1
    fill(folder, 2, GRADES | {"reference": 1})
    results = results_of(folder)
    means = {system: figures["coherency"] for system, figures in results["means"]["demo en-en"].items()}
    assert means == {"tiny": 0, "tiny + knn": 1, "reference": 1.5}
    # The raters are 1/3 of a grade apart on average, and would be 7/9 apart by chance.
    assert results["kappa"] == pytest.approx(dict.fromkeys([*CRITERIA, "overall"], 4 / 7))
    assert command_output(app, "score", folder).split()[-2:] == ["overall", "0.57"]


@pytest.mark.parametrize(
    ("grades", "saving"),
    [
        (
            {"tiny": "0.0E+00", "tiny + knn": "1,00", "reference": " 2 "},
            {"delimiter": ";", "encoding": "utf-8-sig"},
        ),
        (
            {"tiny": "0.0E+00", "tiny + knn": "'1", "reference": "２"},
            {"delimiter": "\t", "encoding": "utf-16"},
        ),
        (GRADES, {"title": "My ratings,,,\r\n,,,\r\n", "spell": str.title}),
    ],
)
def test_a_resaved_sheet_gives_the_same_results(folder, grades, saving):
    expected = results_of(folder)
    fill(folder, 2, grades, **saving)
    assert results_of(folder) == expected


@pytest.mark.parametrize("grade", ["3", "-1", "1.5", "good", "20"])
def test_a_rating_outside_the_scale_is_refused_with_its_place(folder, grade):
    fill(folder, 2, GRADES | {"reference": grade})
    with pytest.raises(
        UserError, match=rf"rater-2.csv, line \d+ .*readability must be 0, 1 or 2, not '{grade}'"
    ):
        results_of(folder)


def test_blank_ratings_are_counted_and_are_not_zeros(folder):
    fill(folder, 2, GRADES | {"reference": ""})
    results = results_of(folder)
    assert results["means"]["demo en-en"]["reference"]["coherency"] == 2
    assert list(results["unrated"].values()) == [0, 15]
    for rater in (1, 2):
        fill(folder, rater, dict.fromkeys(GRADES, ""))
    with pytest.raises(UserError, match="no ratings yet"):
        results_of(folder)


def test_foreign_and_repeated_items_are_refused(folder):
    path = folder / "sheets" / "rater-1.csv"
    rows = read_sheet(path)
    assert results_of(folder, path, path)["kappa"] == {}
    write_sheet(path, [*rows, rows[0]])
    with pytest.raises(UserError, match="is on line 2 too"):
        results_of(folder)
    write_sheet(path, [rows[0] | {"item": "x123"}])
    with pytest.raises(UserError, match=r"line 2: .* has no item 'x123'"):
        results_of(folder)


def test_an_export_never_overwrites_ratings(run, folder):
    expected = results_of(folder)
    with pytest.raises(UserError, match="exists already"):
        command_output(app, "export", run.path, "--out", folder)
    assert results_of(folder) == expected


def test_whole_conversations_are_rated_for_coherence(tmp_path):
    for system in ("plain", "retrieving"):
        (tmp_path / system).mkdir()
        (tmp_path / system / "1.txt").write_text(f"Person: Hi.\n\nSystem: {len(system)} hellos.\n")
    folders, out = [tmp_path / "plain", tmp_path / "retrieving"], tmp_path / "out"
    command_output(
        app, "export", *folders, "--criteria", "xdailydialog-dialogue", "--out", out, "--raters", 1
    )
    path = out / "sheets" / "rater-1.csv"
    grades = {"Person: Hi.\nSystem: 5 hellos.": 0, "Person: Hi.\nSystem: 10 hellos.": 2}
    write_sheet(path, [row | {"coherence": grades[row["conversation"]]} for row in read_sheet(path)])
    means = results_of(out)["means"]["conversations"]
    assert means == {"plain": {"n": 1, "coherence": 0}, "retrieving": {"n": 1, "coherence": 2}}
