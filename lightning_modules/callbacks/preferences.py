"""The callbacks of a `PreferenceMethod`, which trains on pairs of a chosen and a rejected reply."""

from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from datamodules.datamodule import DialogueData
from datamodules.examples import MIN_SELECTION_EXAMPLES
from lightning_modules.callbacks.scores import log_figures, validation_key
from retort_core.errors import UserError
from retort_core.lightning_internals import run_first


class ValidationPairs(NamedTuple):
    """The pairs that validation scores."""

    rows: np.ndarray
    subset: str  # the subset that the rows come from, such as `novel`
    can_choose: bool  # whether their score may select the best checkpoint

    @classmethod
    def of(cls, data: DialogueData) -> "ValidationPairs":
        """Sample the pairs of `trainer.monitor_subset`.

        If that subset has too few, all pairs are sampled. Their score is then only logged, because choosing
        on copies of training data would reward memorisation.
        """
        settings, all_rows = data.evaluation_settings, data.pair_rows("valid")
        rows = data.pair_rows("valid", settings.validation_subset)
        can_choose = len(rows) >= max(1, min(MIN_SELECTION_EXAMPLES, len(all_rows)))
        limit = settings.validation_examples and settings.validation_examples * len(data.settings.tasks)
        sample = np.random.default_rng(0).permutation(rows if can_choose else all_rows)[:limit]
        return cls(sample, settings.validation_subset if can_choose else "all", can_choose)


class ReferencePass(Callback):
    """Scores the pairs with the untrained model, unless a run or a checkpoint has supplied those values."""

    def on_fit_start(self, trainer: Any, method: Any) -> None:
        data = trainer.datamodule
        # Without a DataModule, the user has passed loaders, and must have called `measure_reference`.
        if data is None or trainer.fast_dev_run or method.has_reference_for(data):
            return
        # In both cases the weights may have been trained already, so they must not become the reference.
        if method.reference is not None or trainer.ckpt_path is not None:
            raise UserError(
                "The method or its checkpoint has no reference log-probabilities for these pairs. Continue "
                "with the data that training began with. Or, to make the current weights the reference, "
                "load them and call method.measure_reference(data)."
            )
        with trainer.precision_plugin.forward_context():
            method.measure_reference(data, trainer.progress_bar_callback is not None)

    def on_validation_start(self, trainer: Trainer, method: Any) -> None:
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, method)


class PreferenceValidation(Callback):
    """Logs the training loss, the accuracy and the rewards on validation pairs, if there are any."""

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        run_first(trainer, self)  # validate before a weight-averaging callback restores the raw weights

    def on_validation_epoch_end(self, trainer: Any, method: Any) -> None:
        data = trainer.val_dataloaders.data
        rows, subset, _ = ValidationPairs.of(data)
        if trainer.sanity_checking or not len(rows):
            return
        loader = data.pairs("valid", rows[: trainer.fast_dev_run or None])
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            figures = method.mean_figures(loader)
        figures["preference_loss"] = figures.pop("loss")
        log_figures(method, {validation_key(name, subset): figures[name] for name in sorted(figures)})
