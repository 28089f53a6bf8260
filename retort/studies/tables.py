"""The earlier way to a study's comparisons, until its last caller has moved."""

from typing import Any

from retort.reports.comparison import Comparison
from retort.studies.comparisons import compare_rows


def study_groups(study: Any, scored: Any, code: Any) -> list[Comparison]:
    return compare_rows(scored, study.baseline, study.metrics, code)
