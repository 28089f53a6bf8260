"""Studies that are killed, and whose SLURM jobs are requeued, against the unbroken study."""

import os
import signal
import subprocess

import pytest

from retort.launch.locking import locked
from retort.run.folder import RunFolder
from tests.processes import Process
from tests.retort.real_runs import retort
from tests.retort.slurm_cluster import simulated_cluster, slurm_cluster
from tests.retort.small_studies import study_file, study_here

STEPS = 300
SETTINGS = {
    "trainer.max_steps": STEPS,
    "trainer.val_check_interval": 60,
    "trainer.patience": None,
    "trainer.log_every_n_steps": 1,
    "data.batch_size": 2,
}
SHORT = {"trainer.max_steps": 50, "trainer.val_check_interval": 25, "data.limit": 4, "decode.max_tokens": 3}
ROWS = {"Plain": {"knn": "none"}, "kNN": {"knn.weight": 0.5}}


def table_of(out):
    return (out / "results.csv").read_text()


def steps(folder):
    return folder.curves.read_text().count("train/loss") if folder.curves.exists() else 0


@pytest.fixture(scope="module")
def short_study(tmp_path_factory):
    """A study's file, and its table without any interruption."""
    home = tmp_path_factory.mktemp("unbroken")
    file = study_file(home, settings=SETTINGS | SHORT, rows=ROWS)
    study_here(file, home / "out")
    return file, table_of(home / "out")


def test_a_study_that_is_killed_once_gives_the_unbroken_table(short_study, tmp_path):
    file, unbroken = short_study
    plain, knn = (RunFolder(tmp_path / "runs" / row / "seed=0") for row in ROWS)
    with Process("retort", "study", file, "--out", tmp_path) as process:
        process.wait_until(plain.last_checkpoint.exists)
    assert study_here(file, tmp_path)[1] == ["Plain seed=0", "kNN seed=0"]
    assert table_of(tmp_path) == unbroken
    assert knn.best_checkpoint.samefile(plain.best_checkpoint)


@pytest.mark.release
def test_a_submitted_job_fails_with_an_error_and_resumes_after_a_requeue(short_study, tmp_path):
    (file, unbroken), plain = short_study, RunFolder(tmp_path / "runs/Plain/seed=0")
    with simulated_cluster():
        with Process("retort", "study", file, "--out", tmp_path, "--slurm", "slurm.hold=true") as command:
            command.wait_until(lambda: any(tmp_path.glob("slurm/retort-*.json")))

        def job():  # as its script starts it
            variables = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "1"}
            return Process("submitit.core._submit", tmp_path / "slurm", env=os.environ | variables)

        with job() as process:
            process.wait_until(lambda: steps(plain) > 2)
            os.kill(process.pid, signal.SIGUSR2)  # as SLURM does before a time-out
            assert "requeue 1" in process.wait().stdout
        assert "Saved the state at step" in (plain.logs / "run.log").read_text()
        with locked(RunFolder(tmp_path / "runs/kNN/seed=0")), job() as process:
            assert process.wait().returncode == 1
    assert study_here(file, tmp_path)[1] == ["kNN seed=0"] and table_of(tmp_path) == unbroken


@pytest.mark.release
def test_a_study_that_is_killed_three_times_gives_the_unbroken_table(tmp_path):
    file = study_file(tmp_path, settings=SETTINGS, rows=ROWS)
    study_here(file, tmp_path / "unbroken")
    plain, knn = (RunFolder(tmp_path / "runs" / row / "seed=0") for row in ROWS)
    for moment in (lambda: steps(plain) > 70, plain.predictions("model").exists, knn.datastores.exists):
        with Process("retort", "study", file, "--out", tmp_path) as process:
            process.wait_until(moment)
        assert not (tmp_path / "results.csv").exists()
    assert study_here(file, tmp_path)[1] == ["kNN seed=0"]
    assert table_of(tmp_path) == table_of(tmp_path / "unbroken")
    assert knn.best_checkpoint.samefile(plain.best_checkpoint)


@pytest.fixture
def slurm():
    with slurm_cluster():
        yield


@pytest.mark.release
def test_a_slurm_job_with_ddp_that_is_requeued_in_mid_fit_gives_the_unbroken_table(slurm, tmp_path):
    file = study_file(tmp_path, settings=SETTINGS | {"trainer": "ddp_cpu"}, rows={"Plain": ROWS["Plain"]})
    assert retort("study", file, "--out", tmp_path / "unbroken").returncode == 0
    out = tmp_path / "out"
    plain = RunFolder(out / "runs/Plain/seed=0")
    words = ["retort", "study", file, "--out", out, "--slurm", "slurm.cpus_per_task=2"]
    with Process(*words) as process:
        process.wait_until(lambda: steps(plain) > 5)
        (job,) = subprocess.getoutput("squeue --noheader --format=%i").split()
        subprocess.run(["scancel", "--signal=USR2", job], check=True)  # as SLURM does before a time-out
    with Process(*words) as process:  # which finds the job, and submits no second one
        process.wait_until(lambda: steps(plain) > STEPS / 2)
        subprocess.run(["scontrol", "requeue", job], check=True)  # as it does on pre-emption
        ended = process.wait()
    assert ended.returncode == 0 and "as SLURM job" not in ended.stdout + ended.stderr, ended
    assert (plain.logs / "run.log").read_text().count("Saved the state at step") == 2
    assert table_of(out) == table_of(tmp_path / "unbroken")
    assert [phase["devices"] for phase in plain.read_record()["training"].values()] == [2]
