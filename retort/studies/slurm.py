"""Running a study on SLURM, with one job for each group of runs that share a model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from retort.config.overrides import Overrides
from retort.launch.queue import Queue
from retort.launch.slurm import job_parameters
from retort.launch.slurm_queue import submit_and_wait
from retort.studies.downloads import download_models
from retort.studies.execution import Progress, job_queue
from retort.studies.runs import StudyRun, errors_in_row
from retort_core.errors import UserError


class _GroupWork:
    """The runs of one SLURM job, which share a model. This class implements `slurm_queue.Work`."""

    def __init__(self, runs: Sequence[StudyRun], options: Overrides) -> None:
        self.runs, first = runs, runs[0]
        self.title, self.key = first.title, f"{first.out} {first.fit or first.folder.path}"
        with errors_in_row(first.row):
            self.parameters = job_parameters(options, first.values["trainer"], not first.replies)

    def queue(self) -> Queue:
        return job_queue([self.runs], 1, Progress(self.runs))

    def is_done(self) -> bool:
        return all(run.is_done for run in self.runs)

    def progress(self) -> object:
        """Return each run's finished stages, and the time of its last checkpoint."""
        return [
            (
                set(folder.read_record()["stages"]) if folder.record.exists() else set(),
                folder.last_checkpoint.stat().st_mtime_ns if folder.last_checkpoint.exists() else None,
            )
            for folder in (run.folder for run in self.runs)
        ]


def check_slurm(options: Overrides, runs: Sequence[StudyRun]) -> None:
    """Check the options, and download the models, since compute nodes often have no internet access."""
    for run in runs:
        _GroupWork([run], options)  # raises a UserError for a bad option
    if runs and shutil.which("sbatch") is None:
        raise UserError("--slurm needs sbatch, which is not on this machine's PATH.")
    download_models(runs)


def run_on_slurm(
    groups: Sequence[Sequence[StudyRun]], options: Overrides, out: Path, at_once: int | None
) -> bool:
    """Submit the jobs and wait for them. Return False if the wait was interrupted."""
    progress = Progress([run for runs in groups for run in runs])
    works = [_GroupWork(runs, options) for runs in groups]
    return submit_and_wait(works, out / "slurm", at_once, progress.show)
