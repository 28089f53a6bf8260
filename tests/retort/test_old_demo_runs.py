"""A run of release 0.4.0's demo corpus, which is no longer shipped, goes on from the copy that it stored."""

import json
import shutil

import pytest

from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort_core.errors import UserError
from tests.retort.made_up_runs import compared
from tests.retort.real_runs import ROOT, contexts, curves, eval_here, replies, resume_here

pytestmark = pytest.mark.usefixtures("without_report")

STORED = ROOT / "tests" / "retort" / "format_4"


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    path = shutil.copytree(STORED / "old_demo", tmp_path_factory.mktemp("old_demo") / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return resume_here(RunFolder(path))


def test_an_unfinished_run_resumes_with_its_own_data_and_settings(resumed):
    expected = map(json.loads, (STORED / "old_demo_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(resumed), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    stored = open_run(STORED / "old_demo").stored_corpus.splits["test"]
    assert contexts(resumed)[0] == [stored[0].utterances["en"][0]]


def test_a_finished_run_is_tested_again_on_its_own_data(resumed, tmp_path):
    again = eval_here(resumed.path, tmp_path / "again", "decode.batch_size=1")
    assert not again.predictions("model").samefile(resumed.predictions("model"))
    assert contexts(again) == contexts(resumed) and replies(again) == replies(resumed)


def test_runs_of_the_old_and_the_new_demo_are_not_compared(resumed, shared_run):
    new = shared_run("data.limit=4", "knn=none")
    with pytest.raises(UserError, match="hold different en-en test examples"):
        compared(resumed.path, new.path)
