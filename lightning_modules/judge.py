"""Training a judge to tell a dialogue's true reply from wrong ones. No ratings are involved."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.nn.functional import softplus

from datamodules.contrasts import TRUE, UNUSED, WRONG, Contrast
from evaluation.learned.judge import Contexts, Judge
from lightning_modules.optimisation import Schedule, adamw
from lightning_modules.settings import OptimSettings

# Together the wrong replies weigh as much as the true one, so a score of 50 is an even chance.
_SHARES = {"unrelated": 0.55, "other_turn": 0.15, "repeated": 0.15, "garbled": 0.15}
_HEAD_RATE = 10  # times the encoder's


class JudgeTraining(LightningModule):
    def __init__(self, judge: Judge, optim: OptimSettings) -> None:
        super().__init__()
        self.judge, self.optim = judge.eval(), optim  # one epoch needs no dropout, which is slow on a CPU
        judge.encoder.set_attn_implementation("eager")  # the faster on texts so short
        # Most of a small encoder's weights, and few of them occur in a batch.
        judge.encoder.get_input_embeddings().requires_grad_(False)

    def _logits(self, batch: Contrast) -> tuple[Tensor, Tensor, Tensor]:
        """Of every text as a reply to every context, and of the true replies; then the kinds."""
        vectors, kinds = self.judge.embed(batch.texts), torch.from_numpy(batch.kinds).to(self.device)
        logits = self.judge.logits(vectors, Contexts.of(batch.contexts, self.device), vectors[None])
        return logits, logits[kinds == TRUE], kinds

    def training_step(self, batch: Contrast, _: int) -> Tensor:
        logits, true, kinds = self._logits(batch)
        ranking = (logits.masked_fill(kinds == UNUSED, -torch.inf).logsumexp(dim=1) - true).mean()
        # Ranking leaves each context's scale free, and scores are compared across contexts.
        level = softplus(-true).mean()
        for name, share in _SHARES.items():
            wrong = logits[kinds == WRONG[name]]
            level = level + share * softplus(wrong).sum() / max(1, len(wrong))
        return ranking + level

    def validation_step(self, batch: Contrast, _: int) -> None:
        """For each kind, the percentage of wrong replies that score below their context's true one."""
        logits, true, kinds = self._logits(batch)
        for name, kind in WRONG.items():
            if len(below := (logits < true[:, None])[kinds == kind]):
                self.log(f"valid/{name}", 100 * below.float().mean(), batch_size=len(below))

    def transfer_batch_to_device(
        self, batch: Contrast, device: torch.device, dataloader_idx: int
    ) -> Contrast:
        return batch

    def configure_optimizers(self) -> Any:
        head = {"name": "head", "params": self.judge.head.parameters(), "lr": _HEAD_RATE * self.optim.lr}
        return adamw(self.parameters(), [head], self.optim, fused=False)

    def configure_callbacks(self) -> list[Callback]:
        return [Schedule(self.optim)]
