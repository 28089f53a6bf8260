"""The stored runs and kept scores of formats 5 and 6, which are never written again."""

import csv
import shutil

import pytest

from retort.commands.study import study
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, curves, eval_here, resume_here

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.fixture(params=["format_5", "format_6"])
def stored(request):
    return ROOT / "tests" / "retort" / request.param


def scores(run):
    return {cell: float(line["score"]) for cell, line in compared(run.path).items()}


def test_a_run_with_groups_and_grounding_gives_its_predictions_and_scores_again(stored, tmp_path):
    run = RunFolder(shutil.copytree(stored / "finished", tmp_path / "run"))
    # Another batch size has every system tested again.
    again = eval_here(run.path, tmp_path / "again", "decode.batch_size=1")
    assert again.tuning("en").samefile(run.tuning("en"))
    for system in ("model", "knn"):
        assert not again.predictions(system).samefile(run.predictions(system))
        ours, theirs = (
            [(row.prediction, row.messages, row.group) for row in open_run(one.path).predictions(system)]
            for one in (again, run)
        )
        assert ours == theirs
        assert all(reply and messages[0]["role"] == "system" and group for reply, messages, group in theirs)
    assert scores(again) == pytest.approx(scores(run), rel=1e-4)
    assert {"f1_gain", "bits_per_byte"} <= {metric for *_, metric in scores(run)}


def test_an_unfinished_run_goes_on(stored, tmp_path):
    run = resume_here(RunFolder(shutil.copytree(stored / "unfinished", tmp_path / "run")))
    for ours, theirs in zip(curves(run), curves(RunFolder(stored / "finished")), strict=True):
        losses = {name: value for name, value in theirs.items() if "loss" in name or "perplexity" in name}
        assert losses and {name: ours[name] for name in losses} == pytest.approx(losses, rel=1e-3)


def test_kept_scores_give_their_gaps_again_without_runs_or_corpus(stored, tmp_path):
    out = tmp_path / "study"
    shutil.copytree(stored / "study" / "scores", out / "scores")
    command_output(study, stored / "study" / "study.yaml", "--out", out, "--report")

    def figures(folder):
        claims = csv.DictReader((folder / "claims.csv").read_text().splitlines())
        return [float(claim[name]) for claim in claims for name in ("gap", "low", "high", "p")]

    assert len(figures(out)) == 8 and figures(out) == pytest.approx(figures(stored / "study"))


def test_a_newer_setting_does_not_distinguish_a_stored_run_from_one_with_its_default(stored):
    run = open_run(stored / "finished")
    earlier = Fingerprint.recorded(run.record, "fit")
    today = Fingerprint.of(run.values, earlier.reads)
    assert today.method_settings().keys() <= earlier.method_settings().keys()
    assert earlier.method_settings()["optim.algorithm"] == "adamw"
