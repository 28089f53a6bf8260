"""Studies that are killed, and whose SLURM jobs are requeued, against the unbroken study."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from retort.run.folder import RunFolder
from tests.retort.real_runs import ROOT, command, retort
from tests.retort.small_studies import study_file, study_here

pytestmark = pytest.mark.slow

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def short_path():
    """SLURM's sockets lie in its spool folder, and a socket's path has at most 108 characters."""
    with TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def slurm(tmp_path, short_path, monkeypatch):
    """A cluster of this one machine. It has no authentication, so it listens only on 127.0.0.1."""
    if not (shutil.which("slurmctld") and shutil.which("slurmd") and os.geteuid() == 0):
        pytest.skip("it needs root, and Debian's slurmctld, slurmd and slurm-client")
    home = tmp_path / "cluster"
    home.mkdir()
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": "root",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": short_path,
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "slurmd.pid",
        "SlurmctldLogFile": home / "slurmctld.log",
        "SlurmdLogFile": home / "slurmd.log",
        "AuthInfo": "cred_expire=5",  # which a requeued job waits out
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": "all Nodes=localhost Default=YES",
    }
    (home / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    with ExitStack() as daemons:
        for words in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            daemon = daemons.enter_context(
                subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            daemons.callback(daemon.terminate)
        daemons.callback(subprocess.run, ["scancel", "--signal=KILL", "--full", "--user=root"])
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo --noheader --format=%t").split(), daemon)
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
