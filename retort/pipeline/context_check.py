"""The stage that asks whether the model uses its context."""

from collections.abc import Callable
from typing import Any

import numpy as np

from datamodules.datamodule import DialogueData
from datamodules.loaders import Pass
from datamodules.shuffling import with_other_contexts
from datamodules.tokens.causal_encoding import encode_split
from evaluation.context_use import context_use

_EXAMPLES_PER_TASK = 500


def check_context(data: DialogueData, scored: Callable[[str, Pass], dict[int, float]]) -> dict[str, Any]:
    """By task, for a sample of the clean test examples: on a leaked one, a context recalls its response.

    `scored` gives the log-probability of each example of a pass, in order.
    """
    test, leaked = data.encoded("test"), data.divided.in_subset("test", "leaked")
    by_task = test.examples.rows_by_task()
    subset = "all" if any(leaked[own].all() for own in by_task.values()) else "clean"
    rows = data.divided.sample("test", _EXAMPLES_PER_TASK, subset)
    for task, own in list(by_task.items()):
        sizes = np.bincount(test.examples.dialogue[np.intersect1d(rows, own)])
        if sizes.max() > sizes.sum() // 2:  # too few other dialogues to take contexts from
            rows = np.setdiff1d(rows, by_task.pop(task))
    if not by_task:
        return {}
    shuffled = encode_split(with_other_contexts(test.examples, rows), data.tokenizer, data.settings)
    true = scored("True contexts", data.batches("test", rows))
    other = scored("Shuffled contexts", data.batches("test", split=shuffled))
    nll = (-np.array(list(scores.values())) for scores in (true, other))
    columns = (*nll, test.lengths()[rows, 1], test.examples.dialogue[rows])
    return {
        str(task): {"subset": subset, **context_use(*(column[np.isin(rows, own)] for column in columns))}
        for task, own in by_task.items()
    }
