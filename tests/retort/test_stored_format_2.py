"""The stored runs of format 2, which are never written again."""

import json
import shutil
import sys

import pytest

from retort.commands.measure import measure
from retort.launch.planning import training_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from tests.retort.made_up_runs import command_output, compared, scores_of_replies
from tests.retort.real_runs import ROOT, contexts, curves, eval_here, replies, run_here

pytestmark = pytest.mark.usefixtures("without_report")

STORED = ROOT / "tests" / "retort" / "format_2"


@pytest.fixture
def ideas(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield STORED / "ideas"
    for module in (STORED / "ideas").glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize(
    ("name", "last"), [("latent", "knn+fresh"), pytest.param("causal_lora", "knn", marks=pytest.mark.release)]
)
def test_a_stored_run_gives_its_replies_again(ideas, tmp_path, name, last):
    stored = RunFolder(STORED / name)
    again = eval_here(stored.path, tmp_path / "again", config_dir=ideas)
    assert all(replies(again, system) == replies(stored, system) for system in ("model", "knn", last))
    assert TrainedRun(stored.path, config_dir=ideas).reply(contexts(stored)) == replies(stored, last)
    assert compared(stored.path) == scores_of_replies(again.path)


def test_an_unfinished_run_goes_on_through_its_phases(ideas, tmp_path):
    path = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    run = run_here(training_job({"resume": "true", "run_dir": str(path)}, "", ideas, None))
    expected = map(json.loads, (STORED / "unfinished_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(run), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)


@pytest.mark.release
def test_the_stored_judge_gives_the_imported_run_its_scores_again(tmp_path):
    path = shutil.copytree(STORED / "imported", tmp_path / "run")
    command_output(measure, path, "metrics=coherence", f"metrics.coherence.judge={STORED / 'judge'}")
    stored, again = (
        {key: float(line["score"]) for key, line in compared(own).items()}
        for own in (STORED / "imported", path)
    )
    assert again == pytest.approx(stored, abs=1e-3) and ("en-en", "all", "replies", "coherence") in stored


def test_the_imported_run_has_no_model_and_is_known_by_its_file():
    run, saved = open_run(STORED / "imported"), json.loads((STORED / "imported" / "run.json").read_text())
    assert not run.has_model and run.seed == run.values["model"]["hash"] == saved["imported"]["hash"]
