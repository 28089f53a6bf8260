"""Responses paired with the wrong contexts, to see whether a model reads its context at all."""

from dataclasses import replace

import numpy as np

from datamodules.examples import Examples


def with_other_contexts(examples: Examples, rows: np.ndarray) -> Examples:
    """The examples in sorted `rows`, each after the past of the one half-way round its task's list.

    So every past is still used once, and in another dialogue unless one has most of the examples.
    A response keeps its labels.
    """
    dialogues, turns = [], []
    for task, task_rows in examples.rows_by_task().items():
        own = np.intersect1d(task_rows, rows)
        for row, other in zip(own, np.roll(own, len(own) // 2), strict=True):
            dialogue, turn = examples.dialogues[examples.dialogue[row]], examples.turn[row]
            text = (*examples.past(other), examples.response(row))
            acts, emotions = (
                labels and (labels[turn],) * len(text) for labels in (dialogue.acts, dialogue.emotions)
            )
            persona = examples.dialogues[examples.dialogue[other]].has_persona
            dialogues.append(
                replace(
                    dialogue,
                    utterances=dict.fromkeys(task, text),
                    acts=acts,
                    emotions=emotions,
                    has_persona=persona,
                )
            )
            turns.append(len(text) - 1)
    return Examples(dialogues, examples.tasks, examples.task[rows], np.arange(len(rows)), np.array(turns))
