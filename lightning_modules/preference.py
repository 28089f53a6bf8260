"""The base class of methods that learn from preference pairs and compare with a reference model.

A pair is a context with a chosen and a rejected reply. The reference model is the model as it is before
training. Its log-probabilities are computed once, so training holds no second model in memory.
"""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from torch import Tensor

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, SplitLoader
from datamodules.settings import Views
from datamodules.step_totals import StepTotals
from lightning_modules.callbacks.preferences import PreferenceValidation, ReferencePass
from lightning_modules.inference.seeding import seeded
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.training import ranks
from lightning_modules.training.progress import progress_bar
from retort_core.devices import to_device
from retort_core.errors import UserError
from retort_core.lightning_internals import attached_trainer
from retort_core.onednn import fastest_linears

_SPLITS = ("train", "valid")


class ScoredPairs(NamedTuple):
    """The scores of a batch's pairs. Each is a tensor of shape (rows,).

    Attributes:
        chosen: The log-probability of the chosen reply, summed over its tokens and EOS.
        rejected: The same for the rejected reply.
        chosen_reward: `chosen` minus the reference model's log-probability of that reply.
        rejected_reward: The same for the rejected reply.
    """

    chosen: Tensor
    rejected: Tensor
    chosen_reward: Tensor
    rejected_reward: Tensor

    @property
    def margin(self) -> Tensor:
        """The chosen reply's reward minus the rejected reply's."""
        return self.chosen_reward - self.rejected_reward


class PreferenceMethod(Seq2Seq):
    """Trains on preference pairs. A subclass defines `loss_terms`, and calls `score_pairs` in it.

    Attributes:
        reference: The reference model's values, or None before `measure_reference`. Checkpoints store them.
            `log_probabilities` maps a split's name to a table (examples, 2) for the chosen and the rejected
            replies. `pairs_hash` identifies the pairs that were scored.
    """

    views = Views(rejected=True)
    uses_chunked_loss = True
    reference: dict[str, Any] | None = None

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define loss_terms.")

    def score_pairs(self, batch: Batch) -> ScoredPairs:
        """Score both replies of each pair, and log the rewards, the accuracy and the chosen replies' NLL.

        Args:
            batch: The argument of `loss_terms`.

        Returns:
            The log-probabilities and the rewards. Average a loss per pair with `batch.pair_mean`.
        """
        chosen, rejected = self.pair_log_probabilities(batch)
        if self.reference is not None:
            table = self.reference["log_probabilities"][batch.split]
            reference = to_device(table[batch.rows], chosen.device).T
        elif (trainer := attached_trainer(self)) and trainer.fast_dev_run:  # type: ignore[attr-defined]
            reference = torch.stack([chosen, rejected]).detach()  # exact at the first step
        else:
            raise UserError("Pass the DataModule to a Trainer, or first call method.measure_reference(data).")
        pairs = ScoredPairs(chosen, rejected, chosen - reference[0], rejected - reference[1])
        self.observe("chosen_reward", batch.pair_mean(pairs.chosen_reward))
        self.observe("rejected_reward", batch.pair_mean(pairs.rejected_reward))
        self.observe("reward_margin", batch.pair_mean(pairs.margin))
        self.observe("preference_accuracy", 100 * batch.pair_mean(pairs.margin > 0))
        self.observe("chosen_nll", batch.forward.mean(-chosen))
        return pairs

    def measure_reference(self, data: DialogueData, show_progress: bool = False) -> None:
        """Make the current weights the reference model, by scoring the training and validation pairs.

        A Trainer calls this before the first step. Under DDP every process must call it, and each scores
        its share of the pairs. Call it under the same autocast as training.

        Args:
            data: The DataModule, already set up.
            show_progress: Whether to show a progress bar.
        """
        data.require_pairs()
        modes = {module: module.training for module in self.modules()}
        try:
            loaders = {split: data.pairs(split) for split in _SPLITS}
            tables = {
                loader.name: self.reference_table(loader, split == "train", show_progress)
                for split, loader in loaders.items()
            }
        finally:
            for module, training in modes.items():
                module.training = training
        self.reference = {"log_probabilities": tables, "pairs_hash": _pairs_hash(data)}

    @torch.no_grad()
    def reference_table(
        self, loader: SplitLoader, is_training_split: bool, show_progress: bool = False
    ) -> Tensor:
        """Score a split's pairs without dropout. The table has zeros for examples that are not pairs."""
        table = torch.zeros(len(loader.split.examples), 2, device=self.device)
        shown = show_progress and ranks.rank() == 0
        with (
            progress_bar(f"Reference model on {loader.name}", len(loader), shown) as advance,
            fastest_linears(self, self.device),
        ):
            for batch in filter(lambda batch: not batch.filler, loader):
                batch = move_data_to_device(batch, self.device)
                with seeded(self.device, self.spec.seed, batch.number):
                    states = self.backbone.eval().pair_states(batch)
                # Under mixed precision, the output layer runs in half precision in training, and in float32
                # in validation. Round in the same way, so that all rewards start at 0.
                self.backbone.training = is_training_split
                rows = to_device(torch.from_numpy(batch.rows), self.device)
                table[rows] = torch.stack(self._reply_sums(states, batch), dim=1)
                advance(1)
        return torch.stack(ranks.gather(table.cpu())).sum(dim=0)

    def has_reference_for(self, data: DialogueData) -> bool:
        """Return whether `reference` holds the values of this data's pairs."""
        return self.reference is not None and self.reference["pairs_hash"] == _pairs_hash(data)

    def mean_figures(self, loader: SplitLoader) -> dict[str, float]:
        """Return the loss, its terms and the values of `observe` for a loader's pairs, on all devices.

        The pairs are weighed as if they formed one optimiser step, so batching does not affect the result.
        """
        rows = np.concatenate(loader.batches)
        step_totals = StepTotals.of(loader.split, rows, loader.split.lengths(training=True)[rows])
        self._figures = {}
        for batch in filter(lambda batch: not batch.filler, loader):
            step_totals.weigh(batch)
            with seeded(self.device, self.spec.seed, batch.number):
                self._loss(move_data_to_device(batch, self.device))
        totals: Counter[str] = Counter()
        for shares in ranks.gather({name: float(share) for name, share in self._figures.items()}):
            totals.update(shares)
        return dict(totals)

    def configure_callbacks(self) -> list[Callback]:
        validation = [] if self._validates_by_loss else [PreferenceValidation()]
        return [*super().configure_callbacks(), ReferencePass(), *validation]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["reference"] = self.reference

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.reference = checkpoint.get("reference") or self.reference


def _pairs_hash(data: DialogueData) -> str:
    """Hash the tokens and the lengths of the training and validation pairs."""
    digest = hashlib.sha256()
    for name in _SPLITS:
        split = data.encoded(data.divided.split_of_pairs(name))
        utterances = (text.tokens for text in split.text.values())
        for array in (split.rejected.rows, split.lengths(), *utterances, *split.rejected.targets.values()):
            digest.update(array.astype(np.int32).tobytes())
    return digest.hexdigest()
