"""The training curves: loss terms as means over steps and devices."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import Step
from lightning_modules import ranks


def log_figures(trainer: Trainer, figures: Mapping[str, float]) -> None:
    """Log values that are already the same on all processes, at the number of steps taken."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(figures), step=trainer.global_step)


class TrainingCurves(Callback):
    def __init__(self, every_n_steps: int) -> None:
        self.every_n_steps = every_n_steps
        self.sums: Counter[str] = Counter()
        self.steps = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self.sums.update(outputs["figures"])
        self.steps += 1
        if trainer.global_step % self.every_n_steps == 0 or trainer.global_step in (1, trainer.max_steps):
            of_ranks = ranks.gather(self.sums)
            means = {f"train/{name}": sum(sums[name] for sums in of_ranks) / self.steps for name in self.sums}
            log_figures(trainer, {**means, "train/lr": outputs["lr"], "epoch": batch.epoch})
            self.sums, self.steps = Counter(), 0
