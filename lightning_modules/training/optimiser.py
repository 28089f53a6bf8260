"""The optimiser and the learning rate schedule."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lightning_modules.settings import OptimSettings
from lightning_modules.training.muon import MuonWithAdamW, hidden_matrices
from retort_core.lightning_internals import add_step_scheduler

ParameterGroup = dict[str, Any]  # in torch's format: `params`, and the settings for them

_WARMUP_SHARE = 0.1


def make_optimiser(
    model: nn.Module,
    special_groups: list[ParameterGroup],
    settings: OptimSettings,
    fused: bool,
    vocabulary_size: int | None = None,
) -> torch.optim.Optimizer:
    """Build the optimiser that `optim.algorithm` names.

    Args:
        model: The module whose unfrozen weights are trained.
        special_groups: The parameter groups that have different settings, such as another learning rate.
        settings: The settings of all other parameters.
        fused: Whether AdamW uses its fused implementation.
        vocabulary_size: The number of logits per token, which identifies the output layers. Muon skips them.
    """
    for_muon = hidden_matrices(model, vocabulary_size) if settings.algorithm == "muon" else set()
    adamw_groups, muon_groups = [], []
    for group in _named_groups(model, special_groups):
        name, trained = group["name"], [weight for weight in group["params"] if weight.requires_grad]
        matrices = [weight for weight in trained if weight.ndim > 1 and weight not in for_muon]
        vectors = [weight for weight in trained if weight.ndim <= 1]  # biases and normalisation weights
        adamw_groups.append(group | {"params": matrices})
        adamw_groups.append(group | {"params": vectors, "name": f"{name}_no_decay", "weight_decay": 0.0})
        if muon_weights := [weight for weight in trained if weight in for_muon]:
            muon_groups.append(_muon_group(group, muon_weights, settings))
    # Keep `main` and `main_no_decay` even if they are empty, because saved optimiser states include them.
    adamw = torch.optim.AdamW(
        adamw_groups[:2] + [group for group in adamw_groups[2:] if group["params"]],
        lr=settings.lr,
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=fused or None,  # False would also switch off `foreach`
    )
    if not muon_groups:
        return adamw
    # Scaling Muon's updates to the size of AdamW's lets the two share a learning rate and a weight decay.
    return MuonWithAdamW(torch.optim.Muon(muon_groups, adjust_lr_fn="match_rms_adamw"), adamw)


def _named_groups(model: nn.Module, special_groups: list[ParameterGroup]) -> list[ParameterGroup]:
    """Return a group named `main` of the parameters that are in no special group, and then those groups."""
    named = [
        {"name": f"group{number}"} | group | {"params": list(group["params"])}
        for number, group in enumerate(special_groups, start=1)
    ]
    special = {weight for group in named for weight in group["params"]}
    others = [weight for weight in model.parameters() if weight not in special]
    return [{"name": "main", "params": others}, *named]


def _muon_group(
    group: ParameterGroup, weights: list[nn.Parameter], settings: OptimSettings
) -> ParameterGroup:
    """Convert a group's AdamW settings to Muon's. `eps` is left out, since Muon's `eps` is unrelated."""
    return {
        "name": f"{group['name']}_muon",
        "params": weights,
        "lr": group.get("lr", settings.lr),
        "weight_decay": group.get("weight_decay", settings.weight_decay),
        "momentum": group.get("betas", settings.betas)[0],
    }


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
    """Applies `optim.schedule`, unless the LightningModule has configured its own scheduler.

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
