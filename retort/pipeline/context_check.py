"""The stage that asks whether the model uses its context."""

from collections.abc import Callable
from typing import Any

import numpy as np

from datamodules.datamodule import DialogueData
from datamodules.loaders import SplitLoader
from datamodules.shuffling import with_other_contexts
from datamodules.tokens.causal_encoding import encode_split
from evaluation.context_use import context_use

_EXAMPLES_PER_TASK = 500


def check_context(
    data: DialogueData, scored: Callable[[str, SplitLoader], dict[int, float]]
) -> dict[str, Any]:
    """By task, for a sample of the novel test examples: on a copy, a context recalls its response.

    `scored` gives the log-probability of each example of a pass, in order.
    """
    test, rows = data.encoded("test"), data.divided.sample("test", _EXAMPLES_PER_TASK, "novel")
    by_task = {
        task: chosen
        for task, own in test.examples.rows_by_task().items()
        if len(chosen := _balanced(np.intersect1d(rows, own), test.examples.dialogue))
    }
    if not by_task:
        return {}
    rows = np.concatenate(list(by_task.values()))
    shuffled = encode_split(with_other_contexts(test.examples, rows), data.tokenizer, data.settings)
    true = scored("True contexts", data.batches("test", rows))
    other = scored("Shuffled contexts", data.batches("test", split=shuffled))
    nll = (-np.array(list(scores.values())) for scores in (true, other))
    columns = (*nll, test.lengths()[rows, 1], test.examples.dialogue[rows])
    return {
        str(task): {"subset": "novel", **context_use(*(column[np.isin(rows, own)] for column in columns))}
        for task, own in by_task.items()
    }


def _balanced(rows: np.ndarray, dialogues: np.ndarray) -> np.ndarray:
    """With no more examples of one dialogue than of all the others, which lend it their contexts."""
    sizes = np.bincount(dialogues[rows], minlength=1)
    return np.setdiff1d(rows, rows[dialogues[rows] == sizes.argmax()][sizes.sum() - sizes.max() :])
