"""Scores of each task on all its examples, and on the clean, novel and leaked ones."""

from collections.abc import Iterable, Mapping, Sequence

from evaluation.catalogue import METRICS
from evaluation.counts import describe_replies
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.significance import DialogueCounts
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


def score_subsets(predictions: Sequence[Prediction], counts: Mapping[str, DialogueCounts]) -> TaskScores:
    return {
        task: {
            name: counts[task].select(dialogue_positions(subsets["all"], rows)).scores()
            for name, rows in subsets.items()
        }
        for task, subsets in split_predictions(predictions).items()
    }


def score_predictions(
    predictions: Sequence[Prediction],
    training: TrainingText | None = None,
    metrics: Mapping[str, Metric] = METRICS,
) -> TaskScores:
    return score_subsets(predictions, count_predictions(predictions, training, metrics))


def dialogue_positions(examples: Sequence[Prediction], chosen: Sequence[Prediction]) -> list[int]:
    """Where the dialogues of `chosen` stand among those of all a task's `examples`."""
    wanted, dialogues = {row.dialogue for row in chosen}, dict.fromkeys(row.dialogue for row in examples)
    return [position for position, dialogue in enumerate(dialogues) if dialogue in wanted]


def describe_references(predictions: Sequence[Prediction]) -> TaskScores:
    """The references' own `n`, `dist1`, `dist2` and `length`."""
    return {
        task: {
            name: describe_replies([word_tokens(row.reference) for row in rows])
            for name, rows in subsets.items()
        }
        for task, subsets in split_predictions(predictions).items()
    }
