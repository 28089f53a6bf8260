"""A real SLURM cluster of this one machine."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_config(home):
    """The cluster has no authentication, so it listens only on 127.0.0.1."""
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
        "SlurmdSpoolDir": home / "spool",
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
    return home / "slurm.conf"


@contextmanager
def slurm_cluster():
    if not (shutil.which("slurmctld") and shutil.which("slurmd") and os.geteuid() == 0):
        pytest.skip("it needs root, and Debian's slurmctld, slurmd and slurm-client")
    with ExitStack() as stack:
        # SLURM's sockets lie in its spool folder, and a socket's path has at most 108 characters.
        home = Path(stack.enter_context(TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(write_config(home)))
        for words in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            daemon = stack.enter_context(
                subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(daemon.terminate)
        stack.callback(subprocess.run, ["scancel", "--signal=KILL", "--full", "--user=root"])
        deadline = time.monotonic() + 300
        while "idle" not in subprocess.getoutput("sinfo --noheader --format=%t").split():
            assert daemon.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        yield
