"""What a Trainer iterates over: an epoch of optimiser steps, or a pass over a split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import distributed

from datamodules.batch import Batch, Step
from datamodules.batching import PassCosts, StepSampler, hidden_labels, share_out
from datamodules.prefetch import built_ahead
from datamodules.settings import Views
from datamodules.tokens.encoding import EncodedSplit
from retort_core.lightning_internals import batches_begun_in_epoch

if TYPE_CHECKING:
    from datamodules.datamodule import DialogueData


@dataclass(frozen=True)
class BatchSpec:
    """What a method asks of its batches."""

    views: Views = Views()  # noqa: RUF009 (frozen)
    costs: PassCosts = PassCosts()  # noqa: RUF009 (a tuple)
    validates_by_loss: bool = False  # so validation batches have the views too
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    connected = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if connected else (0, 1)


@dataclass
class SplitLoader:
    """One device's part of a pass over a split. Whole batches are dealt out, so none is repeated."""

    data: "DialogueData"
    name: str  # of the split
    split: EncodedSplit
    batches: Sequence[np.ndarray]
    with_views: bool = False

    def __len__(self) -> int:
        # Lightning skips the hooks of a device that has no batch, and the others would wait for it.
        rank, ranks = place()
        return max(1, len(self.batches[rank::ranks]))

    def __iter__(self) -> Iterator[Batch]:
        return built_ahead(self.share(*place()), self.data.current_needs.device)

    def share(self, rank: int, ranks: int) -> Iterator[Batch]:
        dealt = list(enumerate(self.batches))[rank::ranks]
        for number, rows in dealt or [(0, np.zeros(1, np.int64))]:
            shown = np.zeros((len(rows), len(self.split.layout.labels)), bool)
            batch = self.split.training_batch(rows, shown) if self.with_views else self.split.batch(rows)
            batch.number, batch.filler = number, not dealt
            yield batch


class TrainingSteps:
    """An epoch's optimiser steps. They follow from the seed and the epoch, which makes a resume exact."""

    def __init__(self, data: "DialogueData", needs: BatchSpec) -> None:
        self.data, self.costs, self.device = data, needs.costs, needs.device
        self.split = data.encoded("train").viewed(needs.views)
        self.sequences = self.split.sequences(np.arange(len(self.split.examples)), training=True)
        self.lengths = self.sequences.lengths
        settings = data.settings
        self.sampler = StepSampler(self.lengths[:, 0], settings.batch_size, settings.batch_tokens, data.seed)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Step]:
        # A generator, because Lightning makes the iterator before it restores its progress.
        trainer = self.data.trainer
        done = batches_begun_in_epoch(trainer) if trainer is not None and trainer.training else 0
        yield from built_ahead(self.epoch(self.sampler.current_epoch, done, *place()), self.device)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader resumes. The Trainer's own progress says where."""
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        pass

    def epoch(self, number: int, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        split, lengths, settings = self.split, self.lengths, self.data.settings
        tokens = self.costs.tokens(settings.device_tokens)
        tokens = min(tokens, self.costs.enough_tokens or tokens)
        kinds = len(split.layout.labels)
        hidden = hidden_labels(len(split.examples), kinds, settings.label_dropout, self.data.seed, number)
        for position, step in enumerate(self.sampler.epoch(number)[start:], start=start + 1):
            parts = share_out(step, lengths, rank, ranks, tokens, self.costs)
            chosen = map(self.sequences.rows, parts or [step[:1]])
            batches = [split.training_batch(rows, hidden[rows]) for rows in chosen]
            weights = bool(parts) / lengths[step].sum(axis=0)
            for batch in batches:
                batch.filler = not parts
                batch.forward.token_weight = float(weights[1])
                if batch.backward is not None:
                    batch.backward.token_weight = float(weights[3])
            yield Step(batches, number + position / len(self))
