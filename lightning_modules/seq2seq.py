"""Maximum likelihood, and the LightningModule that every method extends."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.nn.functional import nll_loss

from datamodules.batch import Batch, Step
from datamodules.datamodule import BatchSpec, DialogueData
from datamodules.settings import DataSettings, Views
from evaluation.predictions import Prediction
from lightning_modules.backbones.backbone import Backbone, Shape, StockBackbone
from lightning_modules.callbacks.curves import TrainingCurves
from lightning_modules.callbacks.scores import (
    TestScores,
    ValidationLoss,
    ValidationScores,
    as_predictions,
    paired,
)
from lightning_modules.inference.generator import Generator, Responder
from lightning_modules.inference.seeding import child_seeds, seed_torch, seeded
from lightning_modules.model_spec import ModelSpec
from lightning_modules.phases import Phase, SetAside
from lightning_modules.saving import load_method
from lightning_modules.settings import OptimSettings
from lightning_modules.training.memory import inference_costs, training_costs
from lightning_modules.training.optimiser import Schedule, adamw
from retort_core.errors import UserError, require_choice
from retort_core.lightning_internals import attached_trainer, total_batch_index


def smoothed_losses(log_probabilities: Tensor, gold: Tensor, smoothing: float) -> Tensor:
    losses = nll_loss(log_probabilities, gold, reduction="none")
    return (1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=1) if smoothing else losses


class Seq2Seq(LightningModule):
    """Trains a backbone. A new method overrides `loss_terms`, and the `configure_` hooks that it needs.

    Args:
        backbone: The model that the `model` settings describe.
        optim: The `optim` settings.

    Attributes:
        backbone: That model.
        views: What the training batches must hold beside `batch.forward`.
        needs_encoder: True for a method that cannot use a causal model.
        takes_pretrained: False for a method that builds another network in place of its backbone.
        memory_factor: A pass holds so many times the activations of a plain one.
        training_phase: The name of the phase that is being trained, or None before `begin_phase`.
    """

    views = Views()
    needs_encoder = False
    takes_pretrained = True
    memory_factor: float = 1
    training_phase: str | None = None

    def __init__(self, backbone: Backbone, optim: OptimSettings) -> None:
        super().__init__()
        self.backbone, self.optim = backbone, optim
        self.spec = ModelSpec(type(self), optim, tokenizer=backbone.tokenizer)
        self._figures: dict[str, Tensor] = {}
        self._set_aside: SetAside | None = None
        self._optim_changes: Mapping[str, Any] = {}

    # What a method may override.

    @classmethod
    def check_settings(cls, shape: Shape, data: DataSettings, options: Any) -> None:
        """Refuse settings that cannot work, before any data or weights load.

        Args:
            shape: What is known of the backbone.
            data: The `data` settings.
            options: The method's own options, or None if its constructor takes none.

        Raises:
            UserError: Naming the setting to change.
        """
        shape.require_room(data, cls.views if isinstance(cls.views, Views) else Views())

    def before_fit(self, data: DialogueData) -> None:
        """See the training data. Whatever generation needs of it must go into parameters or buffers.

        Args:
            data: The DataModule, which is set up.
        """

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Work out the loss of one batch.

        Average with `batch.forward.mean`, which weighs all of a step's tokens alike, whichever batch and
        device they are on.

        Args:
            batch: Training examples, with the method's `views`.

        Returns:
            Named scalars whose sum is the loss. Each is logged.
        """
        forward = batch.forward
        log_probabilities = self.backbone.logits(self.backbone.target_states(forward)).log_softmax(dim=1)
        return {"main": forward.mean(self.token_losses(log_probabilities, forward.target.tokens))}

    def configure_generator(self) -> Generator:
        """Choose what validation, test and chat reply through.

        Returns:
            A generator that is made of this method's own modules.
        """
        return self.backbone

    def configure_groups(self) -> list[dict[str, Any]]:
        """Give some parameters optimiser settings of their own.

        Returns:
            Groups as torch's optimisers take them, such as `{"name": "prior", "params": ..., "lr": 1e-2}`.
        """
        return []

    def configure_phases(self) -> list[Phase]:
        """Divide training into fits.

        Returns:
            The phases in order. The last trains what is tested; the others are validated by their loss.
        """
        return [Phase("main", [self])]

    def configure_companions(self) -> dict[str, StockBackbone]:
        """Save further models with the best checkpoint, for a reranker.

        Returns:
            The models by name.
        """
        return {}

    # What a method may call.

    def token_losses(self, log_probabilities: Tensor, gold: Tensor) -> Tensor:
        """Work out each token's negative log-likelihood, with `optim.label_smoothing`.

        Args:
            log_probabilities: (tokens, vocabulary).
            gold: (tokens,), the true ids.

        Returns:
            (tokens,).
        """
        return smoothed_losses(log_probabilities, gold, self.phase_optim.label_smoothing)

    def example_seeds(self, batch: Batch) -> np.ndarray:
        """Give seeds for draws that must not depend on which batch and device an example is on.

        Args:
            batch: The examples.

        Returns:
            (rows,), integers that are new in each epoch of training.
        """
        return child_seeds(batch.rows, self.spec.seed, 1 + self.current_epoch * self.training)

    def observe(self, name: str, share: Tensor) -> None:
        """Log a figure beside the loss terms.

        Args:
            name: It is logged as `train/NAME`.
            share: A scalar. The shares of a step's batches and devices are summed.
        """
        self._figures[name] = self._figures.get(name, 0) + share.detach()

    def begin_phase(self, name: str) -> None:
        """Make the next fit train one phase.

        Args:
            name: That of one of `configure_phases()`.
        """
        phases = {phase.name: phase for phase in self.configure_phases()}
        require_choice("The phase", name, phases)
        if self._set_aside is not None:
            self._set_aside.restore()
        self.training_phase, self._set_aside = name, SetAside(self, phases[name])
        self._optim_changes = phases[name].optim

    # Lightning's hooks.

    def training_step(self, step: Step, _: int) -> dict[str, Any]:
        trainer = self.trainer
        # Dropout depends on the step alone, so a resumed run needs no generator state.
        seed_torch(self.spec.seed, total_batch_index(trainer), trainer.global_rank, self._phase_number)
        self._figures = {}
        # A step's number of passes follows its examples' lengths, which Lightning cannot accumulate. It gets
        # the last pass's loss, and only that backward pass is synchronised. DDP averages over the devices.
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
        """Lightning would clear the gradients after `training_step`, and lose those of its earlier passes."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)
        # Under DDP the gradients are views of its buckets, and new ones would take as much memory again.
        optimizer.zero_grad(set_to_none=self.trainer.world_size == 1)

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """The Trainer's own limit, if it has one, goes before the setting."""
        limit = self.spec.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), math.inf if by_value else limit or math.inf)
        if by_value and limit:
            torch.nn.utils.clip_grad_value_(self.parameters(), limit)
        loss, size = torch.stack([self._figures["loss"], norm]).tolist()
        self._require_finite("loss", loss)
        if not self._scales_gradients:  # with float16, an overflow only skips the step
            self._require_finite("gradient", size)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} is {value} at step {self.trainer.global_step + 1}. Earlier checkpoints "
                "are kept. Try a lower optim.lr, or trainer.precision=32-true."
            )

    def validation_step(self, batch: Batch, _: int) -> dict[str, Tensor]:
        if not self._validates_by_loss:
            return {"nll": -self.responder().score(batch)}
        with seeded(self.device, self.spec.seed, batch.number):
            return {"loss": torch.stack(list(self.loss_terms(batch).values())).sum()}

    def test_step(self, batch: Batch, _: int) -> dict[str, list[str]]:
        return {"replies": self.responder().reply(batch)}

    def predict_step(self, batch: Batch, _: int) -> list[Prediction]:
        loader: Any = self.trainer.predict_dataloaders
        replies = self.responder().reply(batch)
        return as_predictions(loader.data, loader.name, paired(batch, replies))

    def configure_optimizers(self) -> Any:
        # A fused optimiser unscales inside its step, too late for clipping.
        fused = not self._scales_gradients
        return adamw(self.parameters(), self.configure_groups(), self.phase_optim, fused)

    def configure_callbacks(self) -> list[Callback]:
        """Retort's part of the loop is in callbacks, which leaves the module's own hooks to a method."""
        early, metrics = self.training_phase if self._validates_by_loss else None, self.spec.metrics
        validation = ValidationLoss(early) if early else ValidationScores(self.responder, metrics)
        training = [Schedule(self.phase_optim), TrainingCurves(early)]
        return [*training, validation, TestScores(metrics)]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.spec.backbone is not None:
            checkpoint["blueprint"] = self.spec.saved()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        strict: bool | None = None,
        weights_only: Any = None,
    ) -> Any:
        """Rebuild a method. It needs no config, corpus or base model.

        Args:
            checkpoint_path: A run's checkpoint, or one that a Trainer saved.
            map_location: The device to put it on. The default is the CPU.
            strict: False allows missing and unexpected weights.
            weights_only: Ignored, since it always loads with `weights_only=True`.

        Returns:
            The method, with the checkpoint's weights.
        """
        return load_method(Path(checkpoint_path), cls, strict is not False).to(map_location or "cpu")

    # What the DataModule and the callbacks ask.

    def responder(self) -> Responder:
        """Wrap the generator for decoding, which leaves it in eval mode."""
        spec = self.spec
        assert spec.tokenizer is not None
        return Responder(self.configure_generator(), spec.tokenizer, spec.decode, spec.seed)

    def batch_spec(self) -> BatchSpec:
        """Tell the DataModule which views the batches must hold, and how large a pass may be."""
        trainer = attached_trainer(self)
        device = trainer.strategy.root_device if trainer else self.device
        if trainer and trainer.state.fn not in (None, "fit"):
            costs = inference_costs(device, self.configure_generator(), self)
        else:
            costs = training_costs(device, self.backbone, self, self.memory_factor)
        return BatchSpec(self.views, costs, self._validates_by_loss, device)

    @property
    def phase_optim(self) -> OptimSettings:
        return replace(self.optim, **self._optim_changes) if self._optim_changes else self.optim

    @property
    def _phase_number(self) -> int:
        names = [phase.name for phase in self.configure_phases()]
        if self.training_phase is None and len(names) > 1:
            raise UserError(
                f"{type(self).__name__} trains in phases. For each of {', '.join(names)}, call "
                "method.begin_phase(name) and fit with a new Trainer."
            )
        return names.index(self.training_phase or names[0])

    @property
    def _validates_by_loss(self) -> bool:
        return self.training_phase not in (None, self.configure_phases()[-1].name)

    @property
    def _scales_gradients(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None
