"""Runs that a release wrote must open in every later one, so the stored folders are never written again."""

import shutil
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import pytest

from datamodules.audit.audited import AuditedCorpus
from retort.commands.compare import compare
from retort.launch.planning import evaluation_job
from retort.run.folder import RUN_FORMAT, RunFolder
from retort.run.migrations import upgrade
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.moved_classes import with_current_names
from tests.marks import for_release
from tests.retort.made_up_runs import command_output, compared, scores_of_replies
from tests.retort.real_runs import RELEASED, ROOT, copy_of, eval_here, resume_here

FORMATS = ROOT / "tests" / "retort"
FINISHED = sorted(path.parent for path in FORMATS.glob("format_*/*/metrics.json"))


def file_contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shared_eval(shared_folder, stored, *settings, config_dir=None):
    """Return an eval of a stored run, which all tests share. It must leave the stored run as it was."""

    def fill(folder):
        before = file_contents(stored.path)
        with patch("retort.pipeline.stages.report.write_run_report"):
            eval_here(stored.path, folder, *settings, config_dir=config_dir)
        assert file_contents(stored.path) == before

    return RunFolder(shared_folder("-".join([*stored.path.parts[-2:], *settings]), fill))


@pytest.fixture(params=["tuned", *for_release("hdld_adaptive")])
def stored(request):
    return RunFolder(RELEASED / request.param)


@pytest.fixture
def today(shared_folder, stored):
    return shared_eval(shared_folder, stored)


def assert_same_replies(one, other):
    for system in ("model", "knn"):
        ours, theirs = (open_run(run.path).predictions(system) for run in (one, other))
        assert ours == [replace(row, evidence={}) for row in theirs]  # which the first release did not keep


def test_a_stored_run_gives_its_replies_again(stored, today):
    assert_same_replies(stored, today)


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


def test_a_first_release_run_compares_as_if_it_had_been_tested_today(stored, today):
    before, lines = file_contents(stored.path), compared(stored.path)
    assert lines == scores_of_replies(today.path) == scores_of_replies(stored.path, today.path)
    assert {"constant"} < {system for _, _, system, _ in lines}
    assert file_contents(stored.path) == before


def test_a_resume_never_puts_new_scores_beside_the_first_releases(stored, today, tmp_path, without_report):
    run = copy_of(stored, tmp_path / "run")
    run.update_record(stages={name: {} for name in run.read_record()["stages"] if name != "test knn"})
    resumed, expected = read_json(resume_here(run).metrics), read_json(today.metrics)
    assert (resumed["signature"], resumed["systems"]) == (expected["signature"], expected["systems"])


@pytest.mark.parametrize("path", FINISHED, ids=lambda path: "/".join(path.parts[-2:]))
def test_opening_writes_nothing_and_an_upgrade_stores_what_opening_gave(path, tmp_path):
    folder = copy_of(RunFolder(path), tmp_path / "run")
    before, old = file_contents(folder.path), open_run(folder.path)
    expected = old.values, old.seed, old.corpus.leaked, old.scores(), old.predictions("model")
    assert file_contents(folder.path) == before
    upgrade(old)
    new = open_run(folder.path)
    assert folder.read_record()["format"] == RUN_FORMAT
    assert (new.values, new.seed, new.corpus.leaked, new.scores(), new.predictions("model")) == expected


def test_a_run_with_todays_audit_opens_and_gives_its_scores_without_reading_its_corpus(small_run):
    for path in (small_run.path, FORMATS / "format_5" / "finished"):
        with patch.object(AuditedCorpus, "load", side_effect=AssertionError):
            assert open_run(path).scores()["systems"] == read_json(path / "metrics.json")["systems"]
