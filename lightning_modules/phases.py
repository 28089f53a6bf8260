"""Training in phases: each is a fit of its own, in which only some of a method's modules learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Phase:
    name: str
    trains: Sequence[nn.Module]
    max_steps: int | None = None  # None takes the trainer's limits
    optim: Mapping[str, Any] = field(default_factory=dict)  # the `optim` settings that differ in this phase


class SetAside:
    """Freezes what a phase does not train, and switches its dropout off, until `restore`."""

    def __init__(self, method: nn.Module, phase: Phase) -> None:
        modules = {module for part in phase.trains for module in part.modules()}
        weights = {weight for part in phase.trains for weight in part.parameters()}
        self.modules = [own for own in method.modules() if own.training and modules.isdisjoint(own.modules())]
        self.weights = [own for own in method.parameters() if own.requires_grad and own not in weights]
        self._switch(on=False)

    def restore(self) -> None:
        self._switch(on=True)

    def _switch(self, on: bool) -> None:
        for module in self.modules:
            module.training = on
        for weight in self.weights:
            weight.requires_grad_(on)
