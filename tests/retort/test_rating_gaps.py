"""Gaps in human ratings: their intervals, and the papers' figures beside them."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_rel

from evaluation.predictions import Prediction
from evaluation.ratings.criteria import CRITERIA
from evaluation.ratings.sheets import Candidate, write_sheets
from retort.commands.ratings import app
from retort.reports.rating_candidates import sample_task
from tests.retort.made_up_runs import command_output


def rated(folder, grades, title="custom en-en", criteria="hdld", example="{}:1"):
    """Export and fill in sheets. `grades` has (examples, raters) for each system, with NaN for a blank."""
    examples, raters = np.shape(next(iter(grades.values())))
    candidates = [
        Candidate(title, example.format(row), system, {"reply": f"{system} {row}"})
        for row in range(examples)
        for system in grades
    ]
    write_sheets(folder, candidates, criteria, raters, 0)
    for rater, path in enumerate(sorted(folder.glob("sheets/*.csv"))):
        header, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        for row in rows:
            system, number = row[1].split()
            grade = grades[system][int(number)][rater]
            row[2:] = ["" if np.isnan(grade) else f"{grade:.0f}"] * len(CRITERIA[criteria])
        path.write_text("\n".join(map(",".join, [header, *rows])))
    return folder


def gaps(folder):
    return json.loads(command_output(app, "score", folder, "--json"))["gaps"]["custom en-en"]["coherency"]


def test_one_raters_gap_is_a_paired_t_test_on_the_examples_rated_for_both(tmp_path):
    old, new = np.random.default_rng(0).integers(3, size=(2, 30, 1)).astype(float)
    old[:5] = np.nan
    (gap,) = gaps(rated(tmp_path / "out", {"old": old, "new": new}))
    expected = ttest_rel(new[5:, 0], old[5:, 0])
    assert (gap["system"], gap["against"], gap["raters"]) == ("new", "old", 1)
    assert (gap["low"], gap["high"], gap["p"]) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def test_a_gap_that_one_rater_makes_is_not_significant_however_many_the_examples(tmp_path):
    old = np.random.default_rng(0).integers(2, size=(60, 4))
    shared = rated(tmp_path / "shared", {"old": old, "new": old + 1})
    lone = rated(tmp_path / "lone", {"old": old, "new": old + np.array([1, 0, 0, 0])})
    assert gaps(shared)[0]["p"] < 0.001 and "+1.00*" in command_output(app, "score", shared)
    (gap,) = gaps(lone)
    # Every example has the same gap, so what is left is a t-test over the four raters.
    assert gap["p"] == pytest.approx(ttest_rel([1, 0, 0, 0], [0, 0, 0, 0]).pvalue)
    assert gap["low"] < 0 < gap["gap"] == 0.25 and "+0.25*" not in command_output(app, "score", lone)


def test_turns_of_one_dialogue_count_as_one_and_too_few_give_no_interval(tmp_path):
    old, new = np.random.default_rng(0).integers(3, size=(2, 30, 3))
    (gap,) = gaps(rated(tmp_path / "out", {"old": old, "new": new}, example="7:{}"))
    assert gap["gap"] == pytest.approx(new.mean() - old.mean()) and gap["low"] is gap["p"] is None


def test_intervals_cover_the_true_gap_when_raters_have_favourites():
    from evaluation.ratings.gaps import rating_gaps

    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        quality, taste = random.normal(0, 0.6, (2, 40, 1)), random.normal(0, 0.3, (2, 1, 4))
        grades = np.digitize(quality + taste + random.normal(0, 0.5, (2, 40, 4)), [-0.5, 0.5])
        (gap,) = rating_gaps(
            {
                name: {f"{row}:1": side[row] for row in range(40)}
                for name, side in zip("ab", grades, strict=True)
            }
        )
        covered += gap.low <= 0 <= gap.high
    assert 184 <= covered < 200


@pytest.mark.parametrize(
    ("title", "criteria", "line"),
    [
        ("dailydialog en-en", "hdld", "HDLD (published) 1.36 1.18 1.28"),
        ("opensubtitles en-en", "hdld", "Ground-Truth (published) 1.64 1.72 1.54"),
        ("xdailydialog de-de", "xdailydialog", "kNN-Chat (published) 1.95 0.93 1.34"),
        ("xdailydialog it-it", "xdailydialog", "mT5 multilingual (published) 1.97 0.49 0.69"),
        ("xdailydialog en-zh", "xdailydialog", "mBART (published) 1.52 0.72 0.66"),
    ],
)
def test_a_papers_ratings_stand_beside_those_of_its_corpus_and_criteria(tmp_path, title, criteria, line):
    def output(name, criteria):
        return " ".join(
            command_output(app, "score", rated(tmp_path / name, {"a": [[1]]}, title, criteria)).split()
        )

    assert line in output("same", criteria)
    assert "published" not in output("other", "hdld" if criteria == "xdailydialog" else "xdailydialog")


def test_conversations_get_the_published_coherence_of_their_task(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "1.txt").write_text("Hello.")
    options = ["--criteria", "xdailydialog-dialogue", "--task", "zh-en", "--raters", 1]
    command_output(app, "export", tmp_path / "mine", "--out", tmp_path / "out", *options)
    sheet = tmp_path / "out" / "sheets" / "rater-1.csv"
    sheet.write_text(sheet.read_text().replace('""', "2"))
    assert "kNN-Chat (published) 1.06" in " ".join(command_output(app, "score", tmp_path / "out").split())


def test_dialogues_of_one_group_count_as_one(tmp_path):
    examples = [Prediction(f"{row}:1", "en-en", ["Hi"], "Hello", "", False) for row in range(24)]
    grouped = [replace(example, group=f"user {row % 3}") for row, example in enumerate(examples)]
    replies = {system: [f"{system} {row}" for row in range(24)] for system in ("Old", "New")}
    p_values = []
    for name, rows in (("plain", examples), ("grouped", grouped)):
        write_sheets(tmp_path / name, sample_task("custom en-en", rows, replies, "all", 24, 0), "hdld", 1, 0)
        sheet = tmp_path / name / "sheets" / "rater-1.csv"
        header, *lines = csv.reader(sheet.read_text(encoding="utf-8-sig").splitlines())
        filled = [[*line[:3], *[str(number % 3)] * 3] for number, line in enumerate(lines)]
        sheet.write_text("\n".join(map(",".join, [header, *filled])))
        p_values.append(gaps(tmp_path / name)[0]["p"])
    assert p_values[0] is not None and p_values[1] is None  # three groups are too few for a test
    assert "user" not in (tmp_path / "grouped" / "key.json").read_text()
