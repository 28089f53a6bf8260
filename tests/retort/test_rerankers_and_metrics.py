"""What the manual's examples leave out: a reranker that is tuned, and a metric with its own formula."""

import shutil

import pytest

from evaluation.predictions import read_predictions
from retort.commands.measure import measure
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import contexts, eval_here, replies, resume_here, train_here

pytestmark = pytest.mark.usefixtures("without_report")

RERANKER = ["rerank._target_=tests.retort.ideas.UsualLength", "rerank.name=usual", "rerank.candidates=3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    metric = "metrics.ratio._target_=tests.retort.ideas.LengthRatio"
    return train_here(
        tmp_path_factory.mktemp("run"),
        *RERANKER,
        metric,
        "data.labels=false",
        "decode=sample",
        "data.test_examples=12",
        "knn.tune_examples=8",
    )


def test_what_a_reranker_tuned_is_used_in_the_test_and_when_the_run_is_reopened(run, tmp_path):
    tuned = read_json(run.reranker_tuning("model+usual"))
    assert tuned["candidates"] == [3] * 6
    samples = TrainedRun(run.path, "knn=none", "rerank=none").candidates(contexts(run), 3)
    chosen = [
        min((own.text for own in found), key=lambda text: abs(len(text) - tuned["length"]))
        for found in samples
    ]
    assert chosen == replies(run, "model+usual")
    assert TrainedRun(run.path, "knn=none", config_dir=tmp_path).reply(contexts(run)) == chosen
    with pytest.raises(UserError, match="retort eval"):
        TrainedRun(run.path, "rerank.candidates=4", config_dir=tmp_path)


def test_an_eval_with_other_candidates_repeats_only_the_reranked_systems(run, tmp_path):
    again = eval_here(run.path, tmp_path / "again", "rerank.candidates=2", config_dir=tmp_path)
    assert again.predictions("knn").samefile(run.predictions("knn"))
    assert read_json(again.reranker_tuning("knn+usual"))["candidates"] == [2] * 6
    assert compared(again.path)["en-en", "all", "tiny + knn", "ratio"]["score"]


def test_a_measured_score_goes_with_the_replies_that_it_was_of(run, tmp_path):
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    command_output(measure, copy.path, "metrics.later._target_=tests.retort.ideas.LengthRatio")
    copy.predictions("copy").unlink()
    systems = read_json(resume_here(copy).metrics)["systems"]
    assert "later" in systems["model"]["en-en"]["all"] and "later" not in systems["copy"]["en-en"]["all"]
    assert "ratio" in systems["copy"]["en-en"]["all"]


def test_an_eval_can_leave_out_the_outside_code(run, tmp_path):
    with pytest.raises(UserError, match=r"rerank=none.*metrics=none"):
        eval_here(run.path, tmp_path / "refused")
    metrics = read_json(eval_here(run.path, tmp_path / "plain", "rerank=none", "metrics=none").metrics)
    assert "knn+usual" not in metrics["systems"] and "ratio" not in metrics["systems"]["knn"]["en-en"]["all"]


def test_a_metric_with_its_own_formula_gets_intervals_where_its_code_is_allowed(run, tmp_path):
    rows = read_predictions(run.predictions("copy"))
    expected = (sum(len(row.prediction) for row in rows) / sum(len(row.reference) for row in rows)) ** 0.5

    key = ("en-en", "all", "copy", "ratio")
    without, given = compared(run.path)[key], compared(run.path, "--config-dir", tmp_path)[key]
    assert float(without["score"]) == pytest.approx(expected) == float(given["score"]) and not without["low"]
    assert float(given["low"]) < expected < float(given["high"])
    assert "ratio" in run.report.read_text() and "knn+usual" in run.report.read_text()
