"""After a failure, the message names the cause and the same command works once the cause is gone."""

import json
import os
import shutil

import psutil
import pytest
import torch
import yaml

from lightning_modules.seq2seq import Seq2Seq
from retort.commands.compare import compare
from retort.commands.exporting import export_run
from retort.launch.locking import undo_claim
from retort.pipeline.stages.test import Test
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval import datastore
from tests.processes import Process
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import (
    RELEASED,
    SMALL,
    copy_of,
    curves,
    eval_here,
    replies,
    resume_here,
    run_here,
    small_job,
    train_here,
)

pytestmark = pytest.mark.usefixtures("without_report")

SETTINGS = [
    *("data.limit=4", "knn.index=IVF4,Flat", "knn.weight=0.5"),
    *("trainer.max_steps=8", "trainer.log_every_n_steps=4"),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("finished"), *SETTINGS)


@pytest.fixture
def run(finished, tmp_path):
    return copy_of(finished, tmp_path / "run")


def refuse(*_):
    raise UserError("The disk is full.")


def test_a_resume_that_fails_after_a_stage_takes_its_own_retry(tmp_path, monkeypatch):
    run = train_here(tmp_path, "data.limit=3", "knn=none")
    adding_knn = ["data.limit=3", "resume=true", "knn=tuned", "knn.key_layer=feed_forward"]
    job = small_job(run.path, *adding_knn)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk"):
        patch.setattr(Test, "run", refuse)
        run_here(job)
    undo_claim(job, run)
    assert len(replies(run_here(small_job(run.path, *adding_knn)), "knn")) == len(replies(run))


@pytest.mark.release
def test_a_failed_eval_takes_a_retry_and_a_finished_one_does_not(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk"):
        patch.setattr(Test, "run", refuse)
        eval_here(finished.path, tmp_path, "knn.index=HNSW8")
    again = eval_here(finished.path, tmp_path, "knn.index=HNSW8")
    assert replies(again, "knn")
    assert read_json(again.datastore("en") / "manifest.json")["index"]["factory"] == "HNSW8"
    with pytest.raises(UserError, match="already holds a run"):
        eval_here(finished.path, tmp_path, "knn.index=HNSW8")


def test_a_checkpoint_that_is_tested_twice_is_one_seed(finished, run):
    rows = [json.loads(line) for line in run.predictions("model").read_text().splitlines()]
    rows[0]["prediction"] += " rounding"
    run.predictions("model").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.rmtree(run.scores)  # so that the records are made again from the edited files
    assert "2 runs" not in command_output(compare, finished.path, run.path)
    run.best_checkpoint.write_bytes(b"other weights")
    assert "2 runs" in command_output(compare, finished.path, run.path)


@pytest.mark.parametrize("name", ["keys.bin", "tokens.bin", "index.faiss"])
def test_damage_that_keeps_a_files_size_is_named(run, name):
    path = run.datastores / "en" / name
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        TrainedRun(run.path).reply([["Hi"]])


def test_a_large_file_is_read_again_only_once_it_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(datastore, "LARGE_BYTES", 4)
    path = tmp_path / "keys.bin"
    path.write_bytes(b"sound")
    recorded = datastore.checksum(path)
    assert datastore.is_intact(path, recorded | {"crc32": 0})
    os.utime(path, ns=(0, 0))
    assert datastore.is_intact(path, recorded) and not datastore.is_intact(path, recorded | {"crc32": 0})


def test_an_export_that_runs_out_of_room_says_so_and_can_be_repeated(finished, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match="File too large"):
            export_run(finished.path, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    export_run(finished.path, tmp_path / "model")
    assert (tmp_path / "model" / "model.safetensors").stat().st_size > 20_000


def test_a_damaged_record_or_config_is_named(run):
    whole = run.config.read_text()
    run.config.write_text(whole[: whole.index("knn:")])
    with pytest.raises(UserError, match=r"config\.yaml is truncated"):
        resume_here(run)
    run.config.write_text(whole)
    run.record.write_text('{"format": 1}')
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        resume_here(run)


def test_a_resume_writes_a_deleted_report_again(run, monkeypatch):
    monkeypatch.undo()
    run.report.unlink()
    assert resume_here(run).report.exists()


def test_memory_that_runs_out_names_a_setting_and_loses_no_step(finished, tmp_path, monkeypatch):
    loss_terms = Seq2Seq.loss_terms

    def overflow(self, batch):
        if self.training and self.global_step == 6:
            raise torch.OutOfMemoryError
        return loss_terms(self, batch)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"data\.device_tokens=\d+.*resume"):
        patch.setattr(Seq2Seq, "loss_terms", overflow)
        train_here(tmp_path, *SETTINGS)
    run = RunFolder(tmp_path)
    assert torch.load(run.last_checkpoint, weights_only=True)["global_step"] == 6
    # The stop fell between two points of the curve, whose running means must survive it.
    assert curves(resume_here(run)) == curves(finished)


@pytest.mark.release
def test_k_is_capped_at_the_store(finished, tmp_path):
    entries = read_json(finished.datastores / "en" / "manifest.json")["entries"]
    capped, whole = (
        replies(
            eval_here(
                finished.path, tmp_path / str(k), f"knn.k={k}", "knn.index=exact", "knn.temperature=10"
            ),
            "knn",
        )
        for k in (10**9, entries)
    )
    assert capped == whole


def test_a_first_release_run_resumes_on_the_examples_that_it_stored(tmp_path, caplog):
    run = RunFolder(shutil.copytree(RELEASED / "tuned", tmp_path / "run"))
    before = replies(run)
    caplog.set_level("INFO")
    config = yaml.safe_load(run.config.read_text())
    config["data"] |= {"reader": "datamodules.corpora.custom.read", "root": str(tmp_path / "refused.csv")}
    (tmp_path / "refused.csv").write_text("no,dialogue\n")
    run.config.write_text(yaml.safe_dump(config))
    run.update_record(stages={name: {} for name in ("prepare", "datastore", "index", "tune")})
    shutil.rmtree(run.predictions("model").parent)
    assert replies(resume_here(run)) == before and "continues with that cached result" in caplog.text


@pytest.mark.release
def test_a_killed_rank_ends_the_run_with_the_way_on(tmp_path):
    settings = ["trainer=ddp_cpu", "trainer.max_steps=100000", f"run_dir={tmp_path}"]
    with Process("retort", "train", *SMALL, *settings) as job:
        job.wait_until(RunFolder(tmp_path).curves.exists)
        (first_rank,) = psutil.Process(job.pid).children()
        (second_rank,) = first_rank.children()
        second_rank.kill()
        assert job.wait().returncode and "resume=true" in job.output and "Traceback" not in job.output
