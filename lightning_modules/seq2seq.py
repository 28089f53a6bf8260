"""Maximum likelihood, and the training step that every method shares."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

from datamodules.batch import Batch, Step
from datamodules.settings import Views
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.settings import OptimSettings
from retort_core.errors import UserError


def lr_factor(step: int, settings: OptimSettings, total_steps: int) -> float:
    """The share of the peak learning rate for the step numbered `step` from 0."""
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "linear":
        return max(0, total_steps - step) / max(1, total_steps - warmup)
    if settings.schedule == "inverse_sqrt":
        return math.sqrt(max(1, warmup) / (step + 1))
    return 1.0


class Seq2Seq(LightningModule):
    """Trains a backbone. A new method overrides `loss_terms`."""

    views = Views()
    # Set from the run's settings. Lightning's own clipping is not open to manual optimisation.
    gradient_clip_val: float | None = None
    seed = 0

    def __init__(self, backbone: Backbone, optim: OptimSettings) -> None:
        super().__init__()
        self.backbone, self.optim = backbone, optim
        # The number of batches in a step follows the examples' lengths, which Lightning cannot accumulate.
        self.automatic_optimization = False
        self._figures: dict[str, Tensor] = {}

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Named terms whose sum is the loss. Each is logged.

        Average with `batch.forward.mean`, which weighs all of a step's tokens alike, whichever batch and
        device they are on.
        """
        forward = batch.forward
        log_probabilities = self.backbone.logits(self.backbone.target_states(forward)).log_softmax(dim=1)
        return {"main": forward.mean(self.token_losses(log_probabilities, forward.target.tokens))}

    def token_losses(self, log_probabilities: Tensor, gold: Tensor) -> Tensor:
        """The negative log-likelihood of each token, with `optim.label_smoothing`."""
        losses, smoothing = nll_loss(log_probabilities, gold, reduction="none"), self.optim.label_smoothing
        return (1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=1) if smoothing else losses

    def observe(self, name: str, share: Tensor) -> None:
        """Log a figure beside the loss terms; the shares of a step's batches and devices are summed."""
        self._figures[name] = self._figures.get(name, 0) + share.detach()

    def training_step(self, step: Step, _: int) -> dict[str, Any]:
        trainer, optimiser = self.trainer, self.optimizers()
        assert not isinstance(optimiser, list)
        # Dropout depends on the step alone, so a resumed run needs no generator state.
        entropy = [self.seed, trainer.global_step, trainer.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self._figures = {}
        for batch in step.batches:
            strategy = trainer.strategy
            waits = batch is not step.batches[-1] and isinstance(strategy, ParallelStrategy)
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                terms = self.loss_terms(batch)
                loss = torch.stack(list(terms.values())).sum()
                self.manual_backward(loss * trainer.world_size)  # DDP averages over devices
            for name, term in {"loss": loss, **terms}.items():
                self.observe(name, term)
        figures = dict(zip(self._figures, torch.stack(list(self._figures.values())).tolist(), strict=True))
        self._require_finite("loss", figures["loss"])
        lr = self.optim.lr * lr_factor(trainer.global_step, self.optim, trainer.max_steps)
        for group in optimiser.param_groups:
            group["lr"] = lr
        optimiser.step()
        optimiser.zero_grad()
        return {"figures": figures, "lr": lr}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.gradient_clip_val or math.inf)
        if not self._scales_gradients:  # with float16, an overflow only skips the step
            self._require_finite("gradient", float(norm))

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} is {value} at step {self.trainer.global_step + 1}. Earlier checkpoints "
                "are kept. Try a lower optim.lr, or trainer.precision=32-true."
            )

    @property
    def _scales_gradients(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def validation_step(self, batch: Batch, _: int) -> dict[str, Tensor]:
        """Each example's negative log-likelihood and token count, under the part that generates."""
        target = batch.forward.target
        logits = self.backbone.logits(self.backbone.target_states(batch.forward))
        losses = cross_entropy(logits, target.tokens, reduction="none")
        padded = losses.new_zeros(target.mask.shape).masked_scatter(target.mask, losses)
        return {"nll": padded.sum(dim=1), "tokens": target.lengths}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1]},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(
            groups,
            lr=self.optim.lr,
            betas=(self.optim.betas[0], self.optim.betas[1]),
            eps=self.optim.eps,
            weight_decay=self.optim.weight_decay,
            # A fused optimiser unscales inside its step, too late for clipping.
            fused=not self._scales_gradients,
        )
