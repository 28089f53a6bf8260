"""Comparisons of a study's rows, built from the score records that it keeps in `scores/`."""

import json
from collections.abc import Mapping, Sequence

from evaluation.metric import Metric
from retort.config.values import flatten
from retort.reports.comparability import require_same_training_data
from retort.reports.comparison import Comparison
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry, ScoredRun, add_baselines
from retort.reports.labels import affects_training_data
from retort.studies.runs import StudyRun


def compare_rows(
    scored: Mapping[StudyRun, ScoredRun],
    baseline: str,
    metrics: Sequence[str],
    metric_implementations: Mapping[str, Metric],
) -> list[Comparison]:
    """Compare the rows of these finished runs on each corpus and task.

    Args:
        scored: Each run's score record.
        baseline: The row that the others are tested against. A table that lacks this row uses its first
            row in alphabetical order.
        metrics: The tables' columns. An empty list selects all metrics.
        metric_implementations: The metrics that are not simple means, by name.
    """
    _require_same_corpora(scored)
    tables: dict[tuple[str, str], dict[str, list[ScoredRun]]] = {}
    for run, scores in scored.items():
        for table in run.tables:
            tables.setdefault(table, {}).setdefault(run.row.name, []).append(scores)
    comparisons = []
    for (_, task), rows in tables.items():
        entries = {name: Entry(name, task, runs) for name, runs in rows.items()}
        baselines = add_baselines(list(entries.values()))
        _label_baselines(baselines, entries)
        baseline_row = entries.get(baseline) or entries[min(entries)]
        comparison = compare_entries([*entries.values(), *baselines], baseline_row, metric_implementations)
        for part in (comparison, *comparison.conversations):
            part.shown = [name for name in metrics or part.shown if name in part.shown]
        comparisons.append(comparison)
    return comparisons


def _require_same_corpora(scored: Mapping[StudyRun, ScoredRun]) -> None:
    """Refuse runs with equal data settings but different training data, such as two versions of a corpus."""
    by_settings: dict[str, list[ScoredRun]] = {}
    for run, scores in scored.items():
        settings = {key: value for key, value in flatten(run.values).items() if affects_training_data(key)}
        by_settings.setdefault(json.dumps(settings, sort_keys=True), []).append(scores)
    for runs in by_settings.values():
        require_same_training_data(runs, "they cannot be compared, although their data settings are equal")


def _label_baselines(baselines: Sequence[Entry], rows: Mapping[str, Entry]) -> None:
    """Tell apart baselines of the same name, such as two of `copy`, by the rows that each belongs to."""
    for baseline in baselines:
        if any(other.name == baseline.name for other in baselines if other is not baseline):
            names = sorted(name for name, row in rows.items() if baseline in row.baselines.values())
            baseline.details = f"({', '.join(names)})"
