"""The stages that turn the systems' replies into metrics.json."""

from collections.abc import Mapping, Sequence

from evaluation.metric import Metric
from evaluation.predictions import write_predictions
from evaluation.scores.subsets import count_predictions
from retort.config.targets import input_files, sections
from retort.config.values import Values
from retort.run.extra_metrics import describe_metric, write_counts
from retort.run.judge_leaks import seen_by_metric
from retort.run.reference_tokens import scored
from retort.run.run import Run
from retort.run.scoring import annotated
from retort.run.stage import Stage
from retort_core.files import text_hash, write_json


class Measure(Stage):
    """One system under the metrics that the config adds, which may take long."""

    settings = ("metrics",)
    splits = ("test", "references")
    revision = 2

    def __init__(self, run: Run, system: str, metrics: Mapping[str, Metric]) -> None:
        self.name, self.system, self.needs = f"measure {system}", system, [f"test {system}"]
        self.metrics = {name: metrics[name] for name in run.values["metrics"]}
        self.files = {
            label: path
            for section in sections(run.values, ["metrics"])
            for label, path in input_files(run.values, section).items()
        }
        self.writes = (f"predictions/counts/{system}.json",)

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        weights = {
            f"metrics.{name}": text_hash(str(metric.identity)) for name, metric in self.metrics.items()
        }
        return super().file_hashes(run) | weights

    def run(self, run: Run) -> None:
        predictions = annotated(run.predictions(self.system), run.divided)
        for metric in self.metrics.values():
            metric.prepare(predictions)
        write_counts(
            run.folder, self.system, count_predictions(predictions, None, self.metrics), self.metrics
        )


class Score(Stage):
    name = "score"
    settings = ("metrics",)
    splits = ("train", "earlier", "test", "references")
    writes = ("metrics.json",)
    revision = 2
    is_shared = False  # `retort measure` may have added to it

    def __init__(
        self,
        systems: list[str],
        scorers: Mapping[str, str],
        metrics: Mapping[str, Metric],
        earlier: Sequence[Stage],
    ) -> None:
        self.scorers = dict(scorers)
        self.systems, self.metrics, self.needs = systems, metrics, [stage.name for stage in earlier]

    def run(self, run: Run) -> None:
        systems = {}
        for system in self.systems:
            stored = run.predictions(system)
            systems[system] = annotated(stored, run.divided)
            if systems[system] != stored:
                write_predictions(run.folder.predictions(system), systems[system])
        content = run.scores() if run.folder.metrics.exists() else {}
        content["perplexity_of"] = self.scorers
        content["labelled_baselines"] = run.has_labelled_examples
        content |= {name: run.result(name) for name in ("context", "lengths") if name in run.stages}
        if "lengths" in content:
            cut = {name: sum("cut" in row.evidence for row in rows) for name, rows in systems.items()}
            content["lengths"]["cut_replies"] = {name: count for name, count in cut.items() if count}
        content = with_metrics(content, self.metrics, run.values["metrics"], run)
        write_json(run.folder.metrics, scored(run, systems, content, self.metrics))


def with_metrics(content: Values, metrics: Mapping[str, Metric], settings: Values, run: Run) -> Values:
    """metrics.json's content, which now describes the metrics with these settings too."""
    described = dict(content.get("metrics", {}))
    for name in settings:
        described[name] = describe_metric(metrics[name], settings[name])
        if judge_data := metrics[name].judge_data:
            described[name]["seen"] = seen_by_metric(run, judge_data)
    return content | ({"metrics": described} if described else {})
