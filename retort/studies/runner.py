"""The work of one `retort study` command: finding the remaining runs, running them and reporting."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.pipeline.stages.prepare import Corpora
from retort.run.score_record import ScoreRecord
from retort.studies.checks import check_claims, check_runs
from retort.studies.downloads import awaits_download, without_unfetched_metrics
from retort.studies.estimates import estimates
from retort.studies.execution import keep_scores, run_locally
from retort.studies.exhibits import check_exhibits
from retort.studies.fingerprints import Planner
from retort.studies.folder import remove_leftovers
from retort.studies.plan import plan_summary
from retort.studies.report import Report
from retort.studies.runs import StudyRun, errors_in_row, find_spares, group_by_model, study_runs
from retort.studies.spec import Study
from retort_core.errors import errors_prefixed, require_choice

log = logging.getLogger(__name__)


class StudyRunner:
    """The runner of one study in the folder `out`.

    `typed` has the settings from the command line. If `rows` is not empty, only the study's rows of those
    names are run.
    """

    def __init__(
        self, name: str, typed: Overrides, out: Path, config_dir: Path | None, rows: Sequence[str] = ()
    ) -> None:
        self.study, self.out, self.corpora = Study.read(name, typed), out, Corpora()
        for row in rows:
            require_choice("--row", row, [known.name for known in self.study.rows])
        self.runs = study_runs(self.study, out, config_dir, self.corpora)
        self.chosen = [run for run in self.runs if not rows or run.row.name in rows]
        with errors_prefixed(f"{self.study.path}: "):
            check_claims(self.study, self.runs)
        check_exhibits(self.study, self.runs)

    @cached_property
    def left(self) -> list[StudyRun]:
        """The chosen runs that needed a job when this property was first read."""
        return [run for run in self.chosen if not (run.is_done or run.was_done)]

    def kept(self) -> dict[StudyRun, ScoreRecord]:
        """Return the score record of each run that has an up-to-date record in `scores/`."""
        return {run: kept for run in self.runs if (kept := run.kept())}

    def plan(self) -> Values:
        """Return the remaining runs and their estimated cost, without downloading or writing anything."""
        self._require_inputs()
        check_runs(
            [without_unfetched_metrics(run) for run in self.left if not awaits_download(run)], self.corpora
        )
        groups = group_by_model(self.left)
        return plan_summary(self.chosen, groups, estimates(groups, self.kept()))

    def check(self, on_slurm: bool) -> None:
        """Check the remaining runs before any job starts. This may download corpora and models."""
        self._require_inputs()
        check_runs(self.left, self.corpora)
        planner = Planner(self.corpora)
        for run in self.left:
            if None in run.planned.fingerprint.files.values():  # the checks may have downloaded its corpus
                run.planned = planner.planned(run.values)
        if on_slurm:
            from retort.studies.slurm import check_slurm

            check_slurm(self.study.slurm, self.left)

    def _require_inputs(self) -> None:
        for run in self.chosen:
            with errors_in_row(run.row):
                run.require_inputs()

    def run(self, at_once: int | None, on_slurm: bool) -> bool:
        """Run the remaining jobs. Return False if interrupted."""
        left = [run for run in self.chosen if not run.is_done]
        self._take_over_spares(left)
        self.left = [run for run in left if not run.is_done]  # two runs may have needed the same results
        for run in self.left:
            run.begin()
        self.corpora.release()
        if not (groups := group_by_model(self.left)):
            return True
        if on_slurm:
            from retort.studies.slurm import run_on_slurm

            return run_on_slurm(groups, self.study.slurm, self.out, at_once)
        return run_locally(groups, at_once or 1)

    def _take_over_spares(self, runs: Sequence[StudyRun]) -> None:
        """Move these runs' outdated results aside, and move in spares: matching results that no run uses."""
        for run in runs:
            run.set_aside_outdated()
        if runs:
            find_spares(self.runs)  # search again, since some results have just been moved
        for run in runs:
            run.take_over_spares()

    def report(self) -> Report | None:
        """Write the report, or return None if no run has finished."""
        remove_leftovers(self.out)
        self._take_over_spares([run for run in self.runs if run.was_done and not run.is_done])
        for run in self.runs:
            keep_scores(run)
        if not (kept := self.kept()):
            return None
        labels = {
            label.replace("data.root", "the corpus") for run in kept for label in run.unchecked_inputs()
        }
        if labels:
            log.info(
                "This machine lacks %s. The kept scores are used without checking those inputs for changes.",
                ", ".join(sorted(labels)),
            )
        report = Report(self.study, self.runs, kept)
        report.write(self.out)
        return report
