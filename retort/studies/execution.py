"""Running a study's jobs, and copying the scores of finished runs to `scores/`.

A group is a list of runs that share one trained model.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from conf.schema import FREE_ON_RESUME
from retort.config.values import flatten, is_under, set_value
from retort.launch.importing import import_replies
from retort.launch.locking import locked
from retort.launch.planning import Job, training_job
from retort.launch.queue import Queue, slot_environments
from retort.messages import relay
from retort.reports.runs import open_results
from retort.run.opening import open_run
from retort.run.parents import SETTING_OF_ROLE
from retort.run.servers import server_urls
from retort.studies.kept import keep_divergence, keep_record, missing_baselines
from retort.studies.runs import StudyRun
from retort_core.errors import UserError
from retort_core.files import content_hash, remove

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 1


def run_locally(groups: Sequence[Sequence[StudyRun]], at_once: int) -> bool:
    """Run `at_once` groups in parallel, and each group's jobs in order. Return False if interrupted."""
    runs = [run for group in groups for run in group]
    progress = Progress(runs)
    queue = job_queue(groups, at_once, progress)
    queue.run()
    progress.show_now()
    return not queue.stopping


def job_queue(groups: Sequence[Sequence[StudyRun]], at_once: int, progress: "Progress") -> Queue:
    configs = [run.values for group in groups for run in group]
    environments = slot_environments(configs, min(at_once, len(groups)))
    return Queue(map(jobs_of, groups), environments, watch=progress.show)


def jobs_of(group: Sequence[StudyRun]) -> Iterator[Job]:
    """Yield each job after the previous job has ended, so that it can reuse that job's results."""
    for run in group:
        try:
            if not run.is_done and (job := _job(run)):
                yield job
            keep_scores(run)
        # A user's metric or reader may raise anything, and must not stop the other runs.
        except Exception as error:
            log.error("%s failed: %s", run.title, error if isinstance(error, UserError) else repr(error))


def _job(run: StudyRun) -> Job | None:
    """Return the job that starts or resumes the run. Imported replies are scored at once, and need no job."""
    folder, config_dir = run.folder, _config_dir(run)
    if changes := run.folder_changes():  # the folder may have changed while this job was in SLURM's queue
        raise UserError(f"Its folder now holds another run, which differs in {', '.join(changes)}.")
    if run.replies or not run.has_stage("prepare"):  # a killed job may have left partial files
        with locked(folder):
            for path in folder.contents:
                remove(path)
    if run.replies:
        import_replies(
            run.replies, run.overrides | {"run_dir": str(folder.path)}, config_dir, keep_marks=False
        )
        return None
    if not folder.record.exists():
        model_folders = run.folders_with_its_model()
        return Job(
            run.values, open_run(model_folders[0]) if model_folders else None, siblings=model_folders[1:]
        )
    # Use the study's URLs, since a stranger may have written the folder's config.
    overrides = {"resume": "true", "run_dir": str(folder.path)} | server_urls(run.values)
    job = training_job(overrides, "", config_dir, None)
    # A parent's folder moves when its row is renamed. The run still checks that the content is the same.
    free_keys = [*FREE_ON_RESUME, *(SETTING_OF_ROLE[role] for role in run.parents)]
    for key, value in flatten(run.values).items():
        if is_under(key, free_keys) and key != "resume":
            set_value(job.values, key, value)
    job.siblings = run.folders_with_its_model() if run.has_stage("fit") else ()
    return job


def _config_dir(run: StudyRun) -> Path | None:
    return Path(run.values["config_dir"]) if run.values["config_dir"] else None


def keep_scores(run: StudyRun) -> None:
    """Copy a finished run's score record to `scores/`, unless the copy there is up to date."""
    if not run.has_stage("report"):
        if run.is_candidate and run.has_diverged and not run.kept():
            keep_divergence(run.values["data"]["name"], run.system, run.scores, run.whole_fingerprint())
            log.info("%s diverged, so it loses its search.", run.title)
        return
    run.place.record_row(run.row.name, run.system)
    kept = run.kept()
    if (
        kept
        and kept.source == content_hash(run.folder.metrics)
        and not missing_baselines(kept, run.all_scores)
    ):
        return
    (results,) = open_results([run.folder.path], _config_dir(run))
    baselines_folder = None if run.is_candidate else run.all_scores  # a search needs no baselines
    keep_record(results, run.system, run.scores, baselines_folder, run.whole_fingerprint())


class Progress:
    """Shows the new lines in the log files of local or SLURM runs, and the number of finished runs."""

    def __init__(self, runs: Sequence[StudyRun]) -> None:
        self.total, self.updated_at = len(runs), 0.0
        self.lines_shown = {run: len(self._log(run)) for run in runs}

    @staticmethod
    def _log(run: StudyRun) -> list[str]:
        path = run.folder.logs / "run.log"
        return path.read_text("utf-8", "replace").split("\n")[:-1] if path.is_file() else []

    def show(self) -> None:
        if time.monotonic() - self.updated_at >= _SECONDS_BETWEEN_UPDATES:
            self.show_now()

    def show_now(self) -> None:
        self.updated_at = time.monotonic()
        for run, count in list(self.lines_shown.items()):
            lines = self._log(run)
            self.lines_shown[run] = len(lines)
            for line in lines[count:]:
                relay(run.title, line)
            if run.scores.exists() and run.is_done:
                del self.lines_shown[run]
                log.info(
                    "%s is done: %d of %d runs.", run.title, self.total - len(self.lines_shown), self.total
                )
