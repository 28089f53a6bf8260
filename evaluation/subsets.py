"""Scores of each task on all its examples, on the clean ones and on the leaked ones."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from evaluation.counts import describe_replies
from evaluation.predictions import Prediction
from retort_core.text import word_tokens

SUBSETS = ("all", "clean", "leaked")

TaskScores = dict[str, dict[str, dict[str, float]]]  # task, subset, metric


def split_predictions(predictions: Iterable[Prediction]) -> dict[str, dict[str, list[Prediction]]]:
    """By task, then by subset, leaving out empty subsets."""
    tasks: dict[str, dict[str, list[Prediction]]] = {}
    for row in predictions:
        subsets = tasks.setdefault(row.task, {name: [] for name in SUBSETS})
        subsets["all"].append(row)
        subsets["leaked" if row.leaked else "clean"].append(row)
    return {task: {name: rows for name, rows in subsets.items() if rows} for task, subsets in tasks.items()}


def score_predictions(
    predictions: Sequence[Prediction], training_responses: Mapping[str, Collection[str]] | None = None
) -> TaskScores:
    """Scores in this process alone, so that one rank can score what all have gathered.

    `training_responses`, keyed by language, adds `verbatim`: the percentage of replies found among them.
    """
    known = {
        language: {_spelling(response) for response in set(training_responses[language])}
        for language in {row.language for row in predictions}
        if training_responses is not None and language in training_responses
    }
    scores: TaskScores = {}
    for task, subsets in split_predictions(predictions).items():
        language = subsets["all"][0].language
        scores[task] = _score_subsets(subsets, language)
        if language in known:
            for name, rows in subsets.items():
                repeats = sum(_spelling(row.prediction) in known[language] for row in rows)
                scores[task][name]["verbatim"] = 100 * repeats / len(rows)
    return scores


def describe_references(predictions: Sequence[Prediction]) -> TaskScores:
    """The references' own `n`, `dist1`, `dist2` and `length`."""
    return {
        task: {
            name: describe_replies([word_tokens(row.reference) for row in rows])
            for name, rows in subsets.items()
        }
        for task, subsets in split_predictions(predictions).items()
    }


def _score_subsets(subsets: Mapping[str, list[Prediction]], language: str) -> dict[str, dict[str, float]]:
    from evaluation.metrics import ReplyScores  # brings torch, which readers of saved scores do without

    metrics = {name: ReplyScores(language, sync_on_compute=False) for name in subsets}
    metrics["all"].update([], [])  # merging alone does not count as an update
    for name in subsets.keys() - {"all"}:
        rows = subsets[name]
        metrics[name].update([row.prediction for row in rows], [row.reference for row in rows])
        metrics["all"].merge_state(metrics[name])
    return {
        name: {key: value.item() for key, value in metric.compute().items()}
        for name, metric in metrics.items()
    }


def _spelling(text: str) -> str:
    return " ".join(word_tokens(text))
