"""The stored runs of format 4, which are never written again."""

import json
import shutil
import sys

import pytest

from retort.run.folder import RunFolder
from tests.retort.made_up_runs import compared, scores_of_replies
from tests.retort.real_runs import ROOT, curves, eval_here, replies, resume_here

pytestmark = pytest.mark.usefixtures("without_report")

STORED = ROOT / "tests" / "retort" / "format_4"


@pytest.fixture
def ideas(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield STORED / "ideas"
    sys.modules.pop("hint", None)


def test_a_run_with_a_users_system_gives_its_replies_again_from_its_stored_stages(ideas, tmp_path):
    run = RunFolder(shutil.copytree(STORED / "finished", tmp_path / "run"))
    # Another batch size has every system tested again.
    again = eval_here(run.path, tmp_path / "again", "decode.batch_size=1", config_dir=ideas)
    for system in ("model", "knn", "model+hint", "knn+hint"):
        assert not again.predictions(system).samefile(run.predictions(system))
        assert replies(again, system) == replies(run, system) and all(replies(run, system))
    assert again.result("phrasebook").samefile(run.result("phrasebook"))
    assert again.tuning("en").samefile(run.tuning("en"))
    assert scores_of_replies(again.path) == compared(run.path)


def test_an_unfinished_run_goes_on(tmp_path):
    run = resume_here(RunFolder(shutil.copytree(STORED / "unfinished", tmp_path / "run")))
    expected = map(json.loads, (STORED / "unfinished_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(run), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
