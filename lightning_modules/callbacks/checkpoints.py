"""Callbacks that save the best and last checkpoints, stop early, and save when a signal arrives."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_modules.training import ranks
from lightning_modules.training.checkpoint_files import write_checkpoint
from retort_core.errors import DivergenceError, UserError
from retort_core.lightning_internals import local_checkpoint, resume_after_step, validates_after

log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """Raised when a signal has stopped fit and the training state has been saved."""


class Monitor(NamedTuple):
    """The validation score that selects the best checkpoint and controls early stopping."""

    name: str  # for messages
    key: str  # the key under which the score is logged
    higher_is_better: bool
    patience: int | None  # the validations without improvement before fit stops; None never stops early
    selects_best: bool = True  # if False, the latest weights are kept and early stopping is disabled


@dataclass(eq=False)
class LastCheckpoint(Callback):
    """Saves the full training state for resuming, at regular intervals and when a signal arrives.

    The state is saved just before a step, when every hook and logger has finished with the previous step.
    """

    last: Path  # the path of last.ckpt
    minutes: float  # the interval between saves
    steps_per_epoch: int
    frozen: Collection[str] = ()  # the names of weights not to save; a resume loads them from the base model
    is_saving_last: bool = field(default=False, init=False)
    is_in_step: bool = field(default=False, init=False)
    signalled: bool = field(default=False, init=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.is_saving_last and self.frozen:  # checkpoints that other callbacks save stay complete
            weights = checkpoint["state_dict"]
            kept = {name: weight for name, weight in weights.items() if name not in self.frozen}
            checkpoint.update(state_dict=kept, omits_frozen=True)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        resume_after_step(checkpoint, self.steps_per_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.saved_at, self.saved_step = time.monotonic(), trainer.global_step
        self.signalled = trainer.received_sigterm
        # Lightning restores the previous handlers after fit.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _: Any) -> None:
        self.signalled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C exits immediately

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        due, stop = ranks.any_of(self._is_due(trainer, pl_module), self.signalled)
        if due or stop:
            self._save_last(trainer)
        if stop:
            log.info("Saved the state at step %d.", trainer.global_step)
            raise Interrupted
        self.is_in_step = True

    def _is_due(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        return time.monotonic() - self.saved_at > 60 * self.minutes

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.is_in_step = False
        # Request a stop at max_steps. Otherwise Lightning may end without logging or validating that step.
        trainer.should_stop |= trainer.global_step == trainer.max_steps

    def rescue(self, trainer: Trainer) -> None:
        """Save the state from before a failed step.

        The other processes are still waiting inside that step, so this saves without contacting them.
        """
        if self.is_in_step and trainer.global_step > self.saved_step:
            self.is_saving_last = True
            write_checkpoint(self.last, local_checkpoint(trainer))
            log.info("Saved the state at step %d.", trainer.global_step)

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.global_step > self.saved_step:
            self.is_saving_last = True
            trainer.save_checkpoint(self.last, weights_only=False)
            self.is_saving_last = False
            self.saved_at, self.saved_step = time.monotonic(), trainer.global_step


@dataclass(eq=False, kw_only=True)
class Checkpoints(LastCheckpoint):
    """Extends `LastCheckpoint` to save the best validated weights and to stop early."""

    # Writes best.ckpt, given the current step and the logged values of its validation.
    save_best: Callable[[int, Mapping[str, Any]], None]
    monitor: Monitor
    phase: int = 0  # the index of the training phase, for a method that trains in several fits
    # The best score so far, the number of validations since that score, and whether the phase has ended.
    progress: dict[str, Any] = field(default_factory=lambda: {"best": None, "waited": 0, "finished": False})
    validated_step: int = field(default=-1, init=False)

    def state_dict(self) -> dict[str, Any]:
        return self.progress | {"phase": self.phase}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.progress = state_dict

    def _is_due(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        # Save before the first validation on a GPU. If it runs out of memory, the earlier steps are not lost.
        step = trainer.global_step + 1
        validates = step == trainer.max_steps or validates_after(trainer, step)
        is_first_on_gpu = validates and self.progress["best"] is None and pl_module.device.type != "cpu"
        return self.validated_step > self.saved_step or is_first_on_gpu or super()._is_due(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Save here, while the validated weights are in place. By `on_validation_end`, a weight-averaging
        # callback would have swapped the averaged weights out.
        self.keep_if_best(trainer.global_step, trainer.callback_metrics)
        name, patience = self.monitor.name, self.monitor.patience
        if patience is not None and self.progress["waited"] >= patience:
            log.info("Stopping early: %s has not improved in %d validations.", name, patience)
            trainer.should_stop = True
        self.validated_step = trainer.global_step

    def keep_if_best(self, step: int, scores: Mapping[str, Any]) -> None:
        """Save the method's current weights if the monitored score in `scores` is the best so far."""
        progress, (name, key, higher_is_better, _, selects_best) = self.progress, self.monitor
        if key not in scores:
            raise UserError(
                f"trainer.monitor={name} produced no validation score. Either the metric does not apply to "
                "these tasks, or it was trained on the validation dialogues. Set trainer.monitor to "
                "another metric."
            )
        value = float(scores[key])
        if not math.isfinite(value):
            raise DivergenceError(
                f"Validation {name} is {value} at step {step}. Earlier checkpoints are kept."
            )
        sign = 1 if higher_is_better else -1
        improved = not selects_best or progress["best"] is None or sign * value > sign * progress["best"]
        if improved:
            progress.update(best=value, waited=0)
            ranks.on_first(lambda: self.save_best(step, scores))
        else:
            progress["waited"] += 1
        note = ", the best so far" if improved and selects_best else ""
        log.info("Step %d: validation %s %.2f%s.", step, name, value, note)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == self.saved_step:
            return  # nothing was trained, because the time limit had already been reached
        if self.progress["best"] is None:  # a callback stopped fit before the first validation
            ranks.on_first(lambda: self.save_best(trainer.global_step, {}))
        self.progress["finished"] = True
        self._save_last(trainer)

    def stop_if_signalled(self) -> None:
        """Act on a signal that arrived during or after the last step.

        Call this on every rank once the fit's results are stored, because a resume skips a finished fit.
        """
        if any(ranks.any_of(self.signalled)):
            raise Interrupted


def saved_progress(checkpoint: dict[str, Any]) -> tuple[int, bool]:
    """Return the phase in which a last.ckpt was saved, and whether that phase had finished."""
    progress = checkpoint["callbacks"][Checkpoints.__qualname__]
    return progress.get("phase", 0), progress["finished"]
