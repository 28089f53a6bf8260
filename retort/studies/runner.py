"""The work of one `retort study` command: finding the remaining runs, running them and reporting."""

import logging
from collections.abc import Sequence
from pathlib import Path

from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.pipeline.stages.prepare import Corpora
from retort.run.score_record import ScoreRecord
from retort.studies.checks import check_claims, check_novel_examples, check_runs, check_searches, check_splits
from retort.studies.downloads import pending_download, without_unfetched_metrics
from retort.studies.estimates import estimates
from retort.studies.execution import keep_scores, run_locally
from retort.studies.exhibits import check_exhibits
from retort.studies.fingerprints import Planner
from retort.studies.folder import remove_leftovers
from retort.studies.plan import plan_summary
from retort.studies.report import Report
from retort.studies.run_builder import RunBuilder
from retort.studies.runs import (
    RunAwaitingSearch,
    StudyRun,
    errors_in_row,
    find_spares,
    group_by_model,
    runs_that_train,
)
from retort.studies.search_report import unfinished_note
from retort.studies.spec import Study
from retort_core.errors import errors_prefixed, require_choice

log = logging.getLogger(__name__)


class StudyRunner:
    """The runner of one study in the folder `out`.

    `overrides` has the settings from the command line. A row is a named set of settings in the study's file.
    If `rows` is not empty, only the rows with those names are run.

    Attributes:
        searches: The hyperparameter searches of the rows that have a grid.
        runs: The runs that the study tests and compares. The runs of the searches are not among them.
    """

    def __init__(
        self, name: str, overrides: Overrides, out: Path, config_dir: Path | None, rows: Sequence[str] = ()
    ) -> None:
        self.study, self.out, self.corpora = Study.read(name, overrides), out, Corpora()
        for row in rows:
            require_choice("--row", row, [known.name for known in self.study.rows])
        self.config_dir, self.chosen_rows = config_dir, set(rows or (row.name for row in self.study.rows))
        builder = RunBuilder(self.study, out, config_dir, self.corpora)
        self.searches = builder.searches()
        self.runs = builder.test_runs(self.searches)
        find_spares(self.all_runs)
        with errors_prefixed(f"{self.study.path}: "):
            check_splits(self.runs)
            check_claims(self.study, self.runs)
        check_searches(self.searches, self.runs)
        check_exhibits(self.study, self.runs)

    @property
    def all_runs(self) -> list[StudyRun]:
        """The runs of the searches, followed by `runs`."""
        return [*(run for search in self.searches for run in search.runs), *self.runs]

    @property
    def chosen_runs(self) -> list[StudyRun]:
        return [run for run in self.all_runs if run.row.name in self.chosen_rows]

    @property
    def remaining(self) -> list[StudyRun]:
        """The chosen runs that still need a job."""
        return [run for run in self.chosen_runs if not (run.is_done or run.was_done)]

    def kept(self) -> dict[StudyRun, ScoreRecord]:
        """Return the score record of each run that has an up-to-date record in `scores/`."""
        return {run: kept for run in self.runs if (kept := run.kept())}

    def plan(self) -> Values:
        """Return the remaining runs and their estimated cost, without downloading or writing anything."""
        self._require_inputs()
        remaining = self.remaining
        check_runs(
            [without_unfetched_metrics(run) for run in remaining if not pending_download(run)], self.corpora
        )
        groups = group_by_model(remaining)
        to_train = runs_that_train(groups)
        kept = {run: record for run in self.all_runs if (record := run.kept())}
        return plan_summary(self.chosen_runs, to_train, estimates(remaining, to_train, kept), self.searches)

    def check(self, on_slurm: bool) -> None:
        """Check the remaining runs before any job starts. This may download corpora and models."""
        self._require_inputs()
        remaining = self.remaining
        check_runs(remaining, self.corpora)
        check_novel_examples([run for run in remaining if run.is_candidate], self.corpora)
        planner = Planner(self.corpora)
        for run in remaining:
            if None in run.planned.fingerprint.files.values():  # the checks may have downloaded its corpus
                run.planned = planner.planned(run.values)
        if on_slurm:
            from retort.studies.slurm import check_slurm

            check_slurm(self.study.slurm, remaining)

    def _require_inputs(self) -> None:
        for run in self.chosen_runs:
            with errors_in_row(run.row):
                run.require_inputs()

    def run(self, at_once: int | None, on_slurm: bool) -> bool:
        """Run the remaining jobs, and then test each search's new winner. Return False if interrupted."""
        if not self._run_jobs(self.chosen_runs, at_once, on_slurm):
            return False
        return self._run_jobs(self._choose_winners(), at_once, on_slurm)

    def _choose_winners(self) -> list[StudyRun]:
        """Rank the searches again. Where the winner changed, replace the test runs. Return the new runs."""
        # A new builder hashes the input files again, since the searches may have downloaded their models.
        builder, new_runs = RunBuilder(self.study, self.out, self.config_dir, self.corpora), []
        for search in (search for search in self.searches if search.row.name in self.chosen_rows):
            earlier_winner = search.ranking.winner
            search.rank()
            if (winner := search.ranking.winner) is earlier_winner:
                continue
            new_runs += builder.runs_of_winner(search)
            if winner:
                log.info("The search of %s chose %s.", search.title, winner.title)
        by_place = {run.place: run for run in new_runs}
        self.runs = [by_place.get(run.place, run) for run in self.runs]
        return new_runs

    def _run_jobs(self, runs: Sequence[StudyRun], at_once: int | None, on_slurm: bool) -> bool:
        remaining = [run for run in runs if not (isinstance(run, RunAwaitingSearch) or run.is_done)]
        self._take_over_spares(remaining)
        remaining = [run for run in remaining if not run.is_done]  # a spare may have had the results
        for run in remaining:
            run.begin()
        self.corpora.release()
        if not (groups := group_by_model(remaining)):
            return True
        if on_slurm:
            from retort.studies.slurm import run_on_slurm

            return run_on_slurm(groups, self.study.slurm, self.out, at_once)
        return run_locally(groups, at_once or 1)

    def _take_over_spares(self, runs: Sequence[StudyRun]) -> None:
        """Move these runs' outdated results aside, and replace them with any spares.

        A spare is a stored result that matches a run but is under another name, as after a row is renamed.
        """
        for run in runs:
            run.set_aside_outdated()
        if runs:
            find_spares(self.all_runs)  # the results that were just moved aside may be spares for other runs
        for run in runs:
            run.take_over_spares()

    def report(self) -> Report | None:
        """Write the report, or return None if no run has finished."""
        remove_leftovers(self.out)
        self._take_over_spares([run for run in self.all_runs if run.was_done and not run.is_done])
        for run in self.all_runs:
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
        report = Report(self.study, self.runs, kept, self.searches)
        report.write(self.out)
        return report

    def failures(self) -> list[str]:
        """Return a message for each chosen run or search that has not finished."""
        messages = []
        for run in self.remaining:
            if not isinstance(run, RunAwaitingSearch):
                where = f" See {run.folder.logs}." if run.folder.logs.is_dir() else ""
                messages.append(f"{run.title} did not finish.{where}")
        for search in self.searches:
            if search.row.name in self.chosen_rows and (note := unfinished_note(search)):
                messages.append(note)
        return messages
