"""Running a study on SLURM, with one job for each family of runs that share a model."""

import json
import logging
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from retort.config.overrides import Overrides
from retort.environment import set_library_defaults
from retort.launch.queue import Queue, slot_environments
from retort.launch.slurm import ENDED, QueueFullError, SlurmJob, job_states, submit
from retort.messages import show_messages
from retort.studies.document import count
from retort.studies.downloads import download_models
from retort.studies.execution import Progress, family_queue
from retort.studies.runs import StudyRun, naming
from retort_core.errors import UserError, require
from retort_core.files import read_json, remove, text_hash, write_json

log = logging.getLogger(__name__)

_DEFAULTS = {"time": "240", "signal_delay_s": "120"}
_COUNTS = ("time", "signal_delay_s", "cpus_per_task")
_CPUS_PER_DEVICE, _GIGABYTES_PER_GPU = 4, 32
_SHARE_FOR_SAVING = 0.9  # of signal_delay_s. The rest is for requeueing the job.
_SECONDS_BETWEEN_LOOKS = (1, 30)  # at first, and after a while: a cluster's controller is shared
_QUOTED_LINES = 12


class FamilyJob:
    """What a SLURM job calls. After a requeue it is called again, and continues from the run folders."""

    def __init__(self, family: Sequence[StudyRun], seconds_to_save: float) -> None:
        self.family, self.seconds_to_save = family, seconds_to_save
        self.queue: Queue | None = None

    def __call__(self) -> None:
        set_library_defaults()
        show_messages()
        self.queue = family_queue([self.family], 1, Progress(self.family))
        self.queue.run()
        if not all(run.is_done for run in self.family):
            sys.exit(1)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Stop the running job. submitit calls this shortly before a time-out, and then requeues the job.

        A job that cannot save in time, as in a long validation, continues from its previous checkpoint.
        """
        if self.queue:
            self.queue.halt(self.seconds_to_save)
        return submitit.helpers.DelayedSubmission(FamilyJob(self.family, self.seconds_to_save))


def job_parameters(options: Overrides, run: StudyRun) -> dict[str, Any]:
    """Return submitit's parameters for one task, in which Lightning starts a process for each device."""
    trainer = run.values["trainer"]
    require(trainer["num_nodes"] == 1, "In a study, trainer.num_nodes", trainer["num_nodes"], "1")
    chosen: dict[str, Any] = _DEFAULTS | {key.replace("-", "_"): value for key, value in options.items()}
    chosen = _default_resources(chosen, run) | chosen
    for key, value in chosen.items():
        require("\n" not in f"{key}{value}", f"slurm.{key}", repr(value), "one line")
    # The job finds this very Retort, not a package of the same name in the current folder.
    path = shlex.quote(slot_environments([], 1)[0]["PYTHONPATH"])
    setup = [f"export PYTHONPATH={path} PYTHONSAFEPATH=1", *filter(None, [chosen.pop("setup", None)])]
    named: dict[str, Any] = {key: count(chosen.pop(key), f"slurm.{key}") for key in _COUNTS if key in chosen}
    flags = {key: True if value == "true" else value for key, value in chosen.items()}
    return named | {"ntasks_per_node": 1, "setup": setup, "additional_parameters": {"requeue": True} | flags}


def _default_resources(chosen: Overrides, run: StudyRun) -> Overrides:
    """Request GPUs, CPUs and memory in proportion to the devices, unless the user has chosen them."""
    trainer, resources = run.values["trainer"], Overrides()
    uses_gpus = trainer["accelerator"] != "cpu" and not run.replies
    gpu_request = chosen.get("gpus_per_node") or chosen.get("gres")
    if trainer["devices"] not in ("auto", "-1"):
        listed = json.loads(trainer["devices"])
        devices = len(listed) if isinstance(listed, list) else listed
    else:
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


def check_slurm(options: Overrides, runs: Sequence[StudyRun]) -> None:
    """Check the options, and download the models, since compute nodes often have no internet access."""
    for run in runs:
        with naming(run.row):
            job_parameters(options, run)
    if runs and shutil.which("sbatch") is None:
        raise UserError("--slurm needs sbatch, which this machine lacks.")
    download_models(runs)


class _RunProgress(NamedTuple):
    finished_stages: set[str]
    checkpoint_time: int | None


def _progress_of(run: StudyRun) -> _RunProgress:
    folder = run.folder
    return _RunProgress(
        set(folder.read_record()["stages"]) if folder.record.exists() else set(),
        folder.last_checkpoint.stat().st_mtime_ns if folder.last_checkpoint.exists() else None,
    )


@dataclass
class _Family:
    """Runs that share a model, and their job. A file holds the job's id, so that a later command finds it."""

    runs: Sequence[StudyRun]
    options: Overrides
    folder: Path
    job: SlurmJob | None = None
    progress_at_submission: list[_RunProgress] | None = None  # None for the job of an earlier command

    @property
    def _name(self) -> str:
        run = self.runs[0]
        return f"retort-{text_hash(f'{run.out} {run.fit or run.folder.path}')[:12]}"

    @property
    def _record(self) -> Path:
        return self.folder / f"{self._name}.json"

    @property
    def is_done(self) -> bool:
        return all(run.is_done for run in self.runs)

    def recorded_job(self) -> SlurmJob | None:
        return SlurmJob(**read_json(self._record)) if self._record.exists() else None

    def submit(self) -> None:
        first, progress = self.runs[0], list(map(_progress_of, self.runs))
        parameters = job_parameters(self.options, first)
        parameters["job_name"] = self._name
        function = FamilyJob(self.runs, _SHARE_FOR_SAVING * parameters["signal_delay_s"])
        with naming(first.row):
            self.job, self.progress_at_submission = submit(function, parameters, self.folder), progress
        write_json(self._record, self.job._asdict())
        log.info("%s is SLURM's job %s.", first.title, self.job.id)

    def close_job(self, job: SlurmJob, state: str) -> bool:
        """Report a job that has ended, and return whether to submit another."""
        self.job = None
        remove(self._record)
        if self.is_done:
            return False
        ending = f"Job {job.id} ({self.runs[0].title}) ended unfinished, in the state {state}."
        if state != "CANCELLED" and list(map(_progress_of, self.runs)) != self.progress_at_submission:
            log.info("%s It will be submitted again.", ending)
            return True
        if (path := job.log_file(self.folder)).is_file():
            lines = path.read_text("utf-8", "replace").splitlines()[-_QUOTED_LINES:]
            log.error("%s %s ends with:\n%s", ending, path, "\n".join(lines))
        else:
            log.error("%s It wrote no log: it never started, or its node cannot see %s.", ending, self.folder)
        return False


def run_on_slurm(
    families: Sequence[Sequence[StudyRun]], options: Overrides, out: Path, at_once: int | None
) -> bool:
    """Submit the jobs and wait for them, also for those of an earlier call. Return False if interrupted."""
    pending = [_Family(runs, options, out / "slurm") for runs in families]
    progress, start = Progress([run for runs in families for run in runs]), time.monotonic()
    was_full = False
    try:
        _adopt_live_jobs(pending)
        while pending := _without_ended(pending):
            try:
                _submit_waiting(pending, at_once or len(pending))
            except QueueFullError as error:
                if not was_full:
                    log.info("The queue is full, so the other jobs will be submitted later: %s", error)
                was_full = True
            progress.show()
            least, most = _SECONDS_BETWEEN_LOOKS
            time.sleep(min(most, least + (time.monotonic() - start) / 60))
    except KeyboardInterrupt:
        log.info("The submitted jobs go on. Give the same command to wait for them again.")
        return False
    progress.show()
    return True


def _adopt_live_jobs(families: Sequence[_Family]) -> None:
    recorded = [(family, job) for family in families if (job := family.recorded_job())]
    states = job_states([job for _, job in recorded])
    for family, job in recorded:
        if states[job] not in ENDED:
            family.job = job


def _without_ended(families: Sequence[_Family]) -> list[_Family]:
    """Return the families whose job is live or has yet to be submitted."""
    states = job_states([family.job for family in families if family.job])
    pending = []
    for family in families:
        if family.job is None:
            is_pending = not family.is_done
        else:
            is_pending = states[family.job] not in ENDED or family.close_job(family.job, states[family.job])
        if is_pending:
            pending.append(family)
    return pending


def _submit_waiting(families: Sequence[_Family], at_once: int) -> None:
    waiting = [family for family in families if family.job is None]
    live = len(families) - len(waiting)
    for family in waiting[: max(0, at_once - live)]:
        family.submit()
