"""The stored runs of format 3, which are never written again."""

import json
import shutil

import pytest
import yaml

from datamodules.audit.audited import AuditedCorpus
from retort.launch.planning import training_job
from retort.run.folder import RunFolder
from retort.run.migrations import upgrade
from retort.run.opening import open_run
from tests.retort.made_up_runs import compared, scores_of_replies
from tests.retort.real_runs import ROOT, curves, eval_here, replies, resume_here

pytestmark = pytest.mark.usefixtures("without_report")

STORED = ROOT / "tests" / "retort" / "format_3"


def with_its_unknown_token(path):
    """Copy the run `further`, and restore the unknown token that its release deleted from one sample."""
    stored = RunFolder(shutil.copytree(STORED / "further", path))
    for system in ("model", "knn"):
        text = stored.predictions(system).read_text()
        stored.predictions(system).write_text(
            text.replace('"\ufffd t\ufffd\ufffd', '"\ufffd t\ufffd\ufffd <unk> ')
        )
    return stored


def test_a_run_that_was_trained_further_gives_its_samples_again_and_knows_its_parents_data(tmp_path):
    stored = with_its_unknown_token(tmp_path / "run")
    again = eval_here(stored.path, tmp_path / "again")
    assert all(replies(again, system) == replies(stored, system) for system in ("model", "knn"))
    assert compared(stored.path) == scores_of_replies(again.path)
    assert len(AuditedCorpus.load(again.corpus).earlier) == 3
    assert again.tuning("en").samefile(stored.tuning("en"))


@pytest.mark.release
def test_an_unfinished_run_goes_on(tmp_path):
    run = resume_here(RunFolder(shutil.copytree(STORED / "unfinished", tmp_path / "run")))
    expected = map(json.loads, (STORED / "unfinished_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(run), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)


def test_a_nexus_run_from_before_its_weights_resumes_with_the_loss_that_it_began_with(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "unfinished", tmp_path / "run"))
    earlier = {"state_weight": 1, "kl_weight": 1, "prior_share": 0, "code_trains_encoders": True}
    saved = yaml.safe_load(run.config.read_text())
    saved["model"] = {key: value for key, value in saved["model"].items() if key not in earlier}
    run.config.write_text(yaml.safe_dump(saved, sort_keys=False))
    model = training_job({"resume": "true", "run_dir": str(run.path)}, "", None, None).values["model"]
    assert {key: model[key] for key in earlier} == earlier


def test_a_resume_keeps_all_that_the_run_has_finished(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "further", tmp_path / "run"))
    upgrade(open_run(run.path))
    finished = run.read_record()["stages"]
    run.update_record(stages={name: entry | {"seconds": -1} for name, entry in finished.items()})
    stages = resume_here(run).read_record()["stages"]
    assert {name for name in stages if stages[name]["seconds"] >= 0} <= {
        *("lengths", "perplexity model", "perplexity knn", "evidence", "score", "report")
    }
    assert scores_of_replies(run.path) == compared(STORED / "further")


def test_the_command_that_began_a_run_resumes_it_although_its_groups_have_other_defaults_now(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "unfinished", tmp_path / "run"))
    plain = {"resume": "true", "run_dir": str(run.path)}
    repeated, expected = (
        training_job(words, "", None, None) for words in ({"data": "demo", "model": "nexus"} | plain, plain)
    )
    assert repeated.values == expected.values and open_run(run.path).tokenizer.layout.legacy_truncation
