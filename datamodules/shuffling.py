"""Responses paired with the wrong contexts, to see whether a model reads its context at all."""

from dataclasses import replace

import numpy as np

from datamodules.dialogue import LABELS
from datamodules.examples import Examples
from datamodules.queries import dialogue_of, queries_of


def with_other_contexts(examples: Examples, rows: np.ndarray) -> Examples:
    """Return the examples at the sorted indices `rows`, each with the context of another example.

    Each task's list of contexts is rotated by half its length. Every context is used once, and it
    comes from another dialogue, unless one dialogue has most of the examples. A response keeps its topic, act
    and emotion labels.
    """
    dialogues = []
    for task, task_rows in examples.rows_by_task().items():
        chosen = np.intersect1d(task_rows, rows)
        queries = queries_of(examples, chosen, LABELS)
        for row, query, other_index in zip(
            chosen, queries, np.roll(range(len(chosen)), len(chosen) // 2), strict=True
        ):
            dialogues.append(
                dialogue_of(replace(queries[other_index], labels=query.labels), task, examples.response(row))
            )
    response_turns = np.array([dialogue.grounded + len(dialogue) - 1 for dialogue in dialogues])
    return Examples(dialogues, examples.tasks, examples.task[rows], np.arange(len(rows)), response_turns)
