"""Requesting resources from SLURM, submitting jobs, and asking `squeue` for their states.

`sacct` is not used, since it needs an accounting database.
"""

import getpass
import io
import logging
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from conf.schema import device_count
from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.launch.queue import slot_environments
from retort_core.errors import UserError, require

log = logging.getLogger(__name__)

# The state of a job that ended so long ago that SLURM no longer lists it.
UNKNOWN = "UNKNOWN"
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", UNKNOWN),
}
# `time` is the time limit in minutes. `signal_delay_s` is how long before that limit a job is told to save.
_DEFAULTS = {"time": "240", "signal_delay_s": "120"}
_INTEGER_OPTIONS = ("time", "signal_delay_s", "cpus_per_task")
_POSITIVE_INTEGER = re.compile(r"0*[1-9]\d{0,18}")
_CPUS_PER_DEVICE, _GIGABYTES_PER_GPU = 4, 32
_MAX_TIME_OUTS = 200  # how often a job that reaches its time limit may be requeued
_SECONDS_TO_RETRY = 10
# sbatch's errors for a full queue. "SubmitJob" is in QOSMaxSubmitJobPerUserLimit and AssocGrpSubmitJobsLimit.
# The other message appears when the cluster reaches its MaxJobCount.
_FULL_QUEUE = re.compile("SubmitJob|Resource temporarily unavailable")


class QueueFullError(Exception):
    """SLURM accepts no more jobs from this user until some have ended."""


class SlurmJob(NamedTuple):
    id: str
    clusters: str | None  # sbatch's --clusters, without which squeue asks only the local cluster

    def log_file(self, folder: Path) -> Path:
        return JobPaths(folder, self.id).stdout


def job_parameters(options: Overrides, trainer: Values, runs_a_model: bool = True) -> dict[str, Any]:
    """Return submitit's parameters for a job with one SLURM task. Lightning starts a process per device."""
    require(trainer["num_nodes"] == 1, "With --slurm, trainer.num_nodes", trainer["num_nodes"], "1")
    chosen: dict[str, Any] = _DEFAULTS | {key.replace("-", "_"): value for key, value in options.items()}
    chosen = _default_resources(chosen, trainer, runs_a_model and trainer["accelerator"] != "cpu") | chosen
    for key, value in chosen.items():
        require("\n" not in f"{key}{value}", f"slurm.{key}", repr(value), "one line")
        if key in _INTEGER_OPTIONS:
            require(bool(_POSITIVE_INTEGER.fullmatch(value)), f"slurm.{key}", value, "a whole number from 1")
    # The job must import this copy of Retort, not a package of the same name in the current folder.
    path = shlex.quote(slot_environments([], 1)[0]["PYTHONPATH"])
    setup = [f"export PYTHONPATH={path} PYTHONSAFEPATH=1", *filter(None, [chosen.pop("setup", None)])]
    integer_options: dict[str, Any] = {key: int(chosen.pop(key)) for key in _INTEGER_OPTIONS if key in chosen}
    flags = {key: True if value == "true" else value for key, value in chosen.items()}
    return integer_options | {
        "ntasks_per_node": 1,
        "setup": setup,
        "additional_parameters": {"requeue": True} | flags,
    }


def _default_resources(chosen: Overrides, trainer: Values, uses_gpus: bool) -> Overrides:
    """Request GPUs, CPUs and memory in proportion to the devices, unless the user has chosen them."""
    resources = Overrides()
    gpu_request = chosen.get("gpus_per_node") or chosen.get("gres")
    devices = device_count(trainer["devices"])
    if devices is None:
        is_known = bool(gpu_request) or not uses_gpus
        require(
            is_known, "trainer.devices", trainer["devices"], "a number, unless slurm.gpus_per_node is set"
        )
        number = re.search(r"(?:^|:)(\d+)(?:,|$)", gpu_request or "")  # as in 4, a100:4 or gpu:a100:4
        devices = int(number[1]) if number else 1
    if uses_gpus and not gpu_request:
        resources["gpus_per_node"] = str(devices)
    if "cpus_per_gpu" not in chosen:
        resources["cpus_per_task"] = str(_CPUS_PER_DEVICE * devices)
    # A job without GPUs gets the cluster's default memory, which usually grows with its CPUs.
    has_memory = chosen.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"} or any(
        name.startswith("SBATCH_MEM_PER_") for name in os.environ
    )
    if uses_gpus and not has_memory:
        resources["mem"] = f"{_GIGABYTES_PER_GPU * devices}G"
    return resources


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the environment variables of any enclosing SLURM job, and the user's SQUEUE_* filters."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or name.startswith("SBATCH_")
    }
    with submitit.helpers.clean_env([name for name in os.environ if name.startswith("SQUEUE_")]):
        os.environ.update(kept)
        yield


def submit(function: Callable[[], None], parameters: dict[str, Any], folder: Path) -> SlurmJob:
    """Submit a job that calls `function`. Its script and its log go into `folder`."""
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MAX_TIME_OUTS)
    executor.update_parameters(stderr_to_stdout=True, **parameters)
    try:
        with _outside_any_job(), redirect_stderr(io.StringIO()):  # submitit prints the error that it raises
            job = executor.submit(function)
    except FailedJobError as error:
        # submitit leaves these behind at each attempt.
        for leftover in [*folder.glob(".submission_file_*.sh"), *folder.glob("[0-9a-f]" * 32 + ".pkl")]:
            leftover.unlink()
        if _FULL_QUEUE.search(str(error)):
            raise QueueFullError(str(error)) from error
        raise UserError(f"SLURM refused the job: {error}") from error
    flags = parameters["additional_parameters"]
    return SlurmJob(job.job_id, os.environ.get("SBATCH_CLUSTERS") or flags.get("clusters"))


def job_states(jobs: Collection[SlurmJob]) -> dict[SlurmJob, str]:
    """Return each job's state, retrying until the SLURM controller answers."""
    listed = {clusters: _listed_states(clusters) for clusters in {job.clusters for job in jobs}}
    return {job: listed[job.clusters].get(job.id, UNKNOWN) for job in jobs}


def _listed_states(clusters: str | None) -> dict[str, str]:
    # --all includes hidden partitions. --jobs would fail for an id that SLURM has forgotten.
    command = [
        "squeue",
        "--noheader",
        "--all",
        "--states=all",
        "--format=%i %T",
        f"--user={getpass.getuser()}",
    ]
    if clusters:
        command.append(f"--clusters={clusters}")
    while True:
        with _outside_any_job():
            answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode == 0:
            states = re.findall(r"^(\d+) (\w+)", answer.stdout, re.MULTILINE)
            # Two clusters may use the same id, and the job then counts as live if either one is.
            return dict(sorted(states, key=lambda pair: pair[1] not in ENDED))
        log.warning("squeue failed, and will be retried: %s", answer.stderr.strip())
        time.sleep(_SECONDS_TO_RETRY)
