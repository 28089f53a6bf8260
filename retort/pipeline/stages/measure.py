"""The stages that compute the optional metrics, which may be slow or cost money."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cache, partial

from datamodules.audit.judges import JudgeData, subsets_changed_by_judge
from evaluation.metric import Metric, Seen
from evaluation.scores.subsets import DialogueCounts, TaskDialogues, by_task
from evaluation.statistics.per_dialogue import statistic_to_json
from retort.config.values import Values
from retort.run.publishing import STAGE_SCORES, Scores, StageScores
from retort.run.run import Run
from retort.run.score_record import MetricDescription
from retort.run.scoring import annotated
from retort.run.stage import Stage
from retort_core.files import text_hash

log = logging.getLogger(__name__)


def measure_stages(run: Run, systems: Iterable[str], metrics: Mapping[str, Metric]) -> list["Measure"]:
    """Return a stage for each system and configured metric. If none will run, `metrics` may be empty."""
    return [Measure(name, system, metrics) for system in systems for name in run.values["metrics"]]


class Measure(Stage):
    """Scores one system's replies under one metric."""

    splits = ("test", "references")
    revision = 2

    def __init__(self, metric: str, system: str, metrics: Mapping[str, Metric]) -> None:
        self.name, self.needs = f"measure {metric} {system}", [f"test {system}"]
        self.metric, self.system, self.metrics = metric, system, metrics
        self.settings = [f"metrics.{metric}"]

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        hashes = super().file_hashes(run)
        if self.metric in self.metrics:
            hashes[f"metrics.{self.metric}"] = text_hash(str(self.metrics[self.metric].identity))
        return hashes

    def run(self, run: Run) -> Values:
        name, metric = self.metric, self.metrics[self.metric]
        log.info("Measuring %s for %s.", name, self.system)
        predictions = annotated(run.predictions(self.system), run)
        metric.prepare(predictions)
        seen = run.cached(_cached_seen_by_judge)(metric.judge_data) if metric.judge_data else None
        stage_scores = StageScores()
        for task, replies in by_task(predictions).items():
            counts = DialogueCounts.of(replies, {name: metric})
            if name in counts.statistics:
                task_scores = stage_scores.about(self.system, task)
                task_scores.statistics[name] = statistic_to_json(counts.statistics[name])
                task_scores.scores = counts.subset_scores(TaskDialogues.of(replies, {name: seen or {}}))
        description = asdict(MetricDescription.of(metric)) | {"settings": run.values["metrics"][name]}
        stage_scores.describe(name, description if seen is None else description | {"seen": seen})
        return asdict(stage_scores)

    def publish(self, run: Run, scores: Scores) -> None:
        scores.stage_scores = STAGE_SCORES.validate_python(run.result(self.name))


def _cached_seen_by_judge(run: Run) -> Callable[[JudgeData], Seen]:
    """Return `_seen_by_judge` with a cache, since every system has the same test dialogues."""
    return cache(partial(_seen_by_judge, run))


def _seen_by_judge(run: Run, judge_data: JudgeData) -> Seen:
    """Find the test dialogues that a learned metric (a judge) may have been trained on.

    The result maps each such dialogue to its subset for this metric: `leaked` for a near copy of the
    judge's training data, or `clean` (and so not novel) for a paraphrase.
    """
    if run.has_corpus:
        return subsets_changed_by_judge(
            run.corpus, run.evaluated_split, judge_data, run.config.data.leak_threshold
        )
    # A copy of a run may lack its corpus. Then only the hashes of the judge's and the run's training data
    # can be compared. If they differ, no dialogue counts as novel.
    data = run.record["data"]
    if judge_data[0] == data["hashes"]["train"]:
        return {}
    return dict.fromkeys(map(str, range(data["dialogues"][run.evaluated_split])), "clean")
