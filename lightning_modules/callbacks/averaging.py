"""Validation beside callbacks that swap averaged weights in for it."""

from lightning.pytorch import Callback, LightningModule, Trainer

from retort_core.lightning_internals import run_first


class ValidatesFirst(Callback):
    """Moves `validation` ahead of the Trainer's own callbacks, which Lightning puts before a module's.

    Its last hook, which decodes, then runs before any of them takes its weights back.
    """

    def __init__(self, validation: Callback) -> None:
        self.validation = validation

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_first(trainer, self.validation)
