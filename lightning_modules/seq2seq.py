"""The LightningModule for maximum-likelihood training. Every other training method is a subclass of it.

The backbone is the network that is trained. The generator is the network that replies at inference, which is
usually the backbone. An optimiser step has one or more batches, and each batch takes one forward and backward
pass.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor

from datamodules.batch import Batch, Padded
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
from lightning_modules.inference.generator import ConfiguredGenerator, Generator
from lightning_modules.inference.seeding import child_seeds, seeded
from lightning_modules.model_spec import ModelSpec
from lightning_modules.multi_pass import MultiPassModule
from lightning_modules.phases import FrozenModules, Phase
from lightning_modules.saving import load_method
from lightning_modules.settings import OptimSettings
from lightning_modules.training.chunked_loss import chunked_losses, smoothed_losses
from lightning_modules.training.memory import inference_costs, training_chunk_tokens, training_costs
from lightning_modules.training.optimiser import Schedule, make_optimiser
from retort_core.errors import UserError, require_choice
from retort_core.lightning_internals import attached_trainer


class Seq2Seq(MultiPassModule):
    """Trains a backbone by maximum likelihood.

    A new training method overrides `loss_terms`, and any `configure_` hooks that it needs.

    Args:
        backbone: The model that the `model` settings describe.
        optim: The `optim` settings.

    Attributes:
        backbone: The model that is trained.
        views: The extra inputs that training needs, such as the utterances after the response. Every batch
            has `batch.forward`, which holds the contexts and their responses.
        needs_encoder: True for a method that cannot use a causal model.
        takes_pretrained: False for a method that replaces the given backbone with another network.
        memory_factor: The activation memory of a training pass, as a multiple of plain `Seq2Seq`'s.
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
        self._frozen_modules: FrozenModules | None = None
        self._optim_changes: Mapping[str, Any] = {}

    # Hooks that a method may override.

    @classmethod
    def check_settings(cls, shape: Shape, data: DataSettings, options: Any) -> None:
        """Reject settings that cannot work, before any data or weights are loaded.

        Args:
            shape: The properties of the backbone, such as its maximum sequence length.
            data: The `data` settings.
            options: The method's options, or None if its constructor takes none.

        Raises:
            UserError: If a setting cannot work. The message should name the setting.
        """
        shape.require_room(data, cls.views if isinstance(cls.views, Views) else Views())

    def before_fit(self, data: DialogueData) -> None:
        """Inspect the training data before fit.

        Store anything that generation needs in parameters or buffers.

        Args:
            data: The DataModule, already set up.
        """

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the loss terms of one batch.

        Average per-token losses with `batch.forward.mean`. It gives every token of a step the same weight,
        across all of the step's batches and devices.

        Args:
            batch: Training examples, with the extra inputs that `views` asks for.

        Returns:
            Named scalars whose sum is the loss. Each term is logged.
        """
        forward = batch.forward
        losses = self.chunked_losses(self.backbone.target_states(forward), forward.target)
        return {"main": forward.mean(losses)}

    @cached_property
    def uses_chunked_loss(self) -> bool:
        """Whether `loss_terms` computes logits only in chunks, so that a pass has room for more tokens.

        A method that overrides `loss_terms` is assumed to compute all of the logits at once, unless it sets
        this to True.
        """
        return type(self).loss_terms is Seq2Seq.loss_terms

    def configure_generator(self) -> Generator:
        """Return the generator that validation, test and chat use.

        Returns:
            A generator that is built from this method's modules.
        """
        return self.backbone

    def configure_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups that need different optimiser settings.

        Returns:
            Groups in torch's format, such as `{"name": "prior", "params": ..., "lr": 1e-2}`.
        """
        return []

    def configure_phases(self) -> list[Phase]:
        """Divide training into phases, each of which is a separate fit.

        Returns:
            The phases in order. The last phase trains the model that is tested. Earlier phases are validated
            by their loss.
        """
        return [Phase("main", [self])]

    def configure_companions(self) -> dict[str, StockBackbone]:
        """Return extra models to save with the best checkpoint, such as a backward model for reranking.

        Returns:
            The models by name.
        """
        return {}

    # Helpers that a method may call.

    def token_losses(self, log_probabilities: Tensor, gold: Tensor) -> Tensor:
        """Compute each token's negative log-likelihood, with `optim.label_smoothing`.

        Args:
            log_probabilities: (tokens, vocabulary).
            gold: (tokens,), the true ids.

        Returns:
            (tokens,).
        """
        return smoothed_losses(log_probabilities, gold, self.phase_optim.label_smoothing)

    def chunked_losses(self, states: Tensor, target: Padded) -> Tensor:
        """Apply the backbone's output layer and `token_losses`, without holding all of the logits at once.

        The tokens are divided into chunks that fit in the device's memory. Chunking changes neither the
        values nor the gradients.

        Args:
            states: (target tokens, width), such as `backbone.target_states(batch.forward)`.
            target: The tokens that the states predict, such as `batch.forward.target`.

        Returns:
            (target tokens,), each token's negative log-likelihood, with `optim.label_smoothing`.
        """
        chunk_tokens = self._chunk_tokens(target)
        return chunked_losses(self.backbone, states, target.tokens, self.token_losses, chunk_tokens)

    def chunked_log_probabilities(self, states: Tensor, target: Padded) -> Tensor:
        """Compute each target token's log-probability in chunks, as `chunked_losses` does.

        Args:
            states: (target tokens, width).
            target: The tokens that the states predict.

        Returns:
            (target tokens,), without label smoothing. `target.row_sums` adds up each reply's values.
        """
        return -chunked_losses(self.backbone, states, target.tokens, chunk_tokens=self._chunk_tokens(target))

    def pair_log_probabilities(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the log-probabilities of each pair's two replies, through the chunked loss.

        The backbone reads each context once for both replies, if its architecture allows that.

        Args:
            batch: Preference pairs, which a method gets with `Views(rejected=True)`.

        Returns:
            The chosen replies' values and the rejected replies' values, each (rows,). A value is the sum over
            a reply's tokens, including EOS, without label smoothing.
        """
        if batch.rejected is None:
            raise UserError(
                f"To get rejected replies, set views = Views(rejected=True) in {type(self).__name__}."
            )
        return self._reply_sums(self.backbone.pair_states(batch), batch)

    def _reply_sums(self, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Apply the output layer to `backbone.pair_states(batch)`, and sum each reply's log-probabilities."""
        assert batch.rejected is not None
        chosen, rejected = batch.forward.target, batch.rejected.target
        tokens = torch.cat([chosen.tokens, rejected.tokens])
        chunk_tokens = self._chunk_tokens(chosen, rejected)
        per_token = -chunked_losses(self.backbone, states, tokens, chunk_tokens=chunk_tokens)
        return chosen.row_sums(per_token[: chosen.count]), rejected.row_sums(per_token[chosen.count :])

    def _chunk_tokens(self, *targets: Padded) -> int | None:
        device, padded_targets = targets[0].ids.device, sum(target.ids.numel() for target in targets)
        return training_chunk_tokens(device, self.backbone, self, self._total_memory_factor, padded_targets)

    @property
    def _total_memory_factor(self) -> float:
        return self.memory_factor * (self.backbone.pair_memory_factor if self.views.rejected else 1)

    def example_seeds(self, batch: Batch) -> np.ndarray:
        """Return a seed per example, for random draws that must not depend on the batch or the device.

        Args:
            batch: The examples.

        Returns:
            (rows,), integers that change in each training epoch.
        """
        epoch = self.current_epoch if self.training else 0
        return child_seeds(batch.rows, self.spec.seed, 1 + epoch)

    def begin_phase(self, name: str) -> None:
        """Make the next fit train one phase.

        Args:
            name: The name of a phase in `configure_phases()`.
        """
        phases = {phase.name: phase for phase in self.configure_phases()}
        require_choice("The phase", name, phases)
        if self._frozen_modules is not None:
            self._frozen_modules.restore()
        self.training_phase, self._frozen_modules = name, FrozenModules(self, phases[name])
        self._optim_changes = phases[name].optim

    # Lightning's hooks.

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
        # A fused optimiser unscales the gradients inside its step, which is too late for clipping.
        fused = not self._scales_gradients
        # A pretrained model may have more logits than its tokenizer has tokens.
        vocabulary_size = getattr(self.backbone, "vocabulary_size", len(self.backbone.tokenizer))
        return make_optimiser(self, self.configure_groups(), self.phase_optim, fused, vocabulary_size)

    def configure_callbacks(self) -> list[Callback]:
        """Return Retort's callbacks.

        This work is done in callbacks, so that a subclass can override the module's hooks without losing it.
        """
        early_phase = self.training_phase if self._validates_by_loss else None
        metrics = self.spec.metrics
        validation = ValidationLoss(early_phase) if early_phase else ValidationScores(self.responder, metrics)
        training = [Schedule(self.phase_optim), TrainingCurves(early_phase)]
        return [*training, validation, TestScores(metrics)]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.spec.backbone_metadata is not None:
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
        """Rebuild a method from a checkpoint. No config, corpus or base model is needed.

        Args:
            checkpoint_path: A run's checkpoint, or a checkpoint that a Trainer saved.
            map_location: The device for the method. The default is the CPU.
            strict: If False, missing and unexpected weights are allowed.
            weights_only: Ignored. Checkpoints always load with `weights_only=True`.

        Returns:
            The method, with the checkpoint's weights.
        """
        return load_method(Path(checkpoint_path), cls, strict is not False).to(map_location or "cpu")

    # Methods that the DataModule and the callbacks call.

    def responder(self) -> ConfiguredGenerator:
        """Return the generator with its tokenizer and decoding settings. This puts it in eval mode."""
        spec = self.spec
        assert spec.tokenizer is not None
        return ConfiguredGenerator(self.configure_generator(), spec.tokenizer, spec.decode, spec.seed)

    def batch_spec(self) -> BatchSpec:
        """Tell the DataModule which extra inputs the batches must contain, and how large they may be."""
        trainer = attached_trainer(self)
        device = trainer.strategy.root_device if trainer else self.device
        if trainer and trainer.state.fn not in (None, "fit"):
            costs = inference_costs(device, self.configure_generator(), self)
        else:
            factor = self._total_memory_factor
            costs = training_costs(device, self.backbone, self, factor, self.uses_chunked_loss)
        return BatchSpec(self.views, costs, self._validates_by_loss, device)

    @property
    def phase_optim(self) -> OptimSettings:
        """The `optim` settings, with the current phase's changes."""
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
        """Whether validation computes only the loss, as it does in every phase but the last."""
        return self.training_phase not in (None, self.configure_phases()[-1].name)
