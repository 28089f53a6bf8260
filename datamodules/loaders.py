"""The data loaders, which yield one device's share of the training steps or of an evaluated split."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import distributed

from datamodules.batch import Batch, Step
from datamodules.batching import StepSampler, hidden_labels, share_out
from datamodules.tokens.encoding import EncodedSplit
from retort_core.lightning_internals import batches_begun_in_epoch

if TYPE_CHECKING:
    from datamodules.datamodule import BatchSpec, DialogueData

log = logging.getLogger(__name__)

T = TypeVar("T")


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    connected = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if connected else (0, 1)


@dataclass
class SplitLoader:
    """A loader of one device's share of a split. Devices get whole batches, so no example is repeated."""

    data: "DialogueData"
    name: str  # the split's name
    split: EncodedSplit
    batches: Sequence[np.ndarray]  # the rows of each batch, over all devices
    with_views: bool = False  # whether batches have the training method's extra inputs

    def __len__(self) -> int:
        # A device without batches gets one dummy batch. Otherwise Lightning would skip that device's hooks,
        # and the other devices would wait for it forever.
        rank, ranks = rank_and_world_size()
        return max(1, len(self.batches[rank::ranks])) if len(self.split.usable_rows()) else 0

    def __iter__(self) -> Iterator[Batch]:
        return built_ahead(self.share(*rank_and_world_size()), self.data.batch_spec.device)

    def share(self, rank: int, ranks: int) -> Iterator[Batch]:
        """Yield this rank's batches, or one dummy batch if it has none."""
        rank_batches = list(enumerate(self.batches))[rank::ranks]
        dummy_rows = self.split.usable_rows()[:1]
        if not len(dummy_rows):  # a split without pairs gives no batch on any device
            return
        for number, rows in rank_batches or [(0, dummy_rows)]:
            no_label_dropout = np.zeros((len(rows), len(self.split.layout.labels)), bool)
            batch = (
                self.split.training_batch(rows, no_label_dropout)
                if self.with_views
                else self.split.batch(rows)
            )
            batch.split, batch.number, batch.filler = self.name, number, not rank_batches
            yield batch


class TrainingSteps:
    """An epoch's optimiser steps. They depend only on the seed and the epoch, so resuming is exact."""

    def __init__(self, data: "DialogueData", spec: "BatchSpec") -> None:
        self.data, self.costs, self.device = data, spec.costs, spec.device
        # With `data.preferences`, every method trains on that file, even one that ignores rejected replies.
        self.name = data.divided.split_of_pairs("train")
        self.split = data.encoded(self.name).viewed(spec.views)
        rows = self.split.usable_rows()
        if spec.views.rejected:
            data.require_pairs()
            if len(rows) < len(self.split.examples):
                used = f"{len(rows):,} of {len(self.split.examples):,}"
                log.warning("Training on %s examples. %s", used, self.split.rejected.left_out)
        self.sequences = self.split.sequences(rows, training=True)
        self.lengths = self.sequences.lengths
        settings = data.settings
        self.sampler = StepSampler(self.lengths[:, 0], settings.batch_size, settings.batch_tokens, data.seed)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Step]:
        # Lightning creates the iterator before it restores its progress from a checkpoint. A generator reads
        # the progress only when the first step is requested.
        trainer = self.data.trainer
        done = batches_begun_in_epoch(trainer) if trainer is not None and trainer.training else 0
        yield from built_ahead(
            self.epoch(self.sampler.current_epoch, done, *rank_and_world_size()), self.device
        )

    def state_dict(self) -> dict[str, Any]:
        """Mark this loader as resumable. The position comes from the Trainer's progress counters."""
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        pass

    def epoch(self, number: int, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        """Yield this rank's part of each step in epoch `number`, skipping the first `start` steps."""
        split, lengths, settings = self.split, self.lengths, self.data.settings
        token_budget = self.costs.tokens(settings.device_tokens)
        token_budget = min(token_budget, self.costs.enough_tokens or token_budget)
        label_kinds = len(split.layout.labels)
        # The reference model scores each pair only once, so a pair's input must not change between epochs.
        label_dropout = 0 if split.views.rejected else settings.label_dropout
        hidden = hidden_labels(len(split.examples), label_kinds, label_dropout, self.data.seed, number)
        for position, step in enumerate(self.sampler.epoch(number)[start:], start=start + 1):
            rank_batches = share_out(step, lengths, rank, ranks, token_budget, self.costs)
            chosen = map(self.sequences.rows, rank_batches or [step[:1]])
            batches = [split.training_batch(rows, hidden[rows]) for rows in chosen]
            totals = StepTotals.of(split, self.sequences.rows(step), lengths[step])
            for batch in batches:
                batch.split, batch.filler = self.name, not rank_batches
                totals.weigh(batch)
            yield Step(batches, number + position / len(self))


class StepTotals(NamedTuple):
    """The numbers of target tokens and of examples in an optimiser step, over all devices."""

    examples: int
    response_tokens: int
    rejected_tokens: int
    backward_tokens: int

    @classmethod
    def of(cls, split: EncodedSplit, rows: np.ndarray, lengths: np.ndarray) -> "StepTotals":
        """Count the examples `rows`. `lengths` has their token counts, as from `split.lengths`."""
        # Column 1 counts the tokens of the responses and of any rejected replies. Column 3 counts the target
        # tokens of the backward direction.
        totals = lengths.sum(axis=0).tolist()
        rejected = int(split.rejected.lengths(rows).sum()) if split.views.rejected else 0
        return cls(len(rows), totals[1] - rejected, rejected, totals[3] if split.views.backward else 0)

    def weigh(self, batch: Batch) -> None:
        """Weigh each token or pair of the batch by 1 / the step's total, or by 0 in a dummy batch."""
        share = 0 if batch.filler else 1
        batch.forward.token_weight = share / self.response_tokens
        if batch.backward is not None:
            batch.backward.token_weight = share / self.backward_tokens
        if batch.rejected is not None:
            batch.rejected.token_weight = share / self.rejected_tokens
            batch.pair_weight = share / self.examples


def built_ahead(items: Iterator[T], device: torch.device) -> Iterator[T]:
    """Build the next item while the device works on the current one.

    A thread is enough, since the backward pass and each wait for the device release the GIL.
    """
    if device.type == "cpu":  # the CPU has no idle cores for a second thread
        yield from items
        return

    def build() -> T | None:
        item = next(items, None)
        if device.type != "cuda":
            return item
        with torch.cuda.device(device):  # otherwise every process would also initialise the first GPU
            return apply_to_collection(item, torch.Tensor, torch.Tensor.pin_memory)

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(build)
        while (item := coming.result()) is not None:
            coming = thread.submit(build)
            yield item
