"""The examples and replies of the HTML report, as data for its script, templates/replies.js."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evaluation.predictions import Prediction
from retort.reports.comparison import Comparison
from retort.reports.display import spaced_positions
from retort.reports.entries import Entry
from retort.reports.headlines import chosen_metrics, headline_metrics
from retort.reports.per_reply import ReplyStatistics
from retort.reports.replies import read_replies
from retort.run.results import Results

EXAMPLES_PER_TASK = 4000

TextIndexer = Callable[[str], int]  # stores a text, and returns its position in the page's list of texts


def reply_data(comparisons: Sequence[Comparison], runs: Sequence[Results]) -> dict[str, Any]:
    """Return each task's examples. Many contexts share turns, so examples hold indices into `texts`."""
    texts: dict[str, int] = {}

    def text_index(text: str) -> int:
        return texts.setdefault(text, len(texts))

    tasks = [_task(comparison, runs, text_index) for comparison in comparisons]
    return {"texts": list(texts), "tasks": tasks}


def _task(comparison: Comparison, runs: Sequence[Results], text_index: TextIndexer) -> dict[str, Any]:
    """Describe one task. The reference is system 0, and the comparison's entries follow it."""
    examples, replies = read_replies(comparison.entries, runs)
    positions = spaced_positions(len(examples), EXAMPLES_PER_TASK)
    metrics = list(dict.fromkeys([*chosen_metrics(comparison), *headline_metrics(comparison)]))
    statistics = ReplyStatistics(comparison, runs)
    scores = {entry: statistics.scores(entry, metrics) for entry in comparison.entries}

    def describe_system(entry: Entry) -> dict[str, Any]:
        rounded = {
            name: [_rounded(values[row]) for row in positions] for name, values in scores[entry].items()
        }
        return {"label": entry.label, "trained": entry.is_trained, "scores": rounded}

    return {
        "title": comparison.title,
        "systems": [
            {"label": "reference", "trained": False, "scores": {}},
            *map(describe_system, comparison.entries),
        ],
        "examples": [
            _example(examples[row], {entry: rows[row] for entry, rows in replies.items()}, text_index)
            for row in positions
        ],
        # The metrics that the page can sort the examples by.
        "metrics": [
            {
                "name": name,
                "title": comparison.metrics[name].title,
                "lowerIsBetter": comparison.metrics[name].higher_is_better is False,
            }
            for name in metrics
            if any(name in by_metric for by_metric in scores.values())
        ],
        # The two systems that the page's sort menus start with.
        "pair": [entry.label for entry in (*comparison.examined[:1], comparison.against)],
        # Each slice's examples, as positions in this page's list.
        "slices": {
            f"{key}={name}": [index for index, row in enumerate(positions) if row in part.examples]
            for key, slices in comparison.slices.items()
            for name, part in slices.items()
        },
    }


def _rounded(score: float) -> float | None:
    return round(float(score), 4) if math.isfinite(score) else None


def _example(
    example: Prediction, replies: Mapping[Entry, Prediction], text_index: TextIndexer
) -> dict[str, Any]:
    described = {
        "id": example.id,
        "subset": example.subset,
        "context": [text_index(message["content"]) for message in example.messages],
        # The positions of the turns that are a persona or a system prompt.
        "grounding": [turn for turn, message in enumerate(example.messages) if message["role"] == "system"],
        "replies": [text_index(example.reference), *(text_index(row.prediction) for row in replies.values())],
    }
    exemplars = {
        system: [[text_index(pair["context"][-1]), text_index(pair["response"])] for pair in retrieved]
        for system, (entry, reply) in enumerate(replies.items(), start=1)
        if (retrieved := reply.evidence.get("exemplars")) and "+exemplars" in entry.system
    }
    return (described | {"exemplars": exemplars}) if exemplars else described
