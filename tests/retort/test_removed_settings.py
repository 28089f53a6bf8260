"""Runs whose saved configs hold `data.rigid_cuts` or `data.persona_key`."""

import json

import pytest
import yaml

from lightning_modules.seq2seq import Seq2Seq
from retort.experiment import build
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort_core.errors import UserError
from tests.retort.made_up_runs import compared
from tests.retort.real_runs import ROOT, copy_of, eval_here, resume_here

pytestmark = pytest.mark.usefixtures("without_report")


def stored_run(name, folder, **data):
    run = copy_of(RunFolder(ROOT / "tests" / "retort" / "format_5" / name), folder)
    saved = yaml.safe_load(run.config.read_text())
    saved["data"] |= data
    run.config.write_text(yaml.safe_dump(saved, sort_keys=False))
    stages = run.read_record()["stages"]
    stages["prepare"]["settings"] |= {f"data.{key}": json.dumps(value) for key, value in data.items()}
    run.update_record(stages=stages)
    return run


@pytest.mark.parametrize("rigid_cuts", [True, False])
def test_an_unfinished_run_keeps_its_cuts_through_every_resume(tmp_path, monkeypatch, rigid_cuts):
    run = stored_run("unfinished", tmp_path / "run", rigid_cuts=rigid_cuts, utterance_tokens=2)
    ends_with_eos = []

    def stop_before_the_step(self, step, _):
        targets = [ids for batch in step.batches for ids in batch.forward.target.rows()]
        ends_with_eos.append({ids[-1] == self.backbone.layout.eos for ids in targets})
        raise ConnectionError

    monkeypatch.setattr(Seq2Seq, "on_train_batch_start", stop_before_the_step)
    for _ in range(2):  # the first resume rewrites the config without the setting
        with pytest.raises(ConnectionError):
            resume_here(run)
    assert ends_with_eos == [{rigid_cuts}] * 2
    assert "rigid_cuts" not in run.config.read_text()


def test_an_eval_inherits_the_cuts_and_the_datastore(tmp_path):
    run = stored_run("finished", tmp_path / "run", rigid_cuts=True)
    again = eval_here(run.path, tmp_path / "again")
    assert open_run(again.path).tokenizer.layout.legacy_truncation
    assert again.tuning("en").samefile(run.tuning("en"))


def test_runs_with_and_without_the_old_cuts_are_not_seeds_of_one_method(tmp_path):
    runs = [stored_run("finished", tmp_path / str(cuts), rigid_cuts=cuts).path for cuts in (True, False)]
    labels = {system for _, _, system, _ in compared(*runs)}
    assert {"tiny", "tiny fixed_cuts=true"} <= labels


def test_a_run_with_a_persona_key_resumes_from_its_stored_corpus(tmp_path):
    """Today's reader would put the `system` text before the persona, and so give another corpus."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "chats").mkdir()
    for split in ("train", "valid", "test"):
        record = {"system": "Be brief.", "about": "I row.", "messages": messages}
        (tmp_path / "chats" / f"{split}.jsonl").write_text(json.dumps(record))
    run = stored_run("unfinished", tmp_path / "run", persona_key="about", root=str(tmp_path / "chats"))
    before = open_run(run.path).corpus.splits
    resumed = open_run(resume_here(run).path)
    assert "fit" in resumed.stages and resumed.corpus.splits == before
    assert resumed.values["data"]["grounding_key"] == "about" and "persona_key" not in resumed.values["data"]


@pytest.mark.parametrize("key", ["data.rigid_cuts", "data.persona_key"])
def test_a_new_run_cannot_set_them(key):
    with pytest.raises(UserError, match=key):
        build("data=custom", f"{key}=true")
