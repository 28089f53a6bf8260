"""Running work as SLURM jobs: waiting for them, and submitting them again while they make progress."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import submitit

from retort.environment import set_library_defaults
from retort.launch.queue import Queue
from retort.launch.slurm import ENDED, QueueFullError, SlurmJob, job_states, submit
from retort.messages import show_messages
from retort_core.errors import errors_prefixed
from retort_core.files import read_json, remove, text_hash, write_json

log = logging.getLogger(__name__)

# SLURM warns a job `signal_delay_s` seconds before its time-out. This share of that time is for saving a
# checkpoint, and the rest is for requeueing the job.
_SHARE_FOR_SAVING = 0.9
_POLL_SECONDS_RANGE = (1, 30)  # polling slows down over time, to spare the shared SLURM controller
_QUOTED_LINES = 12  # from the end of a failed job's log


class Work(Protocol):
    """The work of one SLURM job. It is pickled, and it stores its state on a disk that the nodes share."""

    title: str
    key: str  # stable across commands, so that a later command can find the live job
    parameters: dict[str, Any]  # from `job_parameters`

    def queue(self) -> Queue:
        """Return a queue of the unfinished runs, which execute inside the SLURM job."""

    def is_done(self) -> bool: ...

    def progress(self) -> object:
        """Return a value that changes whenever the work has advanced."""


class _JobFunction:
    """The function that a SLURM job calls. After a requeue it is called again."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.queue: Queue | None = None

    def __call__(self) -> None:
        set_library_defaults()
        show_messages()
        self.queue = self.work.queue()
        self.queue.run()
        if not self.work.is_done():
            sys.exit(1)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Tell the current run to save and stop. submitit calls this before a time-out, then requeues.

        A run that cannot save in time, as in a long validation, continues from its previous checkpoint.
        """
        if self.queue:
            self.queue.halt(_SHARE_FOR_SAVING * self.work.parameters["signal_delay_s"])
        return submitit.helpers.DelayedSubmission(_JobFunction(self.work))


@dataclass
class _Submission:
    """A unit of work and its SLURM job. The job's id is stored in a file, so that later commands find it."""

    work: Work
    folder: Path
    job: SlurmJob | None = None
    progress_at_submission: object = None  # None if an earlier command submitted the job

    @property
    def _name(self) -> str:
        return f"retort-{text_hash(self.work.key)[:12]}"

    @property
    def _record(self) -> Path:
        return self.folder / f"{self._name}.json"

    def recorded_job(self) -> SlurmJob | None:
        return SlurmJob(**read_json(self._record)) if self._record.exists() else None

    def submit(self) -> None:
        work, self.progress_at_submission = self.work, self.work.progress()
        with errors_prefixed(f"{work.title}: "):
            self.job = submit(_JobFunction(work), work.parameters | {"job_name": self._name}, self.folder)
        write_json(self._record, self.job._asdict())
        log.info("Submitted %s as SLURM job %s.", work.title, self.job.id)

    def close_job(self, job: SlurmJob, state: str) -> bool:
        """Report a job that has ended, and return whether to submit another."""
        self.job = None
        remove(self._record)
        if self.work.is_done():
            return False
        ending = f"Job {job.id} ({self.work.title}) ended unfinished, in the state {state}."
        if state != "CANCELLED" and self.work.progress() != self.progress_at_submission:
            log.info("%s It will be submitted again.", ending)
            return True
        if (path := job.log_file(self.folder)).is_file():
            lines = path.read_text("utf-8", "replace").splitlines()[-_QUOTED_LINES:]
            log.error("%s Its log, %s, ends with:\n%s", ending, path, "\n".join(lines))
        else:
            log.error("%s It wrote no log: it never started, or its node cannot see %s.", ending, self.folder)
        return False


def submit_and_wait(
    works: Sequence[Work], folder: Path, at_once: int | None, watch: Callable[[], None]
) -> bool:
    """Submit a SLURM job for each `Work` that has no live one, and wait. Return False if interrupted.

    The jobs' scripts and logs go into `folder`. At most `at_once` jobs are queued or running, and None means
    no limit. `watch` is called after each poll of the jobs' states.
    """
    pending = [_Submission(work, folder) for work in works]
    start, was_full = time.monotonic(), False
    try:
        _adopt_live_jobs(pending)
        while pending := _without_ended(pending):
            try:
                _submit_waiting(pending, at_once or len(pending))
            except QueueFullError as error:
                if not was_full:
                    log.info("The queue is full, so the other jobs will be submitted later: %s", error)
                was_full = True
            watch()
            least, most = _POLL_SECONDS_RANGE
            time.sleep(min(most, least + (time.monotonic() - start) / 60))
    except KeyboardInterrupt:
        log.info("The submitted jobs keep running. Repeat the command to wait for them again.")
        return False
    watch()
    return True


def _adopt_live_jobs(submissions: Sequence[_Submission]) -> None:
    recorded = [(submission, job) for submission in submissions if (job := submission.recorded_job())]
    states = job_states([job for _, job in recorded])
    for submission, job in recorded:
        if states[job] not in ENDED:
            submission.job = job


def _without_ended(submissions: Sequence[_Submission]) -> list[_Submission]:
    """Return the submissions whose job is still live or has not been submitted yet."""
    states = job_states([submission.job for submission in submissions if submission.job])
    pending = []
    for submission in submissions:
        if (job := submission.job) is None:
            is_pending = not submission.work.is_done()
        else:
            is_pending = states[job] not in ENDED or submission.close_job(job, states[job])
        if is_pending:
            pending.append(submission)
    return pending


def _submit_waiting(submissions: Sequence[_Submission], at_once: int) -> None:
    waiting = [submission for submission in submissions if submission.job is None]
    live = len(submissions) - len(waiting)
    for submission in waiting[: max(0, at_once - live)]:
        submission.submit()
