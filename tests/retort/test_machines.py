"""Precisions, launchers and installs that differ from the tests' own."""

import os
import socket
import sys

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from conf.schema import TrainerSettings
from datamodules.prefetch import built_ahead
from retort.config.composition import compose_config
from retort.environment import set_library_defaults
from retort.experiment import build
from retort.pipeline.cluster import external_launcher
from retort.pipeline.devices import require_working
from retort.pipeline.trainers import make_trainer
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval import indexing
from retrieval.settings import KnnSettings
from tests.marks import for_release
from tests.processes import Process
from tests.retort.real_runs import SMALL, contexts, replies, resume_here, train_here


def test_a_whole_run_in_bf16_keeps_that_precision_in_a_resume_and_in_chat(tmp_path, monkeypatch):
    settings = ["model=hdld", "data.labels=false", "data.limit=4", "knn.weight=0.5", "decode.beams=2"]
    run = train_here(tmp_path, *settings, "trainer.precision=bf16-mixed")
    run.report.unlink()
    run.config.write_text(run.config.read_text().replace("bf16-mixed", "auto"))  # as a GPU's run has it
    run.record.write_text(run.record.read_text().replace('\\"bf16-mixed', '\\"auto'))
    resume_here(run)
    assert run.read_record()["precision"] == "bf16-mixed" and run.report.exists()
    types, linear = set(), torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda *own: types.add((out := linear(*own)).dtype) or out
    )
    assert TrainedRun(tmp_path).reply(contexts(run)) == replies(run, "knn")
    assert types == {torch.bfloat16}


def test_any_model_turns_cudnns_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    build(*SMALL)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA fails")
def test_a_gpu_that_torch_cannot_use_names_the_driver():
    with pytest.raises(UserError, match=r"cannot compute on cuda.*driver 580"):
        require_working(torch.device("cuda"))


@pytest.mark.parametrize(
    ("devices", "strategy", "expected", "ids"),
    [
        ("1", "auto", SingleDeviceStrategy, [0]),
        ("[2]", "auto", SingleDeviceStrategy, [2]),
        ("[2]", "ddp", DDPStrategy, [2]),
        ("[0,2]", "auto", DDPStrategy, [0, 2]),
        ("auto", "auto", DDPStrategy, [0, 1, 2, 3]),
    ],
)
def test_one_gpu_starts_no_ddp_unless_asked(monkeypatch, devices, strategy, expected, ids):
    for package in ("fabric", "pytorch"):  # Lightning then builds a Trainer for a machine with four GPUs
        monkeypatch.setattr(f"lightning.{package}.accelerators.cuda.num_cuda_devices", lambda: 4)
    settings = TrainerSettings(accelerator="cuda", devices=devices, strategy=strategy, precision="32-true")
    trainer = make_trainer(settings, "", [])
    assert type(trainer.strategy) is expected and trainer.device_ids == ids


def test_batches_are_built_one_ahead_and_in_order():
    built = []
    batches = built_ahead((built.append(number) or number for number in range(5)), torch.device("meta"))
    assert next(batches) == 0
    batches.close()  # which waits for the thread
    assert built == [0, 1] and list(built_ahead(iter(range(5)), torch.device("meta"))) == [0, 1, 2, 3, 4]


def slurm(rank, name="train.sh"):
    counts = dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"], "2")
    places = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank))
    return counts | places | {"SLURM_NODEID": "0", "SLURM_JOB_NAME": name, "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(("name", "launcher"), [("train.sh", "srun"), ("bash", None), ("interactive", None)])
def test_an_interactive_slurm_shell_waits_for_no_peer(monkeypatch, name, launcher):
    for key, value in slurm(0, name).items():
        monkeypatch.setenv(key, value)
    assert external_launcher() == launcher


@pytest.mark.release
def test_two_tasks_of_srun_make_one_run(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = {"MASTER_PORT": str(probe.getsockname()[1])}
    words = ["retort", "train", *SMALL, "data.limit=3", "knn=none", "trainer=ddp_cpu", f"run_dir={tmp_path}"]
    with (
        Process(*words, env=os.environ | slurm(0) | port) as first,
        Process(*words, env=os.environ | slurm(1) | port) as second,
    ):
        assert (first.wait().returncode, second.wait().returncode) == (0, 0), first.output + second.output
    assert RunFolder(tmp_path).report.exists()


@pytest.mark.parametrize("lack", ["faiss", *for_release("linux")])
def test_without_linux_or_faiss_the_default_search_is_exact(tmp_path, monkeypatch, without_report, lack):
    if lack == "linux":
        monkeypatch.setattr(indexing, "sys", type("Other", (), {"platform": "darwin"}))
    else:
        monkeypatch.setitem(sys.modules, "faiss", None)
        with pytest.raises(UserError, match="pip install faiss-cpu"):
            indexing.check_index(KnnSettings(index="IVF4,Flat"), torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "retrieval.faiss_index", None)
    run = train_here(tmp_path, "data.limit=3")
    assert read_json(run.datastores / "en" / "manifest.json")["index"]["factory"] == "exact"


def test_library_defaults_give_way_to_the_users_own(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    set_library_defaults()
    assert os.environ.keys() == {"GOMP_SPINCOUNT", "DISABLE_SAFETENSORS_CONVERSION"}
    own = {"OMP_WAIT_POLICY": "active", "DISABLE_SAFETENSORS_CONVERSION": "false"}
    monkeypatch.setattr(os, "environ", dict(own))
    set_library_defaults()
    assert os.environ == own


def test_a_sweeps_whole_number_is_one():
    assert repr(compose_config({"optim.warmup_steps": "200.0"})["optim"]["warmup_steps"]) == "200"
    with pytest.raises(UserError, match=r"optim\.warmup_steps"):
        compose_config({"optim.warmup_steps": "200.5"})
