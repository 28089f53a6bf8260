"""The examples and replies of the HTML report, as data for its script, templates/replies.js."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evaluation.predictions import Prediction
from retort.reports.comparison import Comparison
from retort.reports.display import spaced_positions
from retort.reports.entries import Entry
from retort.reports.findings import chosen_metrics, headline_metrics
from retort.reports.per_reply import ReplyStatistics
from retort.reports.replies import read_replies
from retort.run.results import Results

EXAMPLES_PER_TASK = 4000

TextNumber = Callable[[str], int]  # stores a text, and returns its position in the page's list of texts


def reply_data(comparisons: Sequence[Comparison], runs: Sequence[Results]) -> dict[str, Any]:
    """Return each task's examples. Contexts repeat their turns, so each text is stored only once."""
    texts: dict[str, int] = {}

    def number_of(text: str) -> int:
        return texts.setdefault(text, len(texts))

    tasks = [_task(comparison, runs, number_of) for comparison in comparisons]
    return {"texts": list(texts), "tasks": tasks}


def _task(comparison: Comparison, runs: Sequence[Results], number_of: TextNumber) -> dict[str, Any]:
    """Describe one task. The reference is system 0, and the comparison's entries follow it."""
    examples, replies = read_replies(comparison.entries, runs)
    positions = spaced_positions(len(examples), EXAMPLES_PER_TASK)
    metrics = list(dict.fromkeys([*chosen_metrics(comparison), *headline_metrics(comparison)]))
    statistics = ReplyStatistics(comparison, runs)
    scores = {entry: statistics.scores(entry, metrics) for entry in comparison.entries}

    def system(entry: Entry) -> dict[str, Any]:
        rounded = {
            name: [_rounded(values[row]) for row in positions] for name, values in scores[entry].items()
        }
        return {"label": entry.label, "trained": entry.is_trained, "scores": rounded}

    return {
        "title": comparison.title,
        "systems": [{"label": "reference", "trained": False, "scores": {}}, *map(system, comparison.entries)],
        "examples": [
            _example(examples[row], {entry: rows[row] for entry, rows in replies.items()}, number_of)
            for row in positions
        ],
        # The metrics that can sort the examples, and the two systems that the menus start with.
        "metrics": [
            {
                "name": name,
                "title": comparison.metrics[name].title,
                "lowerIsBetter": comparison.metrics[name].higher_is_better is False,
            }
            for name in metrics
            if any(name in by_metric for by_metric in scores.values())
        ],
        "pair": [entry.label for entry in (*comparison.examined[:1], comparison.against)],
        # Each slice's examples, as positions in this page's list.
        "slices": {
            f"{key}={name}": [shown for shown, row in enumerate(positions) if row in part.examples]
            for key, slices in comparison.slices.items()
            for name, part in slices.items()
        },
    }


def _rounded(score: float) -> float | None:
    return round(float(score), 4) if math.isfinite(score) else None


def _example(
    example: Prediction, replies: Mapping[Entry, Prediction], number_of: TextNumber
) -> dict[str, Any]:
    described = {
        "id": example.id,
        "subset": example.subset,
        "context": [number_of(message["content"]) for message in example.messages],
        # The positions of the turns that are a persona or a system prompt.
        "grounding": [turn for turn, message in enumerate(example.messages) if message["role"] == "system"],
        "replies": [number_of(example.reference), *(number_of(row.prediction) for row in replies.values())],
    }
    exemplars = {
        system: [[number_of(shown["context"][-1]), number_of(shown["response"])] for shown in retrieved]
        for system, (entry, reply) in enumerate(replies.items(), start=1)
        if (retrieved := reply.evidence.get("exemplars")) and "+exemplars" in entry.system
    }
    return (described | {"exemplars": exemplars}) if exemplars else described
