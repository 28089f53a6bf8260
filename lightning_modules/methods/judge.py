"""The LightningModule that trains a judge, a model that scores how well a reply fits its context.

Its data and loss are in `evaluation.judge`. Each batch holds contexts, their true responses and negatives.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from evaluation.judge.contrasts import (
    ContrastiveBatch,
    ContrastiveBatches,
    contrast_loss,
    scores_below_true_reply,
)
from evaluation.judge.network import Contexts, Network
from lightning_modules.settings import OptimSettings
from lightning_modules.training.optimiser import Schedule, make_optimiser

_HEAD_RATE = 10  # the head's learning rate, as a multiple of the encoder's


@dataclass
class _ResumableLoader:
    """The training DataLoader. It starts at the Trainer's current step, so that a fit can resume."""

    contrasts: ContrastiveBatches
    trainer: Trainer

    def __len__(self) -> int:
        return len(self.contrasts)

    def __iter__(self) -> Iterator[ContrastiveBatch]:
        # `yield from` delays reading `global_step`, which Lightning restores after it creates the iterator.
        yield from self.contrasts.from_step(self.trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        """Return no state. Defining this method tells Lightning that the loader can resume."""
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        pass


class JudgeTraining(LightningModule):
    def __init__(self, network: Network, optim: OptimSettings, contrasts: ContrastiveBatches) -> None:
        super().__init__()
        # Turn dropout off. It is slow on a CPU, and training for a single epoch does not need it.
        self.network = network.eval()
        self.optim, self.contrasts = optim, contrasts
        network.encoder.set_attn_implementation("eager")  # faster on short texts
        # Freeze the embeddings. They are most of a small encoder's weights, and a batch uses few of them.
        network.encoder.get_input_embeddings().requires_grad_(False)

    def train_dataloader(self) -> _ResumableLoader:
        return _ResumableLoader(self.contrasts, self.trainer)

    def _logits(self, batch: ContrastiveBatch) -> tuple[Tensor, Tensor]:
        """Return the logits of every text as a reply to every context, and the kind of each such pair.

        The kind says whether the text is the context's true response, or which sort of negative it is.
        """
        vectors, kinds = self.network.embed(batch.texts), torch.from_numpy(batch.kinds).to(self.device)
        return self.network.logits(vectors, Contexts.of(batch.contexts, self.device), vectors[None]), kinds

    def training_step(self, batch: ContrastiveBatch, _: int) -> Tensor:
        return contrast_loss(*self._logits(batch))

    def validation_step(self, batch: ContrastiveBatch, _: int) -> None:
        """Log, for each kind of negative, the percentage that score below the true response."""
        for name, below in scores_below_true_reply(*self._logits(batch)).items():
            if len(below):
                self.log(f"valid/{name}", 100 * below.float().mean(), batch_size=len(below))

    def transfer_batch_to_device(
        self, batch: ContrastiveBatch, device: torch.device, dataloader_idx: int
    ) -> ContrastiveBatch:
        return batch

    def configure_optimizers(self) -> Any:
        head = {"name": "head", "params": self.network.head.parameters(), "lr": _HEAD_RATE * self.optim.lr}
        return make_optimiser(self, [head], self.optim, fused=False)

    def configure_callbacks(self) -> list[Callback]:
        return [Schedule(self.optim)]
