"""The stored runs of format 4, which are never written again."""

import json
import shutil
import sys

import pytest

from evaluation.judge.judge import Judge
from retort.run.folder import RunFolder
from retort_core.files import read_json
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
    # The stored run has no perplexities, and still shares its rows with the new one.
    assert "perplexity" in {metric for *_, metric in compared(again.path)}
    assert scores_of_replies(again.path) == scores_of_replies(run.path, again.path) == compared(run.path)


def test_a_run_with_learned_keys_and_exemplars_gives_its_replies_and_perplexities_again(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "retrieving", tmp_path / "run"))
    again = eval_here(run.path, tmp_path / "again", "decode.batch_size=1")
    assert again.tuning("en").samefile(run.tuning("en"))
    systems = ("model", "knn", "model+exemplars", "knn+exemplars")
    ours, theirs = (
        [read_json(one.metrics)["systems"][system]["en-en"]["all"]["perplexity"] for system in systems]
        for one in (again, run)
    )
    assert ours == pytest.approx(theirs, rel=1e-4) and len(set(theirs)) == 4
    for system in systems:
        assert not again.predictions(system).samefile(run.predictions(system))
        assert replies(again, system) == replies(run, system) and all(replies(run, system))


@pytest.mark.release
def test_an_unfinished_run_goes_on(tmp_path):
    run = resume_here(RunFolder(shutil.copytree(STORED / "unfinished", tmp_path / "run")))
    expected = map(json.loads, (STORED / "unfinished_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(run), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)


def test_a_judge_with_a_language_model_gives_its_scores_again():
    (judge, _), stored = Judge.open(STORED / "judge"), read_json(STORED / "judge_scores.json")
    assert judge.scores(stored["contexts"], stored["replies"]) == pytest.approx(stored["scores"], abs=1e-3)


@pytest.mark.parametrize(("fault", "reused"), [("gpu", []), ("bfloat16", ["keys.bin"])])
def test_a_datastore_that_a_fixed_fault_may_have_affected_is_built_again(tmp_path, fault, reused):
    run = RunFolder(shutil.copytree(STORED / "retrieving", tmp_path / "run"))
    if fault == "gpu":
        run.record.write_text(run.record.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    else:
        run.update_record(precision="bf16-mixed")
    again = eval_here(run.path, tmp_path / "again", "exemplars=none", "decode.max_tokens=2")
    old, new = run.datastore("en"), again.datastore("en")
    assert [name for name in ("keys.bin", "tuning.json") if (new / name).samefile(old / name)] == reused
