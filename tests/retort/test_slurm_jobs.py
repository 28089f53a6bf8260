"""Submitting, tracking and resubmitting a study's jobs. A shell command stands in for most jobs' work."""

import logging
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from evaluation.pretrained import load_pretrained
from retort.commands.study import study
from retort.launch import slurm_queue
from retort.launch.locking import locked
from retort.launch.queue import Queue
from retort.launch.slurm import job_parameters
from retort.studies import slurm
from retort.studies.runner import StudyRunner
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output
from tests.retort.slurm_cluster import simulated_cluster, slurm_cluster
from tests.retort.small_studies import study_file
from tests.retort.test_hub_models import NAME, hub  # noqa: F401 (a fixture)

FULL_QUEUE = """sbatch: error: QOSMaxSubmitJobPerUserLimit
sbatch: error: Batch job submission failed: Job violates accounting/QOS policy"""


@pytest.fixture(
    scope="module", params=[simulated_cluster, pytest.param(slurm_cluster, marks=pytest.mark.release)]
)
def cluster(request):
    with request.param():
        yield


class OneRunStudy:
    def __init__(self, folder):
        self.file, self.out = study_file(folder, rows={"Plain": {"knn": "none"}}, seeds=[0]), folder / "out"
        (self.run,) = StudyRunner(str(self.file), {}, self.out, None).runs
        self.run.begin()

    def submit_and_wait(self, setup, **options):
        """Return False if the wait was interrupted. The job's script runs `setup` first."""
        options = {"cpus_per_task": "1", "setup": setup} | options
        return slurm.run_on_slurm([[self.run]], options, self.out, None)

    def job_ids(self):
        return sorted(path.name.partition("_")[0] for path in self.out.glob("slurm/*_submitted.pkl"))


@pytest.fixture
def one_run(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(slurm_queue, "_POLL_SECONDS_RANGE", (0.1, 0.1))
    monkeypatch.setattr(logging.getLogger("retort"), "propagate", True)
    caplog.set_level("INFO", "retort")
    yield OneRunStudy(tmp_path)
    subprocess.run(["scancel", "--user=root"], check=True)


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Put shell code in front of a SLURM command, for features that need SLURM's accounting database."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def wrap_command(name, code):
        (folder / name).write_text(f'#!/bin/bash\n{code}\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)

    return wrap_command


def at_look(monkeypatch, number, action):
    """Call `action` when the command has looked at its jobs so many times."""
    looks = []

    def show(_):
        looks.append(None)
        if len(looks) == number:
            action()

    monkeypatch.setattr(slurm.Progress, "show", show)


def press_ctrl_c():
    raise KeyboardInterrupt


def test_a_job_inherits_sbatch_options_but_nothing_of_the_job_that_submits_it(one_run, tmp_path, monkeypatch):
    inherited = {"SLURM_CPU_BIND": "quiet,mask_cpu:0xF0", "SLURM_STEP_NUM_TASKS": "8"}
    for name, value in (inherited | {"SBATCH_ACCOUNT": "mine"}).items():
        monkeypatch.setenv(name, value)
    one_run.submit_and_wait(f"env | grep ^SLURM_ > {tmp_path / 'env'}; exit")
    variables = (tmp_path / "env").read_text().splitlines()
    assert not {line.partition("=")[0] for line in variables} & inherited.keys()
    assert {"SLURM_JOB_ACCOUNT=mine", f"SLURM_CONF={os.environ['SLURM_CONF']}"} <= set(variables)
    assert inherited.items() <= os.environ.items()


@pytest.mark.parametrize("disguise", ["job name", "filter", "hidden partition", "other cluster"])
def test_a_second_command_waits_for_a_live_job(one_run, monkeypatch, wrap, disguise):
    options = {"hold": "true"}
    if disguise == "job name":
        options["job_name"] = "mine"
    elif disguise == "filter":
        monkeypatch.setenv("SQUEUE_PARTITION", "another")
    elif disguise == "hidden partition":  # SLURM hides nothing from root, which runs this cluster
        wrap("squeue", '[[ " $* " == *" --all "* ]] || exit 0')
    else:
        options["clusters"] = "far"
        wrap("sbatch", 'sed -i /--clusters=far/d "$1"')
        wrap("squeue", '[[ ${!#} == --clusters=far ]] || exit 0; echo "CLUSTER: far"; set -- "${@:1:$#-1}"')
    for _ in range(2):
        at_look(monkeypatch, 3, press_ctrl_c)
        assert not one_run.submit_and_wait("exit", **options)
    assert len(one_run.job_ids()) == 1


@pytest.mark.parametrize(
    "row", [{"model": "gpt", "model.pretrained": NAME}, {"metrics": "bertscore"}], ids=["model", "metric"]
)
@pytest.mark.usefixtures("cluster", "hub")
def test_models_are_downloaded_before_jobs_are_submitted(tmp_path, monkeypatch, row):
    monkeypatch.setattr("evaluation.learned.bertscore.default_model", lambda _: NAME)
    file = study_file(tmp_path, rows={"Row": row | {"knn": "none"}}, seeds=[0])
    StudyRunner(str(file), {}, tmp_path / "out", None).check(on_slurm=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, tokenizer = load_pretrained(NAME)
    assert model(**tokenizer("Hello there", return_tensors="pt")).last_hidden_state.isfinite().all()


@pytest.mark.parametrize(
    "setup", ["echo Another job is running; exit 1", pytest.param("true", marks=pytest.mark.release)]
)
def test_a_failed_job_exits_with_an_error_and_its_log_is_quoted(one_run, caplog, setup):
    options = ["--slurm", "slurm.cpus_per_task=1", f"slurm.setup={setup}"]
    with locked(one_run.run.folder):
        command_output(study, one_run.file, "--out", one_run.out, *options, exit_code=1)
    (job,) = one_run.job_ids()
    assert f"{job} FAILED" in subprocess.getoutput("squeue --noheader --states=all --format='%i %T'").split(
        "\n"
    )
    assert "Another job is running" in caplog.text and "did not finish" in caplog.text
    assert not one_run.run.folder.logs.exists() and str(one_run.run.folder.logs) not in caplog.text


def save_checkpoint_once(run):
    checkpoint = run.folder.last_checkpoint
    return f"mkdir -p {checkpoint.parent}; test -e {checkpoint} || touch {checkpoint}"


def test_a_killed_job_is_submitted_again_for_as_long_as_it_makes_progress(one_run):
    assert one_run.submit_and_wait(f"{save_checkpoint_once(one_run.run)}; kill -9 $$")
    assert len(one_run.job_ids()) == 2


def test_a_cancelled_job_stays_cancelled(one_run):
    assert one_run.submit_and_wait(f"{save_checkpoint_once(one_run.run)}; scancel $SLURM_JOB_ID; sleep 60")
    assert len(one_run.job_ids()) == 1 and one_run.run.folder.last_checkpoint.exists()


def test_a_full_queue_is_waited_for(one_run, tmp_path, monkeypatch, wrap):
    (is_full := tmp_path / "full").touch()
    wrap("sbatch", f"if test -e {is_full}; then echo '{FULL_QUEUE}' >&2; exit 1; fi")
    at_look(monkeypatch, 2, is_full.unlink)
    assert one_run.submit_and_wait("exit")
    assert len(one_run.job_ids()) == len(list(one_run.out.glob("slurm/*.pkl"))) == 1


def test_any_other_refusal_ends_the_command(one_run):
    with pytest.raises(UserError, match=r"(?s)SLURM refused.*partition"):
        one_run.submit_and_wait("exit", partition="missing")


def test_a_job_that_cannot_save_before_its_deadline_is_still_requeued(one_run, monkeypatch):
    submitted = []
    monkeypatch.setattr(
        "submitit.SlurmExecutor.submit", lambda _, job: submitted.append(job) or press_ctrl_c()
    )
    one_run.submit_and_wait("exit", signal_delay_s="1")
    (job,) = submitted
    validating = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(20)"
    with subprocess.Popen([sys.executable, "-c", validating], stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        job.queue = Queue([], [])
        job.queue.running[0] = SimpleNamespace(process=worker)
        requeued = job.checkpoint()
        is_still_validating = worker.poll() is None
        worker.kill()
    assert is_still_validating and requeued.function.work is job.work


@pytest.mark.parametrize(
    ("accelerator", "devices", "options", "expected"),
    [
        ("auto", "1", {}, (1, 4, "32G")),
        ("gpu", "4", {}, (4, 16, "128G")),
        ("gpu", "[0,2]", {}, (2, 8, "64G")),
        ("gpu", "auto", {"gres": "gpu:a100:8"}, (0, 32, "256G")),
        ("gpu", "4", {"cpus-per-task": "6", "mem": "10G"}, (4, 6, "10G")),
        ("gpu", "4", {"cpus_per_gpu": "6", "mem_per_cpu": "2G"}, (4, None, None)),
        ("cpu", "2", {}, (0, 8, None)),
    ],
)
def test_requests_grow_with_the_devices_unless_they_are_set(accelerator, devices, options, expected):
    trainer = {"accelerator": accelerator, "devices": devices, "num_nodes": 1}
    parameters = job_parameters(options, trainer)
    flags = parameters["additional_parameters"]
    assert (int(flags.get("gpus_per_node", 0)), parameters.get("cpus_per_task"), flags.get("mem")) == expected
