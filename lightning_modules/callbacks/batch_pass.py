"""Callbacks that take in the outputs of a `trainer.predict` pass."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.batch import Batch
from lightning_modules import ranks


class BatchPass(Callback):
    def take(self, trainer: Trainer, outputs: Any, batch: Batch) -> None:
        """Called for each batch of real examples, never for a filler."""
        raise NotImplementedError

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.take(trainer, outputs, batch)


class ByExample(BatchPass):
    """For a step that gives a result per row. After the pass, every process has all of them in `results`."""

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}

    def take(self, trainer: Trainer, outputs: Any, batch: Batch) -> None:
        results = outputs.tolist() if isinstance(outputs, Tensor) else outputs
        self.results.update(zip(batch.rows.tolist(), results, strict=True))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.results = dict(sorted(pair for own in ranks.gather(self.results) for pair in own.items()))
