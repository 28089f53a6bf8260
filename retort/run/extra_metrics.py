"""A run's own metrics on disk: enough of them for tables and tests, without their code."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from evaluation.metric import Metric, Replies
from evaluation.scores.perplexity import LIKELIHOODS, likelihood_statistics
from evaluation.statistics.per_dialogue import Means, Sums, packed
from evaluation.statistics.significance import DialogueCounts
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json

_VALUES = " values"  # ends the key of a metric's values for each reply, beside its sums for each dialogue


def describe_metric(metric: Metric, settings: Values) -> Values:
    return {
        "title": metric.title,
        "higher_is_better": metric.higher_is_better,
        "value_range": [float(end) if math.isfinite(end) else None for end in metric.value_range],
        "tested": metric.tested,
        "is_mean": type(metric).score is Metric.score,
        "counts_replies": type(metric).counts is Metric.counts and type(metric).statistic is Metric.statistic,
        "settings": settings,
        "identity": metric.identity,
    }


def described_range(description: Values) -> tuple[float, float]:
    lowest, highest = description.get("value_range", (None, None))
    return -math.inf if lowest is None else lowest, math.inf if highest is None else highest


def write_counts(
    folder: RunFolder, system: str, counts: Mapping[str, DialogueCounts], names: Collection[str]
) -> None:
    """By task and metric, a row for each dialogue."""
    content = _read_counts(folder.counts(system))
    for task, counted in counts.items():
        earlier = content.get(task, {})
        content[task] = {key: earlier[key] for key in earlier if key.removesuffix(_VALUES) not in names}
        for name, tally in counted.tallies.items():
            if name in names and isinstance(tally, Sums):
                content[task][name] = tally.counts.tolist()
            if name in names and isinstance(tally, Means):
                content[task][name + _VALUES] = packed(tally)["values"]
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
                    if name not in (*LIKELIHOODS, *content.get("metrics", ()))
                }
        write_json(folder.metrics, content)


class RecordedMetric(Metric):
    """One system's stored counts. A formula other than the mean needs the metric's own `code`."""

    def __init__(
        self, name: str, description: Values, folder: RunFolder, system: str, code: Metric | None
    ) -> None:
        self.name, self.path = name, folder.counts(system)
        self.title, self.higher_is_better = description["title"], description["higher_is_better"]
        self.tested, self.value_range = description["tested"], described_range(description)
        self.seen_dialogues = description.get("seen")
        self.has_values = description["is_mean"] and description.get("counts_replies", True)
        self.formula = self.score if description["is_mean"] else None if code is None else code.score

    def applies(self, replies: Replies) -> bool:
        return self.formula is not None and self.name in self._stored(replies)

    def statistic(self, replies: Replies) -> Sums:
        stored, sizes = self._stored(replies), list(map(len, replies.dialogues))
        counts, values = np.array(stored[self.name], dtype=np.float64), stored.get(self.name + _VALUES)
        is_whole = (
            counts.ndim == 2 and len(counts) == len(sizes) and (not values or list(map(len, values)) == sizes)
        )
        if not is_whole or self.formula is None:
            raise UserError(f"{self.path} is damaged: it needs a row of {self.name} for each test dialogue.")
        if not self.has_values:
            return Sums(counts, self.formula)
        return Means.of(values) if values else Means.of_sums(counts, sizes)

    def _stored(self, replies: Replies) -> Values:
        return _read_counts(self.path).get(replies[0].task, {})


def _with_losses(name: str, losses: Values) -> Metric:
    metric = type(LIKELIHOODS[name])()
    vars(metric).update(
        applies=lambda replies: replies[0].task in losses,
        statistic=lambda replies: likelihood_statistics(replies, losses[replies[0].task], True)[name],
    )
    return metric


def recorded_metrics(
    folder: RunFolder, system: str, content: Values, code: Mapping[str, Metric]
) -> dict[str, Metric]:
    """Return the metrics that metrics.json's `content` describes, and the system's likelihood metrics."""
    described, metrics = content.get("metrics", {}), dict[str, Metric]()
    if losses := reference_losses(folder, system, content):
        metrics["perplexity"] = _with_losses("perplexity", losses)
        # A tokenizer that drops text, as an unknown-word token does, would get those bytes for free.
        lossless = [
            task for task, tokens in content.get("reference_tokens", {}).items() if tokens["lossless"]
        ]
        metrics["bits_per_byte"] = _with_losses(
            "bits_per_byte", {task: losses[task] for task in losses if task in lossless}
        )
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
