"""One call of `retort study`: what is left of a study, and doing it."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.studies.checks import check_claims, check_runs, check_systems
from retort.studies.corpora import Corpora
from retort.studies.downloads import awaits_download, with_metrics_at_hand
from retort.studies.estimates import estimates
from retort.studies.execution import keep, run_locally
from retort.studies.exhibits import read_exhibits
from retort.studies.kept import Kept
from retort.studies.plan import outlook
from retort.studies.report import Report
from retort.studies.runs import StudyRun, families, study_runs
from retort.studies.spec import Study
from retort_core.errors import require_choice

log = logging.getLogger(__name__)


class StudyRunner:
    def __init__(
        self, name: str, typed: Overrides, out: Path, config_dir: Path | None, rows: Sequence[str] = ()
    ) -> None:
        """With `rows`, the others are not run here."""
        self.study, self.out, self.rows, self.corpora = Study.read(name, typed), out, rows, Corpora()
        for row in rows:
            require_choice("--row", row, [one.name for one in self.study.rows])
        self.runs = study_runs(self.study, out, config_dir, self.corpora)
        check_systems(self.runs)
        check_claims(self.study, self.runs)
        self.exhibits = read_exhibits(self.study, self.runs)

    @cached_property
    def left(self) -> list[StudyRun]:
        return [run for run in self.runs if (not self.rows or run.row.name in self.rows) and not run.is_done]

    def kept(self) -> dict[StudyRun, Kept]:
        return {run: kept for run in self.runs if (kept := run.kept())}

    def plan(self) -> Values:
        """It downloads and writes nothing."""
        left = [run for run in self.left if not run.was_done]
        check_runs([with_metrics_at_hand(run) for run in left if not awaits_download(run)], self.corpora)
        chosen = [run for run in self.runs if not self.rows or run.row.name in self.rows]
        return outlook(chosen, grouped := families(left), estimates(grouped, self.kept()))

    def check(self, on_slurm: bool) -> None:
        check_runs(self.left, self.corpora)
        for run in self.left:  # whose corpus may have been downloaded just now
            run.identity.files["data.root"] = self.corpora.hash(run.values)
        if on_slurm:
            from retort.studies.slurm import check_slurm

            check_slurm(self.study.slurm, self.left)

    def run(self, at_once: int | None, on_slurm: bool) -> bool:
        """False if it was stopped."""
        for run in self.left:
            run.begin()
        if not (left := families([run for run in self.left if not run.is_done])):
            return True
        if on_slurm:
            from retort.studies.slurm import run_on_slurm

            return run_on_slurm(left, self.study.slurm, self.out, at_once)
        return run_locally(left, at_once or 1)

    def report(self) -> Report | None:
        """None while no run has finished."""
        for run in self.runs:
            keep(run)
        if not (kept := self.kept()):
            return None
        unseen = {
            key.replace("data.root", "the corpus")
            for run in kept
            for key, found in run.identity.files.items()
            if not found
        }
        if unseen:
            log.info(
                "This machine lacks %s, so the kept scores were not checked against that.",
                ", ".join(sorted(unseen)),
            )
        report = Report(self.study, self.runs, kept)
        report.write(self.out, self.exhibits)
        return report
