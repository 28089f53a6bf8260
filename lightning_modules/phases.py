"""Training in phases: each is a fit of its own, in which only some of a method's modules learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Phase:
    """One fit of a method that trains in several. It starts from the best state of the phase before it.

    Attributes:
        name: For logs, and the value of the method's `training_phase`.
        trains: The modules that learn. The others are frozen, with their dropout off.
        max_steps: None takes the trainer's limits.
        optim: The `optim` settings that differ in this phase, such as `{"lr": 1e-3}`.
    """

    name: str
    trains: Sequence[nn.Module]
    max_steps: int | None = None
    optim: Mapping[str, Any] = field(default_factory=dict)


class SetAside:
    """Freezes what a phase does not train, and switches its dropout off, until `restore`."""

    def __init__(self, method: nn.Module, phase: Phase) -> None:
        modules = {module for part in phase.trains for module in part.modules()}
        weights = {weight for part in phase.trains for weight in part.parameters()}
        self.modules = [
            part for part in method.modules() if part.training and modules.isdisjoint(part.modules())
        ]
        self.weights = [
            weight for weight in method.parameters() if weight.requires_grad and weight not in weights
        ]
        self._switch(on=False)

    def restore(self) -> None:
        self._switch(on=True)

    def _switch(self, on: bool) -> None:
        for module in self.modules:
            module.training = on
        for weight in self.weights:
            weight.requires_grad_(on)
