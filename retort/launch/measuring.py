"""The job of `retort measure`: adding metrics to runs that have finished."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from evaluation.conversations.conversation import read_conversations
from evaluation.conversations.metric import ConversationMetric
from evaluation.metric import Metric, Replies
from evaluation.scores.subsets import by_task
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.launch.locking import locked
from retort.pipeline.runner import Runner
from retort.pipeline.stages.measure import Measure, MeasureConversations, measure_stages
from retort.pipeline.stages.report import Report
from retort.pipeline.stages.score import Score
from retort.reports.runs import open_results
from retort.run.migrations import upgrade
from retort.run.opening import open_run
from retort.run.results import Results
from retort.run.run import Run
from retort_core.errors import UserError


def measure_runs(paths: Sequence[Path], values: Values) -> list[Results]:
    """Add the metrics in `values` to each run. No run changes unless every metric applies to every run."""
    runs = open_results(paths)
    metrics = {name: metric for name, metric in make_metrics(values).items() if name in values["metrics"]}
    for results in runs:
        _require_applicable(results, metrics)
    # Prepare all runs' unscored replies and conversations together, so that a metric that uses a paid API
    # logs its total number of calls before it makes any.
    pending = [
        (results, stage) for results in runs for stage in _runner(results.run, values, metrics).pending()
    ]
    for name, metric in metrics.items():
        rows, conversations = [], []
        for results, stage in pending:
            if isinstance(stage, Measure) and stage.metric == name:
                rows += results.predictions(stage.system)
            elif isinstance(stage, MeasureConversations) and stage.metric == name:
                conversations += read_conversations(results.folder.conversations(stage.system))
        if isinstance(metric, ConversationMetric):
            metric.prepare_with_conversations(rows, conversations)
        else:
            metric.prepare(rows)
    for results in runs:
        with locked(results.folder):
            upgrade(open_run(results.folder.path))
            _runner(open_run(results.folder.path), values, metrics).execute()
    return open_results(paths)


def _require_applicable(results: Results, metrics: Mapping[str, Metric]) -> None:
    tasks = list(map(Replies, by_task(results.predictions("model")).values()))
    for name, metric in metrics.items():
        if isinstance(metric, ConversationMetric) and not metric.scores_replies():
            if not results.run.has_conversations:
                raise UserError(
                    f"{name} scores conversations, and {results.folder.path} has none. To hold some, run "
                    f"`retort eval {results.folder.path} conversations=self`."
                )
        elif not any(map(metric.applies, tasks)):
            raise UserError(
                f"{name} does not support the language of any task in {results.folder.path}: "
                f"{', '.join(results.tasks)}."
            )


def _runner(run: Run, values: Values, metrics: Mapping[str, Metric]) -> Runner:
    """Plan the measure, score and report stages, which need neither the model nor the run's custom code."""
    run.values = run.values | {key: values[key] for key in ("metrics", "config_dir")}
    systems = list(run.scores()["systems"])
    measuring = measure_stages(run, systems, metrics)
    if not all(need in run.stages for stage in measuring for need in stage.needs):
        raise UserError(f"The run is unfinished. Continue it with resume=true run_dir={run.folder.path}.")
    stages = [*measuring, Score(systems, measuring), Report(metrics)]
    for stage in () if run.has_corpus else stages:  # a run copied without its corpus has no splits to read
        stage.splits = ()
    return Runner(run, stages)
