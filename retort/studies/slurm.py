"""A study's runs as SLURM jobs, one for each model. It asks `squeue`, since `sacct` needs a database."""

import getpass
import json
import logging
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit

from retort.config.overrides import Overrides
from retort.environment import set_library_defaults
from retort.jobs.launcher import Queue, slot_environments
from retort.messages import show_messages
from retort.studies.document import count
from retort.studies.execution import Progress, family_queue
from retort.studies.runs import StudyRun, naming
from retort_core.errors import UserError, require
from retort_core.files import text_hash

log = logging.getLogger(__name__)

_DEFAULTS = {"time": "240", "signal_delay_s": "120", "cpus_per_task": "4"}
_COUNTS = ("time", "signal_delay_s", "cpus_per_task")
_MOST_TIME_OUTS = 200
_SECONDS_BETWEEN_LOOKS = (1, 30)  # at first, and after a while: a cluster's controller is shared


class FamilyJob:
    """What a SLURM job calls. After a requeue it is called again, and goes on from the folders."""

    def __init__(self, family: Sequence[StudyRun]) -> None:
        self.family = family
        self.queue: Queue | None = None

    def __call__(self) -> None:
        set_library_defaults()
        show_messages()
        self.queue = family_queue([self.family], 1, Progress(self.family))
        self.queue.run()

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this shortly before a time-out, and then requeues the job."""
        if self.queue:
            self.queue.halt(100)
        return submitit.helpers.DelayedSubmission(FamilyJob(self.family))


def job_parameters(options: Overrides, run: StudyRun) -> dict[str, Any]:
    """One task, in which Lightning starts a process for each device."""
    trainer = run.values["trainer"]
    require(trainer["num_nodes"] == 1, "In a study, trainer.num_nodes", trainer["num_nodes"], "1")
    chosen: dict[str, Any] = _DEFAULTS | {key.replace("-", "_"): value for key, value in options.items()}
    chosen |= {key: count(chosen[key], f"slurm.{key}") for key in _COUNTS}
    if trainer["accelerator"] != "cpu" and not run.replies and not chosen.keys() & {"gres", "gpus_per_node"}:
        devices = json.loads(trainer["devices"]) if trainer["devices"] != "auto" else -1
        require(
            devices != -1,
            "trainer.devices",
            trainer["devices"],
            "a number, unless slurm.gpus_per_node is set",
        )
        chosen["gpus_per_node"] = len(devices) if isinstance(devices, list) else devices
    for key, value in chosen.items():
        require("\n" not in f"{key}{value}", f"slurm.{key}", repr(value), "one line")
    # The job finds this very Retort, not a package of the same name in the current folder.
    path = shlex.quote(slot_environments([], 1)[0]["PYTHONPATH"])
    setup = [f"export PYTHONPATH={path} PYTHONSAFEPATH=1", *filter(None, [chosen.pop("setup", None)])]
    named = {key: chosen.pop(key) for key in _COUNTS}
    flags = {key: True if value == "true" else value for key, value in chosen.items()}
    return named | {"ntasks_per_node": 1, "setup": setup, "additional_parameters": {"requeue": True} | flags}


def check_slurm(options: Overrides, runs: Sequence[StudyRun]) -> None:
    for run in runs:
        with naming(run.row):
            job_parameters(options, run)
    if runs and shutil.which("sbatch") is None:
        raise UserError("--slurm needs sbatch, which this machine lacks.")


def run_on_slurm(
    families: Sequence[Sequence[StudyRun]], options: Overrides, out: Path, at_once: int | None
) -> bool:
    """A job that an earlier call submitted is waited for. False if the wait was broken off."""
    waiting = {_job_name(family[0]): family for family in families}
    parameters = {name: job_parameters(options, family[0]) for name, family in waiting.items()}
    names, progress = set(waiting), Progress([run for family in families for run in family])
    start = time.monotonic()
    try:
        while (live := _live_jobs(names)) or waiting:
            for name in [name for name in waiting if name not in live]:
                if all(run.is_done for run in waiting[name]):
                    del waiting[name]
                elif at_once is None or len(live) < at_once:
                    _submit(name, waiting.pop(name), parameters[name], out)
                    live.add(name)
            progress.show()
            least, most = _SECONDS_BETWEEN_LOOKS
            time.sleep(min(most, least + (time.monotonic() - start) / 60))
    except KeyboardInterrupt:
        log.info("The submitted jobs go on. Give the same command to wait for them again.")
        return False
    return True


def _job_name(run: StudyRun) -> str:
    return f"retort-{text_hash(f'{run.out} {run.fit or run.folder.path}')[:12]}"


def _submit(name: str, family: Sequence[StudyRun], parameters: dict[str, Any], out: Path) -> None:
    executor = submitit.SlurmExecutor(out / "slurm", max_num_timeout=_MOST_TIME_OUTS)
    executor.update_parameters(job_name=name, **parameters)
    try:
        job = executor.submit(FamilyJob(family))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"SLURM refused the job of {family[0].title}: {error}") from error
    log.info("%s is SLURM's job %s.", family[0].title, job.job_id)


def _live_jobs(names: set[str]) -> set[str]:
    """A controller that does not answer may still hold any of them."""
    command = ["squeue", "--noheader", "--format=%j", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        log.warning("squeue failed, and will be asked again: %s", answer.stderr.strip())
        return set(names)
    return names.intersection(answer.stdout.split())
