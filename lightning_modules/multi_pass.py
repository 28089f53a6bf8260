"""The optimiser step of a LightningModule whose steps each take a varying number of passes.

A pass is the forward and backward computation of one batch. A step has as many batches as its examples need
to fit in memory.
"""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules.batch import Batch, Step
from lightning_modules.inference.seeding import seed_torch
from lightning_modules.model_spec import ModelSpec
from retort_core.errors import DivergenceError
from retort_core.lightning_internals import total_batch_index


class MultiPassModule(LightningModule):
    """Runs a step's passes, clips the gradients, and stops training if they are not finite."""

    spec: ModelSpec

    def __init__(self) -> None:
        super().__init__()
        self._figures: dict[str, Tensor] = {}  # the values that `observe` has summed in this step

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def _phase_number(self) -> int:
        """The index of the phase of training. Each phase draws different random numbers."""
        raise NotImplementedError

    def observe(self, name: str, share: Tensor) -> None:
        """Log a value alongside the loss terms.

        Args:
            name: The value is logged as `train/NAME`.
            share: This batch's part of the value, a scalar. The parts are summed over all of a step's batches
                and devices.
        """
        self._figures[name] = self._figures.get(name, 0) + share.detach()

    def training_step(self, step: Step, _: int) -> dict[str, Any]:
        trainer = self.trainer
        # Reseed at every step, so that a resumed run draws the same dropout masks without saved RNG state.
        seed_torch(self.spec.seed, total_batch_index(trainer), trainer.global_rank, self._phase_number)
        self._figures = {}
        # The number of passes in a step depends on its examples' lengths, but Lightning can only accumulate a
        # fixed number. So the earlier backward passes run here, and Lightning gets the last pass's loss. Only
        # that backward pass synchronises the gradients. Multiplying by the world size undoes DDP's averaging
        # over devices.
        for batch in step.batches[:-1]:
            loss = self._loss(batch) * trainer.world_size / trainer.accumulate_grad_batches
            trainer.strategy.backward(loss, None)
        return {"loss": self._loss(step.batches[-1]) * trainer.world_size, "figures": self._figures}

    def _loss(self, batch: Batch) -> Tensor:
        terms = self.loss_terms(batch)
        loss = torch.stack(list(terms.values())).sum()
        for name, term in {"loss": loss, **terms}.items():
            self.observe(name, term)
        return loss

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """Do nothing.

        Lightning calls this after `training_step`, which would erase the earlier passes' gradients.
        """

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)
        # Under DDP, the gradients are views of DDP's buckets. Reallocating them would double their memory.
        optimizer.zero_grad(set_to_none=self.trainer.world_size == 1)

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the gradients. The Trainer's `gradient_clip_val`, if set, overrides that of `self.spec`."""
        limit = self.spec.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), math.inf if by_value else limit or math.inf)
        if by_value and limit:
            torch.nn.utils.clip_grad_value_(self.parameters(), limit)
        loss, gradient_norm = torch.stack([self._figures["loss"], norm]).tolist()
        self._require_finite("loss", loss)
        if not self._scales_gradients:  # with float16, an overflow only skips the step
            self._require_finite("gradient", gradient_norm)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"The {what} is {value} at step {self.trainer.global_step + 1}. Earlier checkpoints "
                "are kept. Try a lower optim.lr, or trainer.precision=32-true."
            )

    @property
    def _scales_gradients(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None
