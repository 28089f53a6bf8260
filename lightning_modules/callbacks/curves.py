"""The callback that logs training curves: the loss terms, averaged over steps and devices."""

from collections import Counter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import Step
from lightning_modules.training import ranks
from retort_core.lightning_internals import total_batch_index


class TrainingCurves(Callback):
    """Logs each loss term's mean since the last logged step. The x-axis is the number of completed steps."""

    def __init__(self, phase: str | None = None) -> None:
        self.prefix = f"train/{phase}/" if phase else "train/"
        self.sums: Counter[str] = Counter()
        self.steps = 0
        self.has_failed = False

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.has_failed = True  # the other processes may no longer respond, so stop gathering from them

    def state_dict(self) -> dict[str, Any]:
        """Return the totals over all devices, because a resumed run may use a different number of devices."""
        rank_sums = [self.sums] * ranks.count() if self.has_failed else ranks.gather(self.sums)
        return {
            "sums": {name: sum(sums[name] for sums in rank_sums) for name in self.sums},
            "steps": self.steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sums = Counter({name: total / ranks.count() for name, total in state_dict["sums"].items()})
        self.steps = state_dict["steps"]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Read the learning rate now, because the scheduler advances before `on_train_batch_end`.
        self.rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        # `figures` holds this device's part of each loss term. The parts add up over the devices.
        shares, step = outputs["figures"], trainer.global_step
        self.sums.update(dict(zip(shares, torch.stack(list(shares.values())).tolist(), strict=True)))
        self.steps += 1
        is_logged = step % trainer.log_every_n_steps == 0 or trainer.should_stop  # type: ignore[attr-defined]
        is_first = total_batch_index(trainer) == 0
        # Between logged steps, callbacks and the progress bar get an estimate from this device's sums alone.
        rank_sums = ranks.gather(self.sums) if is_logged or is_first else [self.sums] * trainer.world_size
        scalars = {
            self.prefix + name: sum(sums[name] for sums in rank_sums) / self.steps for name in self.sums
        }
        scalars |= {f"{self.prefix}lr": self.rate, "epoch": batch.epoch}
        # Log CPU tensors. Lightning would copy a plain number to the device and back.
        logged = {name: torch.tensor(float(value)) for name, value in (scalars | {"step": step}).items()}
        pl_module.log_dict(logged, batch_size=1)
        pl_module.log("loss", logged[f"{self.prefix}loss"], prog_bar=True, logger=False, batch_size=1)
        if is_first and not is_logged:  # Lightning would not log the first step, where a curve begins
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step)
        if is_logged or is_first:
            self.sums, self.steps = Counter(), 0
