"""The job of `retort measure`: more metrics for finished runs, from their saved replies."""

import logging
from collections.abc import Sequence
from pathlib import Path

from evaluation.metric import Replies
from evaluation.subsets import count_predictions, split_predictions
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.jobs.claims import locked
from retort.reports.html import write_run_report
from retort.reports.results import RunResults, open_runs
from retort.run.scoring import Scoring
from retort_core.errors import UserError

log = logging.getLogger(__name__)


def measure_runs(paths: Sequence[Path], values: Values) -> list[RunResults]:
    """With the metrics that `values` name. No run changes unless each has a task for each metric."""
    runs = open_runs(paths)
    metrics = {name: metric for name, metric in make_metrics(values).items() if name in values["metrics"]}
    for run in runs:
        tasks = [Replies(own["all"]) for own in split_predictions(run.predictions("model")).values()]
        for name, metric in metrics.items():
            if not any(map(metric.applies, tasks)):
                raise UserError(
                    f"{name} is for other languages than the tasks of {run.folder.path}: "
                    f"{', '.join(run.tasks)}."
                )
    for run in runs:
        with locked(run.folder):
            scoring, systems, counts = Scoring(run.folder, metrics, values["metrics"]), {}, {}
            for system in run.systems:
                log.info("Measuring %s of %s.", system, run.folder.path)
                systems[system] = run.predictions(system)
                counts[system] = count_predictions(systems[system], None, metrics)
            if run.outdated_corpus is not None:
                scoring.bring_up_to_date(run.outdated_corpus, run.settings["seed"])
            scoring.add_extra_scores(systems, counts)
            write_run_report(run.folder, metrics)
    return open_runs(paths)
