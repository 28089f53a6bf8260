"""A run's own metrics on disk: enough of them for tables and tests, without their code."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from evaluation.metric import Metric, Replies
from evaluation.perplexity import Perplexity
from evaluation.significance import DialogueCounts
from evaluation.tallies import Sums
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json


def describe_metric(metric: Metric, settings: Values) -> Values:
    return {
        "title": metric.title,
        "higher_is_better": metric.higher_is_better,
        "tested": metric.tested,
        "is_mean": type(metric).score is Metric.score,
        "counts_replies": type(metric).counts is Metric.counts and type(metric).tally is Metric.tally,
        "settings": settings,
        "identity": metric.identity,
    }


def write_counts(
    folder: RunFolder, system: str, counts: Mapping[str, DialogueCounts], names: Collection[str]
) -> None:
    """By task and metric, a row for each dialogue."""
    content = _read_counts(folder.counts(system))
    for task, counted in counts.items():
        content[task] = {name: rows for name, rows in content.get(task, {}).items() if name not in names} | {
            name: tally.counts.tolist()
            for name, tally in counted.tallies.items()
            if name in names and isinstance(tally, Sums)
        }
    write_json(folder.counts(system), content, indent=None)


def forget_measures(folder: RunFolder, system: str) -> None:
    """Those of its earlier replies."""
    remove(folder.counts(system))
    if folder.metrics.is_file():
        content = read_json(folder.metrics)
        for subsets in content["systems"].get(system, {}).values():
            for subset, scores in subsets.items():
                subsets[subset] = {
                    name: scores[name]
                    for name in scores
                    if name not in ("perplexity", *content.get("metrics", ()))
                }
        write_json(folder.metrics, content)


class RecordedMetric(Metric):
    """One system's stored counts. A formula other than the mean needs the metric's own `code`."""

    def __init__(
        self, name: str, description: Values, folder: RunFolder, system: str, code: Metric | None
    ) -> None:
        self.name, self.path = name, folder.counts(system)
        self.title, self.higher_is_better = description["title"], description["higher_is_better"]
        self.tested = description["tested"]
        self.formula = self.score if description["is_mean"] else None if code is None else code.score

    def applies(self, replies: Replies) -> bool:
        return self.formula is not None and self._stored(replies) is not None

    def tally(self, replies: Replies) -> Sums:
        counts = np.array(self._stored(replies), dtype=np.float64)
        if counts.ndim != 2 or len(counts) != len(replies.dialogues) or self.formula is None:
            raise UserError(f"{self.path} is damaged: it needs a row of {self.name} for each test dialogue.")
        return Sums(counts, self.formula)

    def _stored(self, replies: Replies) -> list[list[float]] | None:
        return _read_counts(self.path).get(replies[0].task, {}).get(self.name)


def recorded_metrics(
    folder: RunFolder, system: str, content: Values, code: Mapping[str, Metric]
) -> dict[str, Metric]:
    """Those that metrics.json's `content` describes, and the system's perplexity."""
    described, metrics = content.get("metrics", {}), dict[str, Metric]()
    if losses := reference_losses(folder, system, content):
        metrics["perplexity"] = Perplexity(losses)
    return metrics | {
        name: RecordedMetric(name, described[name], folder, system, code.get(name)) for name in described
    }


def unscored_replies(folder: RunFolder, content: Values) -> dict[str, str]:
    """A sentence for each metric that gave some replies no value."""
    names = [
        name for name, described in content.get("metrics", {}).items() if described.get("counts_replies")
    ]
    lacking: dict[str, list[str]] = {}
    for system, tasks in content["systems"].items() if names else ():
        stored = _read_counts(folder.counts(system))
        for name in names:
            measured = [task for task in tasks if name in stored.get(task, ())]
            total = sum(tasks[task]["all"]["n"] for task in measured)
            if count := total - round(sum(row[1] for task in measured for row in stored[task][name])):
                lacking.setdefault(name, []).append(f"{count:,} of {system}'s {total:,}")
    return {
        name: f"Replies that {name} could not score, and leaves out: {', '.join(counts)}."
        for name, counts in lacking.items()
    }


def reference_losses(folder: RunFolder, system: str, content: Values) -> Values:
    """By task, each test example's loss and tokens. A copy of a run may lack them."""
    scorer = content.get("perplexity_of", {}).get(system)
    return _read_counts(folder.result(f"perplexity {scorer}")) if scorer else {}


def _read_counts(path: Path) -> Values:
    """A system that was tested after `retort measure` has none."""
    return read_json(path) if path.exists() else {}
