"""A study and `retort compare` are one comparison, which no order of rows or grouping of claims changes."""

import csv
import json
import random
import shutil
from itertools import product

import pytest
import yaml

from retort.commands.study import study
from retort_core.errors import UserError
from tests.retort.made_up_metrics import write_corpus
from tests.retort.made_up_runs import command_output, compared
from tests.retort.small_studies import results, study_here

TEST_DIALOGUES = 24
FIGURES = ("verdict", "gap", "low", "high", "p", "bound", "advice")


def add_test_dialogues_to_training(corpus):
    """Let `copy` look up the replies of half of the test dialogues."""
    test = (corpus / "test.jsonl").read_text().splitlines(keepends=True)
    with (corpus / "train.jsonl").open("a") as train:
        train.writelines(test[: TEST_DIALOGUES // 2])


def write_replies(folder, name, references, share):
    """Write two seeds of replies, which keep about this share of their references' words."""
    files = [folder / f"{name}{seed}.txt" for seed in range(2)]
    for file in files:
        luck = random.Random(file.name)
        lines = [
            " ".join(word if luck.random() < share else f"x{luck.randrange(99)}" for word in text.split())
            for text in references
        ]
        file.write_text("\n".join(lines))
    return {"replies": list(map(str, files))}


def write_study(folder, corpus, rows, claims):
    settings = {"data": "custom", "data.root": str(corpus)}
    content = {"settings": settings, "rows": rows, "baseline": "Mine", "claims": claims}
    (folder / "study.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "study.yaml"


def claim(better, than, metric="f1_word", **more):
    return {"better": better, "than": than, "in": metric, "subset": "all", **more}


class FinishedStudy:
    """Four rows on one test split. `Leaky` has other training data, which makes its `copy` strong."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        references = write_corpus(folder / "corpus", TEST_DIALOGUES)
        add_test_dialogues_to_training(shutil.copytree(folder / "corpus", folder / "leaky"))
        self.rows = {
            "Mine": write_replies(folder, "mine", references, 0.3),
            "Near": write_replies(folder, "near", references, 0.36),
            "Leaky": write_replies(folder, "leaky", references, 0.3) | {"data.root": str(folder / "leaky")},
            "Stock": write_replies(folder, "stock", ["I see ."] * len(references), 1),
        }
        (folder / "stock1.txt").write_text("\n".join(["I know ."] * len(references)))
        study_here(self.file([]), self.out)

    def file(self, claims, order=None, **more_rows):
        rows = {name: self.rows[name] for name in order or self.rows} | more_rows
        return write_study(self.folder, self.folder / "corpus", rows, claims)

    def verdicts(self, *claims, order=None, **more_rows):
        return study_here(self.file(list(claims), order, **more_rows), self.out, "--report")[0]["claims"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return FinishedStudy(tmp_path_factory.mktemp("study"))


def score_of(finished, row, system):
    metrics = json.loads(min(finished.out.glob(f"runs/{row}/*/metrics.json")).read_text())
    return metrics["systems"][system]["en-en"]["all"]["f1_word"]


def test_each_row_is_tested_against_the_baselines_of_its_own_training_data(finished):
    claims = [claim("Mine", "copy"), claim("Leaky", "copy"), claim("copy", "Leaky")]
    mine, leaky, reverse = finished.verdicts(*claims, order=["Leaky", "Mine"])
    table = results(finished.out)
    for verdict, row in ((mine, "Mine"), (leaky, "Leaky")):
        score = float(table["en-en", "all", row, "f1_word"]["score"])
        assert verdict["gap"] == pytest.approx(score - score_of(finished, row, "copy"))
    assert mine["gap"] > 0 > leaky["gap"] == -reverse["gap"]
    ours, theirs = (table["en-en", "all", f"copy ({row})", "f1_word"] for row in ("Mine", "Leaky"))
    assert (float(ours["gap"]), theirs["gap"]) == (-mine["gap"], "")
    assert ("en-en", "all", "parrot", "f1_word") in table


def test_no_order_of_rows_and_no_grouping_of_claims_changes_a_figure(finished):
    rivals, metrics, subsets = ["Near", "Leaky", "copy", "random"], ["f1_word", "bleu2"], ["all", "clean"]

    def figures(claims, order):
        keyed = {}
        for verdict in finished.verdicts(*claims, order=order):
            key = tuple(verdict[name] for name in ("better", "than", "metric", "subset", "same_within"))
            found = [verdict[name] for name in FIGURES]
            assert keyed.setdefault(key, found) == found
        return keyed, results(finished.out)

    equivalence = claim("Near", "Leaky", same_within=20)
    expected = figures([claim("Mine", rivals, metrics, subset=subsets), equivalence], None)
    assert {"supported", "undecided"} <= {verdict for verdict, *_ in expected[0].values()}
    for seed in range(3):
        luck = random.Random(seed)

        def parts(items, luck=luck):
            items, cut = luck.sample(items, len(items)), luck.randrange(len(items))
            return filter(None, [items[:cut], items[cut:]])

        groups = product(parts(rivals), parts(metrics), parts(subsets))
        claims = [equivalence, *(claim("Mine", than, names, subset=of) for than, names, of in groups)]
        claims += luck.sample(claims, 1)  # a test that is claimed twice counts once
        order = luck.sample(list(finished.rows), len(finished.rows))
        assert figures(luck.sample(claims, len(claims)), order) == expected


def test_holms_correction_counts_each_of_the_studys_tests_once(finished):
    claims = [claim("Near", "Mine"), claim("Mine", "Near"), claim("Mine", "Stock"), claim("Mine", "Leaky")]
    *on_all, on_clean = finished.verdicts(*claims, claim("Near", "Mine", subset="clean"))
    near, reverse, stock, leaky = (verdict["p_uncorrected"] for verdict in on_all)
    assert stock < near < leaky and near == pytest.approx(reverse)
    expected = [2 * near, 2 * near, 3 * stock, max(leaky, 2 * near)]
    assert [verdict["p"] for verdict in on_all] == pytest.approx(expected)
    assert 0 < on_clean["p"] == on_clean["p_uncorrected"]


def test_tests_of_equivalence_and_of_unfinished_rows_count_too(finished):
    claims = [claim("Mine", "Stock"), claim("Mine", "Leaky", same_within=8), claim("Mine", "Later")]
    stock, same, later = finished.verdicts(*claims, Later={"model": "tiny"})
    assert (later["p"], later["advice"]) == (None, "Later has unfinished runs.")
    assert [stock["p"], same["p"]] == pytest.approx([3 * stock["p_uncorrected"], 2 * same["p_uncorrected"]])
    assert (same["verdict"] == "supported") == (same["p"] < 0.05) == (same["low"] > -8 and same["high"] < 8)


def test_compare_gives_the_studys_gaps_and_intervals_in_any_order(finished):
    verdicts = finished.verdicts(claim("Near", "Mine", ["f1_word", "dist2"], subset=["all", "clean"]))
    ours, folders = results(finished.out), sorted(finished.out.glob("runs/*/*"))
    baseline = ["--baseline", "Mine"]
    theirs = compared(*folders, *baseline)
    columns = ("score", "sd", "low", "high", "gap", "gap_low", "gap_high", "p", "p_uncorrected", "mark")

    def figures(table, kind):
        lines = (line for line in table.values() if line["kind"] == kind)
        return sorted([line[name] for name in ("subset", "metric", *columns)] for line in lines)

    shuffled = compared(*random.Random(0).sample(folders, len(folders)), *baseline)
    for kind in ("trained", "baseline"):
        assert figures(ours, kind) == figures(theirs, kind) == figures(shuffled, kind) != []
    for verdict in verdicts:
        line = theirs["en-en", verdict["subset"], "Near", verdict["metric"]]
        for name in ("gap", "gap_low", "gap_high", "p_uncorrected"):
            assert verdict[name] == float(line[name])
        assert verdict["low"] <= verdict["gap_low"] and verdict["gap_high"] <= verdict["high"]


def test_a_runs_warning_stands_beside_the_verdicts_that_it_affects(finished):
    warning = f"Stock: The system gives the same reply to {2 * TEST_DIALOGUES} test examples."
    claims = [claim("Mine", "Stock"), claim("Mine", "Near")]
    assert [verdict["warnings"] for verdict in finished.verdicts(*claims)] == [[warning], []]
    lines = csv.DictReader((finished.out / "claims.csv").read_text().splitlines())
    assert [line["warnings"] for line in lines] == [warning, ""]
    for name in ("report.html", "tables.md"):
        assert f"Supported. Warning for {warning}" in (finished.out / name).read_text()
    terminal = command_output(study, finished.file(claims), "--out", finished.out, "--report")
    assert terminal.count("Warning") == 1 and "same" in terminal.partition("Warning")[2].partition("Near")[0]
    summary, _ = study_here(finished.file(claims[1:]), finished.out, "--report")
    assert f"Warning for {warning}" in summary["notes"]


@pytest.mark.release
def test_scores_from_machines_with_different_training_data_are_refused(tmp_path):
    corpus = tmp_path / "corpus"
    references = write_corpus(corpus, TEST_DIALOGUES)
    rows = {name: write_replies(tmp_path, name, references, 0.5) for name in ("Mine", "Other")}
    file = write_study(tmp_path, corpus, rows, [claim("Other", "Mine")])
    here, there = tmp_path / "here", tmp_path / "there"
    study_here(file, here, "--row", "Mine")
    add_test_dialogues_to_training(corpus)
    study_here(file, there)
    shutil.rmtree(corpus)

    for name, left_out in (("rows", ["Mine"]), ("seeds", ["Other", "file=1*"])):
        merged = shutil.copytree(here / "scores", tmp_path / name / "scores")
        shutil.copytree(
            there / "scores", merged, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True
        )
        with pytest.raises(UserError, match=r"Mine.*\.json\.gz and .* come from different training data"):
            study_here(file, merged.parent, "--report")
