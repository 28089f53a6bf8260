"""The stage that asks whether the model uses its context."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from datamodules.datamodule import DialogueData, Pass
from datamodules.settings import Views
from datamodules.shuffling import with_other_contexts
from datamodules.tokens.encoding import EncodedSplit
from evaluation.context_use import context_use
from lightning_modules.callbacks.likelihood import Likelihoods

_EXAMPLES_PER_TASK = 500


def check_context(data: DialogueData, predict: Callable[[str, Callback, Pass], None]) -> dict[str, Any]:
    """By task, for a sample of the clean test examples: on a leaked one, a context recalls its response."""
    test, leaked = data.encoded("test"), data.leaked("test")
    by_task = test.examples.rows_by_task()
    subset = "all" if any(leaked[own].all() for own in by_task.values()) else "clean"
    rows = data.sample("test", _EXAMPLES_PER_TASK, subset)
    for task, own in list(by_task.items()):
        sizes = np.bincount(test.examples.dialogue[np.intersect1d(rows, own)])
        if sizes.max() > sizes.sum() // 2:  # too few other dialogues to take contexts from
            rows = np.setdiff1d(rows, by_task.pop(task))
    if not by_task:
        return {}
    shuffled = EncodedSplit(with_other_contexts(test.examples, rows), data.tokenizer, data.settings, Views())
    true, other = Likelihoods(len(test.examples)), Likelihoods(len(rows))
    predict("True contexts", true, data.batches("test", rows))
    predict("Shuffled contexts", other, data.batches_of(shuffled))
    columns = (true.nll[rows], other.nll, test.lengths()[rows, 1], test.examples.dialogue[rows])
    return {
        str(task): {"subset": subset, **context_use(*(column[np.isin(rows, own)] for column in columns))}
        for task, own in by_task.items()
    }
