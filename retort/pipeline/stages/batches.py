"""A stage's work, batch by batch under a Trainer, shared out between the job's processes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule

from datamodules.batch import Batch
from datamodules.loaders import SplitLoader
from lightning_modules.training import ranks
from retort.pipeline.trainers import make_trainer
from retort.run.devices import advising_on_memory
from retort.run.run import Run


class _Steps(LightningModule):
    def __init__(self, step: Callable[[Any], None]) -> None:
        super().__init__()
        self.step = step

    def predict_step(self, batch: Any, number: int) -> int:
        self.step(batch)
        return number  # Lightning warns of None


def _predict(run: Run, title: str, step: Callable[[Any], None], loader: Any) -> None:
    trainer = make_trainer(replace(run.config.trainer, precision=run.precision), title, [], run.folder)
    with advising_on_memory(run, title, run.model.costs):
        trainer.predict(_Steps(step), loader, return_predictions=False)


def each_batch(run: Run, title: str, step: Callable[[Batch], None], batches: SplitLoader) -> None:
    """`step` gets this process's batches, on its device."""
    _predict(run, title, lambda batch: None if batch.filler else step(batch), batches)


def map_batches(run: Run, title: str, step: Callable[[Any], Any], batches: Sequence[Any]) -> list[Any]:
    """Every process gets the result of every batch, in order."""
    results: dict[int, Any] = {}

    def take(number: int) -> None:
        if number < len(batches):
            results[number] = step(batches[number])

    # Lightning would skip the hooks of a process with no batch, and the others would wait for it.
    numbers = range(ranks.rank(), max(len(batches), ranks.count()), ranks.count())
    _predict(run, title, take, list(numbers))
    gathered = {number: result for share in ranks.gather(results) for number, result in share.items()}
    return [gathered[number] for number in range(len(batches))]
