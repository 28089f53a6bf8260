"""Validation beside callbacks that swap averaged weights in for it."""

from collections.abc import Iterable

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from retort_core.lightning_internals import run_first


class ValidatesFirst(Callback):
    """Moves `validation` ahead of the Trainer's own callbacks, which Lightning puts before a module's.

    Its last hook, which decodes, then runs before any of them takes its weights back.
    """

    def __init__(self, validation: Callback) -> None:
        self.validation = validation

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_first(trainer, self.validation)


def leave_an_average(callbacks: Iterable[Callback]) -> bool:
    """Whether one of them changes the weights once more after fit's last validation."""
    return any(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in callbacks)
