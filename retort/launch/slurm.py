"""Submitting jobs to SLURM and asking for their states. It uses `squeue`, since `sacct` needs a database."""

import getpass
import io
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from retort_core.errors import UserError

log = logging.getLogger(__name__)

# The state of a job that ended so long ago that SLURM no longer lists it.
UNKNOWN = "UNKNOWN"
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", UNKNOWN),
}
_MOST_TIME_OUTS = 200
_SECONDS_TO_RETRY = 10
# As in QOSMaxSubmitJobPerUserLimit and AssocGrpSubmitJobsLimit. The second is for the cluster's MaxJobCount.
_FULL_QUEUE = re.compile("SubmitJob|Resource temporarily unavailable")


class QueueFullError(Exception):
    """SLURM takes no more jobs from this user until some have ended."""


class SlurmJob(NamedTuple):
    id: str
    clusters: str | None  # as sbatch got them, since squeue otherwise asks only the local cluster

    def log_file(self, folder: Path) -> Path:
        return JobPaths(folder, self.id).stdout


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of the SLURM job that this process may be in, and the user's filters for squeue."""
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
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIME_OUTS)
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
    """Return each job's state. This waits for a controller that does not answer."""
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
        log.warning("squeue failed, and will be asked again: %s", answer.stderr.strip())
        time.sleep(_SECONDS_TO_RETRY)
