"""Studies that are killed, and whose SLURM jobs are requeued, against the unbroken study."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from retort.run.folder import RunFolder
from tests.retort.real_runs import ROOT, command, retort
from tests.retort.slurm_cluster import slurm_cluster
from tests.retort.small_studies import study_file, study_here

pytestmark = [pytest.mark.slow, pytest.mark.release]

STEPS = 300
SETTINGS = {
    "trainer.max_steps": STEPS,
    "trainer.val_check_interval": 60,
    "trainer.patience": None,
    "trainer.log_every_n_steps": 1,
    "data.batch_size": 2,
}
ROWS = {"Plain": {"knn": "none"}, "kNN": {"knn.weight": 0.5}}


def table_of(out):
    return (out / "results.csv").read_text()


@contextmanager
def started(*words, **arguments):
    with subprocess.Popen(
        words,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **arguments,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def steps(folder):
    return folder.curves.read_text().count("train/loss") if folder.curves.exists() else 0


def test_a_study_that_is_killed_three_times_gives_the_unbroken_table(tmp_path):
    file = study_file(tmp_path, settings=SETTINGS, rows=ROWS)
    study_here(file, tmp_path / "unbroken")
    plain, knn = (RunFolder(tmp_path / "runs" / row / "seed=0") for row in ROWS)
    for moment in (lambda: steps(plain) > 70, plain.predictions("model").exists, knn.datastores.exists):
        with started(*command("study", file, "--out", tmp_path)) as process:
            wait_until(moment, process)
        assert not (tmp_path / "results.csv").exists()
    assert study_here(file, tmp_path)[1] == ["kNN seed=0"]
    assert table_of(tmp_path) == table_of(tmp_path / "unbroken")
    assert knn.best_checkpoint.samefile(plain.best_checkpoint)


@pytest.fixture
def slurm():
    with slurm_cluster():
        yield


def test_a_slurm_job_with_ddp_that_is_requeued_in_mid_fit_gives_the_unbroken_table(slurm, tmp_path):
    file = study_file(tmp_path, settings=SETTINGS | {"trainer": "ddp_cpu"}, rows={"Plain": ROWS["Plain"]})
    assert retort("study", file, "--out", tmp_path / "unbroken").returncode == 0
    out = tmp_path / "out"
    plain, words = (
        RunFolder(out / "runs/Plain/seed=0"),
        command("study", file, "--out", out, "--slurm", "slurm.cpus_per_task=2"),
    )
    with started(*words) as process:
        wait_until(lambda: steps(plain) > 5, process)
        (job,) = subprocess.getoutput("squeue --noheader --format=%i").split()
        subprocess.run(["scancel", "--signal=USR2", job], check=True)  # as SLURM does before a time-out
    with started(*words) as process:  # which finds the job, and submits no second one
        wait_until(lambda: steps(plain) > STEPS / 2, process)
        subprocess.run(["scontrol", "requeue", job], check=True)  # as it does on pre-emption
        output, _ = process.communicate(timeout=400)
    assert process.returncode == 0 and "SLURM's job" not in output, output
    assert (plain.logs / "run.log").read_text().count("Saved the state at step") == 2
    assert table_of(out) == table_of(tmp_path / "unbroken")
    assert [phase["devices"] for phase in plain.read_record()["training"].values()] == [2]
