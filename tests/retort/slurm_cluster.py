"""A real SLURM cluster of this one machine, and shell scripts that imitate its commands."""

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


# Each job has a file in $JOBS that holds its state.
COMMANDS = {
    "sbatch": """
        option() { grep "^#SBATCH --$1" "$script" | cut -d= -f2; }
        script=$1 id=$(($(ls "$JOBS" | wc -l) + 1))
        [[ -z $(option partition) ]] || { echo "sbatch: error: invalid partition specified" >&2; exit 1; }
        echo PENDING > "$JOBS/$id"
        echo "Submitted batch job $id"
        [[ -z $(option hold) ]] || exit 0
        log=$(option output | sed "s/%j/$id/") text=$(cat "$script")
        export SLURM_JOB_ID=$id SLURM_JOB_ACCOUNT=$SBATCH_ACCOUNT
        (
            bash -c "$text" && state=COMPLETED || state=FAILED
            sed -i "s/PENDING/$state/" "$JOBS/$id"
        ) &> "$log" &
    """,
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 == --output || $1 == --error ]] && shift; shift; done
        exec "$@"
    """,
    "squeue": """
        [[ -z $SQUEUE_PARTITION ]] || exit 0
        for id in $(ls "$JOBS"); do echo "$id $(cat "$JOBS/$id")"; done
    """,
    "scontrol": """
        echo "$@"
    """,
    "scancel": """
        [[ $1 != --user=* ]] || exec rm -f "$JOBS"/*
        sed -i s/PENDING/CANCELLED/ "$JOBS/$1"
        kill $PPID
    """,
}


@contextmanager
def simulated_cluster():
    """Jobs start at once, and only a job itself can cancel it by its id."""
    with TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "jobs").mkdir()
        for name, code in COMMANDS.items():
            Path(home, name).write_text(f"#!/bin/bash\nJOBS={home}/jobs{code}")
            Path(home, name).chmod(0o755)
        patch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        yield
