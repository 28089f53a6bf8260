"""The sentences that open a report, on runs whose truth is known."""

import io
import re

import pytest
from rich.console import Console

from retort.commands.compare import compare
from retort.reports.findings import findings
from retort.reports.runs import compare_runs, open_results
from retort.reports.summary import print_summary
from retort_core.files import read_json, write_json
from tests.retort.made_up_runs import command_output, compared, made_up_run, rewrite


def claims(*runs):
    (comparison,) = compare_runs(open_results(run.path for run in runs), subsets=())
    return {finding.claim: finding.ending for finding in findings(comparison)}


@pytest.fixture
def run(tmp_path):
    return made_up_run(tmp_path / "run", quality=0.6, dialogues=45)


@pytest.mark.parametrize(
    ("reply", "claim"),
    [
        (lambda row: row.reference, "kNN helps on novel examples"),
        (lambda row: row.reference if row.leaked else row.prediction, "kNN helps only on leaked examples"),
        (lambda row: row.prediction if row.novel else row.reference, "kNN helps only on leaked examples"),
        (
            lambda row: row.reference if row.leaked else "w1",
            "kNN helps only on leaked examples, and hurts on novel examples",
        ),
        (lambda row: row.prediction, "kNN makes no significant difference on novel examples"),
    ],
)
def test_knn_is_judged_on_novel_examples_and_on_leaks(run, reply, claim):
    rewrite(run, "knn", reply)
    line = compared(run.path, "--subset", "novel")["en-en", "novel", "tiny + knn", "f1_gain"]
    gap, low, high = (f"{float(line[key]):.2f}" for key in ("gap", "gap_low", "gap_high"))
    assert re.match(
        rf"†: \+?{gap} F1-gain( on novel examples)? \(95% CI {low} to {high}\)", claims(run)[claim]
    )


def test_the_model_must_beat_every_baseline(run):
    claim = "tiny {} in F1-gain on novel examples"
    assert claims(run)[claim.format("beats every baseline")].startswith("†: +")
    rewrite(run, "constant", lambda row: row.prediction)
    assert "against constant" in claims(run)[claim.format("does not significantly beat the best baseline")]
    rewrite(run, "constant", lambda row: row.reference)
    assert re.match(r"†: -\S+ against constant", claims(run)[claim.format("loses to a baseline")])


def test_single_checkpoints_are_marked_and_told_how_to_get_seeds(run, tmp_path):
    better = made_up_run(tmp_path / "better", {"model.name": "hdld"}, quality=0.85, dialogues=45)
    assert claims(run, better)["With these checkpoints, hdld scores above tiny"].startswith("†")
    assert "With these checkpoints, tiny scores below hdld" in claims(better, run)
    for output_format, dagger in [("terminal", "†"), ("markdown", "†"), ("latex", r"\dagger")]:
        text = command_output(
            compare, run.path, better.path, "--compact", "--subset", "novel", "--format", output_format
        )
        assert text.count(dagger) > 10 and "seed=0,1,2" in text
        assert "*" not in text.replace("**", "").replace("table*", "")


@pytest.mark.release
def test_every_row_gets_a_finding(tmp_path):
    runs = [
        made_up_run(tmp_path / name, {"model.name": name, "knn.name": "none"}, dialogues=24)
        for name in "abcdefgh"
    ]
    text = command_output(compare, *(run.path for run in runs), "--subset", "novel", "--metrics", "bleu1")
    assert re.findall(r"(\w) does not differ significantly from a", text) == list("bcdefgh")


def test_a_poor_index_is_named(tmp_path):
    run = made_up_run(tmp_path, {"knn.index": "IVF8,PQ4"})
    for recall, expected in [
        (0.74, ": knn.index=IVF8,PQ4 finds 74% of the nearest neighbours."),
        (0.9, None),
    ]:
        write_json(run.datastores / "en" / "manifest.json", {"index": {"recall": {"value": recall}}})
        assert (
            claims(run).get("The index has low recall, which may lower the scores of tiny + knn") == expected
        )


def test_a_few_dialogues_give_no_verdict_and_no_p(tmp_path):
    run = made_up_run(tmp_path)
    assert {subset for (_, subset, _, _), line in compared(run.path).items() if line["p"] or line["low"]} == {
        "all"
    }
    assert list(claims(run)) == ["There are too few novel test dialogues to compare the systems"]


@pytest.mark.parametrize(
    ("ratio", "low", "claim"),
    [
        (1.2, 1.1, "tiny uses the dialogue context†"),
        (1.2, 0.99, "tiny shows no significant use of the dialogue context†"),
        (1.004, 1.003, "tiny makes little use of the dialogue context†"),
    ],
)
def test_the_terminal_opens_with_the_findings(run, ratio, low, claim):
    context = {
        "n": 90,
        "dialogues": 20,
        "subset": "novel",
        "perplexity": 20,
        "shuffled_perplexity": 20 * ratio,
    }
    context |= {"ratio": ratio, "ratio_interval": [low, ratio**2 / low]}
    write_json(run.metrics, read_json(run.metrics) | {"context": {"en-en": context}})
    output = io.StringIO()
    print_summary(run, Console(file=output, width=80))
    for text in (output.getvalue(), command_output(compare, run.path)):
        assert re.match(
            r"Findings (for the model tiny )?on demo en-en, \d+ novel examples tiny beats every baseline",
            " ".join(text.split()),
        )
        assert claim in text


@pytest.mark.release
def test_a_model_is_judged_against_the_baselines_of_its_own_training_data(run, tmp_path):
    other = made_up_run(tmp_path / "other", {"model.name": "other"}, dialogues=45, leaked_every=5)
    rewrite(other, "constant", lambda row: row.reference)
    for runs in ([run.path, other.path], [other.path, run.path]):
        (comparison,) = compare_runs(open_results(runs), run.path, subsets=())
        assert findings(comparison)[0].claim == "tiny beats every baseline in F1-gain on novel examples"
    assert "other loses to a baseline in F1-gain on novel examples" in claims(other, run)
