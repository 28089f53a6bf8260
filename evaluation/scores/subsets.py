"""Scores of each task on all its examples, and on the clean, novel and leaked ones."""

from collections.abc import Iterable, Mapping, Sequence

from evaluation.counts import describe_replies
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.catalogue import METRICS
from evaluation.statistics.significance import DialogueCounts
from evaluation.statistics.units import Seen, resampling_units, with_seen
from evaluation.training_text import TrainingText
from retort_core.text import word_tokens

SUBSETS = ("all", "clean", "novel", "leaked")  # the novel examples are some of the clean ones

TaskScores = dict[str, dict[str, dict[str, float]]]  # task, subset, metric


def split_predictions(predictions: Iterable[Prediction]) -> dict[str, dict[str, list[Prediction]]]:
    """By task, then by subset, leaving out empty subsets."""
    tasks: dict[str, dict[str, list[Prediction]]] = {}
    for row in predictions:
        subsets = tasks.setdefault(row.task, {name: [] for name in SUBSETS})
        for name in filter(row.is_in, SUBSETS):
            subsets[name].append(row)
    return {task: {name: rows for name, rows in subsets.items() if rows} for task, subsets in tasks.items()}


def count_predictions(
    predictions: Sequence[Prediction],
    training: TrainingText | None = None,
    metrics: Mapping[str, Metric] = METRICS,
) -> dict[str, DialogueCounts]:
    """By task. Without `training`, the metrics that need it are left out."""
    return {
        task: DialogueCounts.of(subsets["all"], metrics, training)
        for task, subsets in split_predictions(predictions).items()
    }


def select_subset(
    counts: DialogueCounts, examples: Sequence[Prediction], subset: str, seen: Mapping[str, Seen]
) -> DialogueCounts:
    """Keep a subset of one task's dialogues. `seen` has, by metric, those that are not novel to it."""
    by_metric = {name: resampling_units(with_seen(examples, seen[name]), subset) for name in seen}
    return counts.select(resampling_units(examples, subset), by_metric)


def score_predictions(
    predictions: Sequence[Prediction],
    training: TrainingText | None = None,
    metrics: Mapping[str, Metric] = METRICS,
) -> TaskScores:
    counts = count_predictions(predictions, training, metrics)
    seen = {name: metric.seen_dialogues for name, metric in metrics.items() if metric.seen_dialogues}
    return {
        task: {name: select_subset(counts[task], subsets["all"], name, seen).scores() for name in subsets}
        for task, subsets in split_predictions(predictions).items()
    }


def describe_references(predictions: Sequence[Prediction]) -> TaskScores:
    """The references' own `n`, `dist1`, `dist2` and `length`."""
    return {
        task: {
            name: describe_replies([word_tokens(row.reference) for row in rows])
            for name, rows in subsets.items()
        }
        for task, subsets in split_predictions(predictions).items()
    }
