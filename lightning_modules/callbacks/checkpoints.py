"""The best and the last checkpoint, early stopping, and saving on a signal."""

import logging
import math
import signal
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_modules import ranks
from lightning_modules.callbacks.scores import ValidationScores
from lightning_modules.checkpoint_files import save_backbone
from lightning_modules.seq2seq import Seq2Seq
from retort_core.errors import UserError

log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """Fit was asked to stop, and has saved its state."""


@dataclass(eq=False)
class Checkpoints(Callback):
    """Keeps the backbone with the best validation score, and the whole training state for a resume."""

    best: Path
    last: Path
    scores: ValidationScores
    monitor: str
    patience: int | None
    minutes: float
    progress: dict[str, Any] = field(default_factory=lambda: {"best": None, "waited": 0, "finished": False})

    def state_dict(self) -> dict[str, Any]:
        return self.progress

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.progress = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.progress["finished"]
        self.saved_at, self.signalled = time.monotonic(), trainer.received_sigterm
        # Lightning puts the earlier handlers back after fit.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _: Any) -> None:
        self.signalled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C does not wait

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        # Lightning validates before a stop that was asked for, but not at max_steps.
        trainer.should_stop |= step == trainer.max_steps
        # A run resumed from just before a validation would skip it.
        if step % int(trainer.val_check_batch or 1) and not trainer.should_stop:
            self._save_last(trainer, due=time.monotonic() - self.saved_at > 60 * self.minutes)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Seq2Seq)
        step, progress = trainer.global_step, self.progress
        value = self.scores.latest[self.monitor]
        if not math.isfinite(value):
            raise UserError(
                f"Validation {self.monitor} is {value} at step {step}. Earlier checkpoints are kept."
            )
        sign = -1 if self.monitor == "perplexity" else 1
        improved = progress["best"] is None or sign * value > sign * progress["best"]
        if improved:
            progress.update(best=value, waited=0)
            ranks.on_first(lambda: save_backbone(self.best, pl_module.backbone, step))
        else:
            progress["waited"] += 1
        log.info("Step %d: validation %s %.2f%s.", step, self.monitor, value, ", the best so far" * improved)
        if self.patience is not None and progress["waited"] >= self.patience:
            log.info("Stopping early: no better %s in %d validations.", self.monitor, self.patience)
            trainer.should_stop = True
        progress["finished"] = trainer.should_stop
        self._save_last(trainer, due=True)

    def _save_last(self, trainer: Trainer, due: bool) -> None:
        due, stop = map(any, zip(*ranks.gather((due, self.signalled)), strict=True))
        if due or stop:
            trainer.save_checkpoint(self.last, weights_only=False)
            self.saved_at = time.monotonic()
        if stop:
            log.info("Saved the state at step %d.", trainer.global_step)
            raise Interrupted
