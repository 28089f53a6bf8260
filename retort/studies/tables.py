"""The earlier way to a study's comparisons, until its last caller has moved."""

from typing import Any

from retort.reports.comparison import Comparison
from retort.reports.entries import ScoredRun
from retort.studies.comparisons import compare_rows
from retort.studies.kept import kept_baselines


def study_groups(study: Any, kept: Any, code: Any) -> list[Comparison]:
    scored = {
        run: ScoredRun(one, kept_baselines(one, run.all_scores), run.scores) for run, one in kept.items()
    }
    return compare_rows(scored, study.baseline, study.metrics, code)
