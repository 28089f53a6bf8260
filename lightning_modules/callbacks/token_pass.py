"""What the callbacks of a teacher-forced `trainer.predict` pass share."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import Batch
from lightning_modules.knn_chat import Responder, TokenStates


class TokenPass(Callback):
    def take(self, trainer: Trainer, reader: Responder, outputs: TokenStates, batch: Batch) -> None:
        """Called for each batch of real examples, never for a filler."""
        raise NotImplementedError

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        assert isinstance(pl_module, Responder)
        if not batch.filler:
            self.take(trainer, pl_module, outputs, batch)
