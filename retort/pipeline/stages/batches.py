"""Running a stage's batches under `Trainer.test`, divided between the run's processes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import SplitLoader
from evaluation.metrics import SubsetScores
from evaluation.scores.catalogue import METRICS
from lightning_modules.callbacks.scores import TestScores, subset_scores
from lightning_modules.training import ranks
from retort.messages import shows_scores
from retort.pipeline.devices import advising_on_memory
from retort.pipeline.loaded_model import loaded_model
from retort.pipeline.trainers import make_trainer
from retort.run.run import Run

log = logging.getLogger(__name__)

_PRINTED = ("bleu2", "dist2")
# Word F1 is logged through Lightning but not printed, because it is easily mistaken for the report's F1-gain.
_LOGGED = (*_PRINTED, "f1_word")


class _StepModule(LightningModule):
    def __init__(self, step: Callable[[Any], Any]) -> None:
        super().__init__()
        self.step = step

    def test_step(self, batch: Any, _: int) -> Any:
        return self.step(batch)


def _run_test_loop(
    run: Run,
    title: str,
    step: Callable[[Any], Any],
    loader: Any,
    callbacks: Sequence[Callback] = (),
    host: Run | None = None,
) -> None:
    """Run the model of `run` in its precision, on the devices of `host`, which by default is the same run."""
    host = host or run
    trainer = make_trainer(
        replace(host.config.trainer, precision=run.precision), title, [*callbacks], host.folder
    )
    with advising_on_memory(host, title, loaded_model(run).costs):
        trainer.test(_StepModule(step), loader, verbose=False)


def each_batch(run: Run, title: str, step: Callable[[Batch], None], batches: SplitLoader) -> None:
    """Call `step` with each of this process's batches, after moving the batch to the device.

    Filler batches, which are dummies that keep the processes synchronised, are skipped.
    """
    _run_test_loop(run, title, lambda batch: None if batch.filler else step(batch), batches)


def run_batches_of_rank(
    run: Run,
    title: str,
    step: Callable[[Any], Any],
    batches: Sequence[Any],
    callbacks: Sequence[Callback] = (),
    host: Run | None = None,
) -> None:
    """Call `step` with this process's share of the batches. The callbacks get its results as `outputs`."""
    # The loader yields batch indices. A process with no batch gets an out-of-range index, because Lightning
    # would skip the hooks of a process with an empty loader, and the other processes would wait for it.
    indices = list(range(ranks.rank(), max(len(batches), ranks.count()), ranks.count()))
    _run_test_loop(
        run,
        title,
        lambda index: step(batches[index]) if index < len(batches) else {},
        indices,
        callbacks,
        host,
    )


class SystemScores(TestScores):
    """Logs a system's main test scores as soon as it has replied, which may be hours before the report."""

    def __init__(self, run: Run, system: str) -> None:
        super().__init__({name: METRICS[name] for name in _LOGGED}, system)
        self.divided, self.split = run.divided, run.evaluated_split

    def make_metric(self, trainer: Trainer) -> SubsetScores:
        return subset_scores(self.divided, "test", range(len(self.divided.examples["test"])), self.metrics)

    def replies_in(self, outputs: Any, batch: Any) -> list[tuple[int, str]]:
        return [(number, reply.text) for number, reply in outputs.items()]

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shown = []
        for name in _PRINTED:
            logged = trainer.callback_metrics.items()
            if by_task := [float(score) for key, score in logged if key.endswith(f"/novel/{name}")]:
                shown.append(f"{METRICS[name].title} {fmean(by_task):.2f}")
        if shown and shows_scores(self.split):
            verb = "Validated" if self.split == "valid" else "Tested"
            log.info("%s %s: %s (novel examples, mean over tasks).", verb, self.system, ", ".join(shown))
