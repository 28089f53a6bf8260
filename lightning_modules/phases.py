"""Training in phases. Each phase is a separate fit that trains only some of a LightningModule's modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Phase:
    """One phase of a training method. A phase starts from the best weights of the previous phase.

    Attributes:
        name: The name in the logs, and the LightningModule's `training_phase` while this phase runs.
        trains: The modules to train. All other modules are frozen, with dropout disabled.
        max_steps: The phase's step limit. If None, the trainer's limits apply.
        optim: The `optim` settings that differ in this phase, such as `{"lr": 1e-3}`.
    """

    name: str
    trains: Sequence[nn.Module]
    max_steps: int | None = None
    optim: Mapping[str, Any] = field(default_factory=dict)


class FrozenModules:
    """Freezes the modules that a phase does not train, and disables their dropout, until `restore`."""

    def __init__(self, method: nn.Module, phase: Phase) -> None:
        trained_modules = {module for part in phase.trains for module in part.modules()}
        trained_weights = {weight for part in phase.trains for weight in part.parameters()}
        self.modules = [
            part for part in method.modules() if part.training and trained_modules.isdisjoint(part.modules())
        ]
        self.weights = [
            weight for weight in method.parameters() if weight.requires_grad and weight not in trained_weights
        ]
        self._set_training(on=False)

    def restore(self) -> None:
        self._set_training(on=True)

    def _set_training(self, on: bool) -> None:
        for module in self.modules:
            module.training = on
        for weight in self.weights:
            weight.requires_grad_(on)
