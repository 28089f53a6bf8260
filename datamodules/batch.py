"""What a model gets: padded token ids, and how they count toward the step's loss."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retort_core.devices import at_true, put_at_true


@dataclass
class Padded:
    """Right-padded sequences.

    Attributes:
        ids: (rows, length).
        mask: (rows, length), true at real tokens.
        turns: For a source, (rows, length): the utterance at each position, counted from 0. Labels, tags
            and padding have -1.
    """

    ids: Tensor
    mask: Tensor
    turns: Tensor | None = None
    # Of a source that is to be answered: (rows,), the seed of each row's samples. A slice drops it, since a
    # row that it repeats would repeat its samples.
    seeds: np.ndarray | None = field(default=None, init=False, repr=False)
    # Of real tokens. Known on the host, it spares a wait for the device.
    _count: int | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, sequences: list[np.ndarray], pad: int) -> "Padded":
        lengths = np.array([len(sequence) for sequence in sequences])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, pad, dtype=np.int64)
        ids[mask] = np.concatenate(sequences)
        padded = cls(torch.from_numpy(ids), torch.from_numpy(mask))
        padded._count = int(lengths.sum())
        return padded

    def with_ids(self, ids: Tensor) -> "Padded":
        padded = copy.copy(self)
        padded.ids = ids
        return padded

    def real(self, values: Tensor) -> Tensor:
        """`values[mask]`, from (rows, length, ...) to (tokens, ...), without a wait for the device."""
        return at_true(values, self.mask, self.count)

    def spread(self, per_token: Tensor) -> Tensor:
        """The reverse of `real`, with zeros at the padding."""
        return put_at_true(per_token.new_zeros(*self.mask.shape, *per_token.shape[1:]), self.mask, per_token)

    @property
    def tokens(self) -> Tensor:
        """The real tokens, row after row: (tokens,)."""
        return self.real(self.ids)

    @property
    def count(self) -> int:
        return int(self.mask.sum()) if self._count is None else self._count

    @property
    def lengths(self) -> Tensor:
        """The number of real tokens in each row: (rows,)."""
        return self.mask.sum(dim=1)

    def rows(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.ids.tolist(), self.lengths.tolist(), strict=True)]

    def __getitem__(self, rows: slice | Tensor) -> "Padded":
        return Padded(self.ids[rows], self.mask[rows], None if self.turns is None else self.turns[rows])

    def row_sums(self, per_token: Tensor) -> Tensor:
        """Adds up each row's values.

        Args:
            per_token: (real tokens,), in the order of `tokens`.

        Returns:
            (rows,).
        """
        return self.spread(per_token).sum(dim=1)


class Packed(NamedTuple):
    """For a causal model: sequences of source, prefix and target, of which one may serve several rows."""

    ids: Tensor  # (sequences, length), right-padded
    places: Tensor  # (target tokens,): in `ids.flatten()`, the position that predicts each

    @classmethod
    def of(cls, sequences: list[np.ndarray], targets: list[int], numbers: np.ndarray, pad: int) -> "Packed":
        """Each row's sequence ends in so many `targets`. Of those with one number, the longest holds all."""
        lengths = list(map(len, sequences))
        longest = {numbers[row]: sequences[row] for row in np.argsort(lengths)}
        ids = Padded.of([longest[number] for number in range(len(longest))], pad).ids
        ends = numbers * ids.shape[1] + lengths
        places = [np.arange(end - count, end) for end, count in zip(ends, targets, strict=True)]
        return cls(ids, torch.from_numpy(np.concatenate(places)))


@dataclass
class Direction:
    """A source and the utterance to predict from it.

    Attributes:
        source: What the model reads.
        nearest: (rows, source length), true at the utterance next to the target.
        prefix: (rows, prefix length), the decoder's forced first ids.
        target: What the model is to write. It ends with EOS, unless it had to be cut.
        token_weight: One over the target tokens of the whole step, on all devices.
    """

    source: Padded
    nearest: Tensor
    prefix: Tensor
    target: Padded
    token_weight: float
    # It rests on the fields above, so `dataclasses.replace` drops it.
    packed: Packed | None = field(default=None, init=False)

    def mean(self, per_token: Tensor) -> Tensor:
        """This batch's share of the step's mean, which weighs every token alike on any number of devices.

        Args:
            per_token: (target tokens,).

        Returns:
            A scalar.
        """
        return per_token.sum() * self.token_weight


@dataclass
class WholeDialogue:
    """Past and future in one sequence, with masks over the two utterances beside the cut."""

    source: Padded
    response: Tensor
    last_of_past: Tensor


@dataclass
class Batch:
    """Examples as a method or a generator gets them.

    Attributes:
        rows: Which examples of the split these are.
        language: That of the responses, if they share one.
        forward: The past, and the response as its target.
        backward: Under `Views.backward`, the reversed future, and the past's last utterance as its target.
        dialogue: Under `Views.dialogue`, past and future in one sequence.
        future: Under `Views.future`, the utterances after the response, as a source.
    """

    rows: np.ndarray
    language: str | None
    forward: Direction
    backward: Direction | None = None
    dialogue: WholeDialogue | None = None
    number: int = 0  # its place in a pass over a split, whatever the number of devices
    filler: bool = False  # only keeps a device without examples in step with the others
    future: Padded | None = None


@dataclass
class Step:
    """One device's part of an optimiser step."""

    batches: list[Batch]
    epoch: float  # epochs done once the step is taken
