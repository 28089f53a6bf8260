"""The sentences that open a report, on runs whose truth is known."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from evaluation.predictions import read_predictions, write_predictions
from retort.commands.compare import compare
from retort.reports.comparison import compare_runs
from retort.reports.findings import findings
from retort.reports.results import open_runs
from retort.reports.summary import print_summary
from retort_core.files import read_json, write_json
from tests.retort.made_up_runs import command_output, made_up_run


def claims(*runs):
    (group,) = compare_runs(open_runs(run.path for run in runs), subsets=())
    return dict(findings(group))


def rewrite(run, system, reply):
    """From the model's replies."""
    rows = read_predictions(run.predictions("model"))
    write_predictions(run.predictions(system), [replace(row, prediction=reply(row)) for row in rows])


@pytest.fixture
def run(tmp_path):
    return made_up_run(tmp_path / "run", quality=0.6, dialogues=45)


@pytest.mark.parametrize(
    ("reply", "claim"),
    [
        (lambda row: row.reference, "kNN helps on novel examples."),
        (lambda row: row.reference if row.leaked else row.prediction, "kNN helps only on leaked examples."),
        (lambda row: row.prediction if row.novel else row.reference, "kNN helps only on leaked examples."),
        (
            lambda row: row.reference if row.leaked else "w1",
            "kNN hurts on novel examples, and helps only on leaked ones.",
        ),
        (lambda row: row.prediction, "kNN makes no clear difference on novel examples."),
    ],
)
def test_knn_is_judged_on_novel_examples_and_on_leaks(run, reply, claim):
    rewrite(run, "knn", reply)
    novel = read_json(run.metrics)["systems"]["model"]["en-en"]["novel"]["bleu4"]
    assert claims(run)[claim].startswith(f"BLEU-4 goes from {novel:.2f} to")


def test_the_model_must_beat_every_baseline(run):
    assert "beats them all in BLEU-1, BLEU-2 and BLEU-4" in claims(run)["tiny beats the baselines."]
    rewrite(run, "constant", lambda row: " ".join(sorted(row.reference.split())))
    assert "loses to constant in BLEU-1" in claims(run)["tiny beats the baselines in only some scores."]
    rewrite(run, "constant", lambda row: row.prediction)
    assert (
        "cannot be told from constant in BLEU-1, BLEU-2 and"
        in claims(run)["tiny does not beat the baselines."]
    )


def test_another_model_is_judged_with_a_word_on_seeds(run, tmp_path):
    better = made_up_run(tmp_path / "better", {"model.name": "hdld"}, quality=0.85, dialogues=45)
    assert "Another training seed" in claims(run, better)["hdld scores above tiny."]
    assert "tiny scores below hdld." in claims(better, run)


def test_a_few_dialogues_give_no_verdict(tmp_path):
    assert list(claims(made_up_run(tmp_path))) == ["Too few test dialogues are clean to compare the systems."]


@pytest.mark.parametrize(
    ("low", "claim"), [(1.1, "tiny uses its context."), (0.99, "tiny shows no use of its context.")]
)
def test_the_terminal_opens_with_the_findings(run, low, claim):
    context = {
        "n": 9,
        "subset": "clean",
        "perplexity": 20,
        "shuffled_perplexity": 24,
        "ratio_interval": [low, 1.3],
    }
    write_json(run.metrics, read_json(run.metrics) | {"context": {"en-en": context}})
    output = io.StringIO()
    print_summary(run, Console(file=output, width=80))
    for text in (output.getvalue(), command_output(compare, run.path)):
        assert " ".join(text.split()).startswith("demo en-en tiny beats the baselines.") and claim in text
