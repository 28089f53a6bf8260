"""The optimiser and the learning rate schedule."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lightning_modules.settings import OptimSettings
from retort_core.lightning_internals import add_step_scheduler

_WARMUP_SHARE = 0.1


def adamw(
    parameters: Iterable[nn.Parameter], special: list[dict[str, Any]], settings: OptimSettings, fused: bool
) -> torch.optim.Optimizer:
    """Build AdamW with the parameter groups in `special`. All other parameters form the first group.

    Biases and normalisation weights get no weight decay in any group.
    """
    special = [group | {"params": list(group["params"])} for group in special]
    special_parameters = {parameter for group in special for parameter in group["params"]}
    others = {
        "params": [parameter for parameter in parameters if parameter not in special_parameters],
        "name": "main",
    }
    groups = []
    for number, group in enumerate([others, *special]):
        name = group.get("name", f"group{number}")
        matrices = [weight for weight in group["params"] if weight.requires_grad and weight.ndim > 1]
        vectors = [weight for weight in group["params"] if weight.requires_grad and weight.ndim <= 1]
        groups.append(group | {"params": matrices, "name": name})
        groups.append(group | {"params": vectors, "name": f"{name}_no_decay", "weight_decay": 0.0})
    # Keep the first two groups even if they are empty, because saved optimiser states include them.
    return torch.optim.AdamW(
        groups[:2] + [group for group in groups[2:] if group["params"]],
        lr=settings.lr,
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=fused or None,  # False would also switch off `foreach`
    )


def lr_factor(step: int, settings: OptimSettings, total_steps: float) -> float:
    """Return the fraction of the peak learning rate at `step`, which counts from 0."""
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = int(min(settings.max_warmup_steps, total_steps * _WARMUP_SHARE))
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "linear" and math.isfinite(total_steps):
        return max(0, total_steps - step) / max(1, total_steps - warmup)
    if settings.schedule == "inverse_sqrt":
        return math.sqrt(max(1, warmup) / (step + 1))
    return 1.0


class Schedule(Callback):
    """Applies `optim.schedule` to an optimiser that has no scheduler.

    The schedule multiplies the learning rate of every parameter group by the same factor.
    """

    def __init__(self, settings: OptimSettings) -> None:
        self.settings = settings
        self.scheduler: LambdaLR | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.lr_scheduler_configs:
            factor = partial(
                lr_factor, settings=self.settings, total_steps=trainer.estimated_stepping_batches
            )
            # Pass a plain function. With the partial, the scheduler's saved state would include the settings
            # and the old total of steps.
            self.scheduler = LambdaLR(trainer.optimizers[0], lambda step: factor(step))
            add_step_scheduler(trainer, self.scheduler)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Recompute the learning rate from the step. A resumed checkpoint may lack the scheduler's state, or
        # come from a fit with fewer total steps.
        if (scheduler := self.scheduler) is not None:
            scheduler.last_epoch = step = trainer.global_step
            for group, peak in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=True):
                group["lr"] = peak * scheduler.lr_lambdas[0](step)
