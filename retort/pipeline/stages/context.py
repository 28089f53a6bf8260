"""The stage that tests whether the model uses its context, by shuffling the contexts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, SplitLoader
from datamodules.shuffling import with_other_contexts
from datamodules.tokens.causal_encoding import encode_split
from evaluation.scores.context_use import context_use
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.training import ranks
from retort.pipeline.loaded_model import loaded_model
from retort.pipeline.stages.batches import each_batch
from retort.run.diagnostics import publish_context_use
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage

_EXAMPLES_PER_TASK = 500


class ContextUse(Stage):
    name = "context"
    settings = ("data.test_labels", "decode.seed", "trainer.precision")
    splits = ("test",)
    revision = 2
    distributed = depends_on_rounding = True

    def run(self, run: Run) -> dict[str, Any]:
        responder = ConfiguredGenerator(
            loaded_model(run).generator, run.tokenizer, run.config.decode, run.config.seed
        )

        def log_probs(title: str, batches: SplitLoader) -> dict[int, float]:
            scores: dict[int, float] = {}

            def score(batch: Batch) -> None:
                scores.update(zip(batch.rows.tolist(), responder.score(batch).tolist(), strict=True))

            each_batch(run, title, score, batches)
            return dict(sorted(pair for of_rank in ranks.gather(scores) for pair in of_rank.items()))

        return check_context(loaded_model(run).data, log_probs)

    def publish(self, run: Run, scores: Scores) -> None:
        publish_context_use(scores, run.result(self.name))


def check_context(
    data: DialogueData, log_probs: Callable[[str, SplitLoader], dict[int, float]]
) -> dict[str, Any]:
    """Compare the perplexity under true and shuffled contexts, for each task.

    The sample has only novel examples, which neither copy nor paraphrase training data. The model may have
    memorised the others. `log_probs(title, batches)` maps each example's index to the log-probability of its
    response, in order of index. `title` labels the progress bar.
    """
    test, rows = data.encoded("test"), data.divided.sample("test", _EXAMPLES_PER_TASK, "novel")
    by_task = {
        task: chosen
        for task, task_rows in test.examples.rows_by_task().items()
        if len(chosen := _balanced(np.intersect1d(rows, task_rows), test.examples.dialogue))
    }
    if not by_task:
        return {}
    rows = np.concatenate(list(by_task.values()))
    shuffled = encode_split(with_other_contexts(test.examples, rows), data.tokenizer, data.settings)
    true_scores = log_probs("True contexts", data.batches("test", rows))
    shuffled_scores = log_probs("Shuffled contexts", data.batches("test", split=shuffled))
    nll = (-np.array(list(scores.values())) for scores in (true_scores, shuffled_scores))
    # For each example: both losses, the response's length, and the id that the bootstrap resamples by.
    columns = (*nll, test.lengths()[rows, 1], test.examples.units()[rows])
    return {
        str(task): {"subset": "novel", **context_use(*(column[np.isin(rows, chosen)] for column in columns))}
        for task, chosen in by_task.items()
    }


def _balanced(rows: np.ndarray, dialogues: np.ndarray) -> np.ndarray:
    """Drop example indices from `rows` until no dialogue has over half of the remaining examples.

    Each example can then get its shuffled context from another dialogue.
    """
    sizes = np.bincount(dialogues[rows], minlength=1)
    return np.setdiff1d(rows, rows[dialogues[rows] == sizes.argmax()][sizes.sum() - sizes.max() :])
