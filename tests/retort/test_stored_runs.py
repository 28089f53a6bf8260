"""Runs that a release wrote must open in every later one, so the stored folders are never written again."""

import shutil
from dataclasses import replace
from importlib import import_module

import pytest

from retort.commands.compare import compare
from retort.launch.planning import evaluation_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.moved_classes import with_current_names
from tests.retort.made_up_runs import command_output, compared, scores_of_replies
from tests.retort.real_runs import ROOT, eval_here, resume_here


@pytest.fixture(params=["tuned", "hdld_adaptive"])
def stored(request):
    return RunFolder(ROOT / "tests" / "retort" / "format_1" / request.param)


def assert_same_replies(one, other):
    for system in ("model", "knn"):
        ours, theirs = (open_run(run.path).predictions(system) for run in (one, other))
        assert ours == [replace(row, evidence={}) for row in theirs]  # which the first release did not keep


def test_a_stored_run_gives_its_replies_again(stored, tmp_path, without_report):
    assert_same_replies(stored, eval_here(stored.path, tmp_path / "again"))


def test_a_stored_run_resumes_from_its_last_checkpoint(stored, tmp_path, without_report):
    again = RunFolder(shutil.copytree(stored.path, tmp_path / "again"))
    again.update_record(stages={name: {} for name in ("prepare", "datastore", "index", "tune")})
    shutil.rmtree(again.predictions("model").parent)
    resume_here(again)
    assert_same_replies(stored, again)


def test_a_stored_run_explains_a_reply_and_is_reported(stored, tmp_path):
    tokens = TrainedRun(stored.path, device="cpu").explain(["Hello!"]).tokens
    assert any(origin.response for token in tokens for origin in token.origins)
    assert "+ knn" in command_output(compare, stored.path, "--html", tmp_path / "report.html")
    assert "shuffled" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "name",
    [
        *(f"datamodules.corpora.{name}.read" for name in ("demo", "custom", "opensubtitles")),
        *(f"datamodules.corpora.{name}.read" for name in ("dailydialog", "xdailydialog")),
        *("lightning_modules.seq2seq.Seq2Seq", "lightning_modules.adalabel.AdaLabel"),
        "lightning_modules.hdld.module.Hdld",
    ],
)
def test_the_names_that_saved_configs_hold_still_import(name):
    module, _, attribute = with_current_names(name).rpartition(".")
    assert callable(getattr(import_module(module), attribute))


def test_a_newer_run_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        evaluation_job(tmp_path, {}, "")


def test_a_first_release_run_compares_as_if_it_had_been_tested_today(stored, tmp_path, without_report):
    before = {path: path.read_bytes() for path in stored.path.rglob("*") if path.is_file()}
    today = eval_here(stored.path, tmp_path / "today")
    assert (
        compared(stored.path) == scores_of_replies(today.path) == scores_of_replies(stored.path, today.path)
    )
    assert {"constant"} < {system for _, _, system, _ in compared(stored.path)}
    assert before == {path: path.read_bytes() for path in stored.path.rglob("*") if path.is_file()}


def test_a_resume_never_puts_new_scores_beside_the_first_releases(stored, tmp_path, without_report):
    run = RunFolder(shutil.copytree(stored.path, tmp_path / "run"))
    run.update_record(stages={name: {} for name in run.read_record()["stages"] if name != "test knn"})
    resumed, today = (
        read_json(own.metrics) for own in (resume_here(run), eval_here(stored.path, tmp_path / "today"))
    )
    assert (resumed["signature"], resumed["systems"]) == (today["signature"], today["systems"])
