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
from retort.studies.folder import RunPaths, remove_leftovers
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
        all_runs: The runs of the searches, followed by `runs`.
        chosen_runs: The runs of the chosen rows, and the runs whose model or pairs they still need.
    """

    def __init__(
        self, name: str, overrides: Overrides, out: Path, config_dir: Path | None, rows: Sequence[str] = ()
    ) -> None:
        self.study, self.out, self.corpora = Study.read(name, overrides), out, Corpora()
        for row in rows:
            require_choice("--row", row, [known.name for known in self.study.rows])
        self.config_dir, self.chosen_rows = config_dir, set(rows or (row.name for row in self.study.rows))
        self._build_runs()
        with errors_prefixed(f"{self.study.path}: "):
            check_splits(self.runs)
            check_claims(self.study, self.runs)
        check_searches(self.searches, self.runs)
        check_exhibits(self.study, self.runs)

    def _build_runs(self) -> None:
        """Work out the study's runs from the results that are on disk now."""
        builder = RunBuilder(self.study, self.out, self.config_dir, self.corpora)
        self.searches, self.runs = builder.build()
        candidates = [run for search in self.searches for run in search.runs]
        self.all_runs = [*builder.untested_parents.values(), *candidates, *self.runs]
        find_spares(self.all_runs)
        chosen = self._with_parents(
            [run for run in [*candidates, *self.runs] if run.row.name in self.chosen_rows]
        )
        self.chosen_runs = [run for run in self.all_runs if run in chosen]

    def _with_parents(self, runs: Sequence[StudyRun]) -> set[StudyRun]:
        """Return these runs and every run that an unfinished one waits for. This sets `needs_folder`."""
        found, unvisited = set(runs), list(runs)
        while unvisited:
            run = unvisited.pop()
            if run.is_done or run.was_done:
                continue
            needed = [parent for parent in run.parents.values() if not parent.needs_folder]
            for parent in needed:
                parent.needs_folder = True
            if isinstance(run, RunAwaitingSearch):
                searches = [search for search in self.searches if search.row is run.row]
                needed += [other for search in searches for other in search.runs if other not in found]
            found.update(needed)
            unvisited += needed
        return found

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
                parents = {role: parent.planned for role, parent in run.parents.items()}
                run.planned = planner.planned(run.values, parents)
        if on_slurm:
            from retort.studies.slurm import check_slurm

            check_slurm(self.study.slurm, remaining)

    def _require_inputs(self) -> None:
        for run in self.chosen_runs:
            with errors_in_row(run.row):
                run.require_inputs()

    def run(self, at_once: int | None, on_slurm: bool) -> bool:
        """Run the remaining jobs in rounds, and return False if interrupted.

        Each round has the runs that can start. A search's winner follows its candidates, and a run follows
        the runs whose model or pairs it uses. A run that fails is not tried again.
        """
        tried: set[RunPaths] = set()
        while True:
            untried = [run for run in self.chosen_runs if not run.is_done and run.place not in tried]
            if not (ready := [run for run in untried if run.can_start]):
                return True
            tried.update(run.place for run in ready)
            if not self._run_jobs(ready, at_once, on_slurm):
                return False
            if len(ready) < len(untried):
                self._update_runs()

    def _update_runs(self) -> None:
        """Build the runs again, now that more searches may have a winner, and more models be downloaded."""
        undecided = [search.title for search in self.searches if search.ranking.winner is None]
        self._build_runs()
        for search in self.searches:
            if search.title in undecided and (winner := search.ranking.winner):
                log.info("The search of %s chose %s.", search.title, winner.title)

    def _run_jobs(self, remaining: Sequence[StudyRun], at_once: int | None, on_slurm: bool) -> bool:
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
            if isinstance(run, RunAwaitingSearch):
                continue
            if parent := next((parent for parent in run.parents.values() if not parent.is_done), None):
                messages.append(f"{run.title} did not start, because it needs {parent.title}.")
            else:
                where = f" See {run.folder.logs}." if run.folder.logs.is_dir() else ""
                messages.append(f"{run.title} did not finish.{where}")
        chosen_rows = {run.row.name for run in self.chosen_runs}
        for search in self.searches:
            if search.row.name in chosen_rows and (note := unfinished_note(search)):
                messages.append(note)
        return messages
