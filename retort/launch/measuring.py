"""The job of `retort measure`: more metrics for finished runs, from their saved replies."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from evaluation.metric import Metric, Replies
from evaluation.scores.subsets import count_predictions, split_predictions
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.launch.locking import locked
from retort.pipeline.stages.earlier_score import with_metrics
from retort.reports.html import write_run_report
from retort.reports.runs import open_results
from retort.run.extra_metrics import write_counts
from retort.run.migrations import upgrade
from retort.run.reference_tokens import scored
from retort.run.results import Results
from retort_core.errors import UserError
from retort_core.files import write_json

log = logging.getLogger(__name__)


def measure_runs(paths: Sequence[Path], values: Values) -> list[Results]:
    """With the metrics that `values` name. No run changes unless each has a task for each metric."""
    runs = open_results(paths)
    metrics = {name: metric for name, metric in make_metrics(values).items() if name in values["metrics"]}
    for results in runs:
        tasks = [
            Replies(subsets["all"]) for subsets in split_predictions(results.predictions("model")).values()
        ]
        for name, metric in metrics.items():
            if not any(map(metric.applies, tasks)):
                raise UserError(
                    f"{name} is for other languages than the tasks of {results.folder.path}: "
                    f"{', '.join(results.tasks)}."
                )
    rows = [row for results in runs for system in results.systems for row in results.predictions(system)]
    for metric in metrics.values():
        metric.prepare(rows)
    for results in runs:
        with locked(results.folder):
            _measure(results, metrics, values["metrics"])
    return open_results(paths)


def _measure(results: Results, metrics: Mapping[str, Metric], settings: Values) -> None:
    run, systems, counts = results.run, {name: results.predictions(name) for name in results.systems}, {}
    for system, predictions in systems.items():
        log.info("Measuring %s of %s.", system, run.folder.path)
        counts[system] = count_predictions(predictions, None, metrics)
    upgrade(run)
    # The counts are no longer those of the run's config alone.
    run.update(stages={name: entry for name, entry in run.stages.items() if not name.startswith("measure ")})
    for system in systems:
        write_counts(run.folder, system, counts[system], metrics)
    content = with_metrics(results.metrics, metrics, settings, run)
    write_json(run.folder.metrics, scored(run, systems, content, metrics))
    write_run_report(run.folder, metrics)
