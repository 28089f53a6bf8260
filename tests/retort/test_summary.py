"""The end of a run's terminal output."""

import io
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from evaluation.predictions import read_predictions, write_predictions
from retort.reports.summary import print_summary
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.retort.made_up_runs import add_systems, made_up_run

NINE_TASKS = [f"{context}-{response}" for context in ("de", "en", "it") for response in ("de", "en", "it")]


def summary_of(folder, width=80):
    output = io.StringIO()
    print_summary(folder, Console(file=output, width=width))
    lines = output.getvalue().splitlines()
    assert all(cell_len(line) <= width and line == line.rstrip() for line in lines)
    return lines


def as_text(lines):
    return " ".join(" ".join(lines).split())


def row_of(lines, task):
    (row,) = [line.split() for line in lines if line.startswith(task)]
    return row


def add_metric(folder, name, title, value):
    """Every reply of every system gets `value`."""
    metrics = read_json(folder.metrics)
    described = {"title": title, "higher_is_better": True, "tested": True, "is_mean": True}
    write_json(folder.metrics, metrics | {"metrics": {name: described | {"settings": {}, "identity": name}}})
    counts = {}
    for row in read_predictions(folder.predictions("model")):
        counts.setdefault(row.task, {}).setdefault(row.dialogue, []).append(value)
    rows = {task: {name: [[sum(values), len(values)] for values in counts[task].values()]} for task in counts}
    for system in metrics["systems"]:
        write_json(folder.path / "predictions" / "counts" / f"{system}.json", rows)


@pytest.mark.parametrize("dialogues", [24, 16])
def test_a_row_has_its_tasks_scores_on_the_novel_examples(tmp_path, dialogues):
    folder = made_up_run(tmp_path, {"data.tasks": ["en-en", "en-zh"]}, dialogues=dialogues)
    lines, scores = summary_of(folder), read_json(folder.metrics)["systems"]
    best = max(
        ("copy", "parrot", "random", "constant"),
        key=lambda name: sum(subsets["novel"]["f1_gain"] for subsets in scores[name].values()),
    )
    assert row_of(lines, "task") == ["task", "examples", *["model", "knn", best] * 3]
    assert re.search(r"F1-gain ─+ BLEU-2 ─+ BLEU-4 ─+ task", as_text(lines))
    for task in ("en-en", "en-zh"):
        expected = [
            f"{scores[system][task]['novel'][metric]:.2f}"
            for metric in ("f1_gain", "bleu2", "bleu4")
            for system in ("model", "knn", best)
        ]
        assert row_of(lines, task) == [task, str(scores["model"][task]["novel"]["n"]), "novel", *expected]
    assert f" {best} A baseline that gives " in as_text(lines)


def test_a_verdict_is_said_once_and_one_that_differs_is_not_hidden(tmp_path):
    folder = made_up_run(tmp_path, {"data.tasks": NINE_TASKS[:4]}, quality=0.6, dialogues=24, notes=["Toy."])
    rows = read_predictions(folder.predictions("model"))

    def reply(row):
        """kNN changes nothing in de-it, adds a word to the reference in de-en, and is else perfect."""
        if row.task == "de-it":
            return row.prediction
        return row.reference + " w1" * (row.task == "de-en")

    write_predictions(folder.predictions("knn"), [replace(row, prediction=reply(row)) for row in rows])
    lines = summary_of(folder)
    text = as_text(lines)
    assert text.count("beats every baseline") == 1 and "on novel examples† (all tasks): " in text
    assert "kNN helps on novel examples† (all tasks but de-it): weakest result, in de-en: +" in text
    assert "kNN makes no significant difference on novel examples† (de-it): 0.00 F1-gain" in text
    assert "† Based on one training seed" in text and "Note: Toy." in text
    assert len(lines) <= 22


@pytest.mark.release
def test_nine_tasks_eight_systems_and_an_extra_metric_fit_a_screen(tmp_path):
    folder = made_up_run(tmp_path, {"data.tasks": NINE_TASKS}, dialogues=10, leaked_every=0)
    add_systems(folder, ["model+mbr", "knn+mbr"])
    add_metric(folder, "calm", "Calm", 0.25)
    lines = summary_of(folder)
    names = r"(model knn model knn \w+ ){2}task examples( \+mbr){4}"
    assert re.search(rf"F1-gain ─+ Calm ─+ {names}", as_text(lines)), lines
    assert all(row_of(lines, task)[-5:] == ["0.25"] * 5 for task in NINE_TASKS)
    assert len(lines) <= 30


def test_many_systems_with_long_names_all_get_a_verdict_and_a_column(tmp_path):
    folder = made_up_run(tmp_path, dialogues=24)
    rerankers = [f"a_long_reranker_{number}" for number in range(6)]
    add_systems(folder, [f"model+{name}" for name in rerankers])
    lines = summary_of(folder)
    assert all(
        f"tiny + {name} does not differ significantly from tiny" in as_text(lines) for name in rerankers
    )
    assert len(row_of(lines, "en-en")[3:]) == 9 and len(lines) <= 24


@pytest.mark.parametrize(("leaked_every", "subset"), [(3, "novel"), (1, "leaked")])
def test_too_few_dialogues_for_a_verdict_still_give_scores_and_name_their_subset(
    tmp_path, leaked_every, subset
):
    lines = summary_of(made_up_run(tmp_path, {"knn.name": "none"}, leaked_every=leaked_every))
    assert row_of(lines, "en-en")[2] == subset and "too few novel test dialogues" in as_text(lines)
    assert ("leaked Test dialogues that nearly copy" in as_text(lines)) == (subset == "leaked")


def test_users_text_stays_text(tmp_path):
    folder = made_up_run(tmp_path, notes=["[/oops] :smile: \x1b[2J"])
    add_metric(folder, "odd", "[b]\x1b:x:", 1)
    text = as_text(summary_of(folder))
    assert r"Note: [/oops] :smile: \x1b[2J" in text and r"[b]\x1b:x: ─" in text


def test_an_unfinished_run_is_refused(tmp_path):
    folder = made_up_run(tmp_path)
    folder.metrics.unlink()
    with pytest.raises(UserError, match="has not finished"):
        summary_of(folder)


def test_the_legend_says_when_a_baseline_knows_the_references_labels(tmp_path):
    folder = made_up_run(tmp_path)
    metrics = read_json(folder.metrics)
    del metrics["systems"]["parrot"]  # the one baseline that reads no labels
    for is_labelled in (False, True):
        write_json(folder.metrics, metrics | {"labelled_baselines": is_labelled})
        assert (
            "only training examples with the reference's labels" in as_text(summary_of(folder))
        ) == is_labelled
