"""Batches of padded token ids, and their weights in the loss of an optimiser step.

Each row of a batch is one example: a dialogue that is cut before a response. The past is the context before
the response. The future is the response and the utterances after it. `Batch.backward` and `Batch.dialogue`
include the future in this sense, but `Batch.future`, despite its name, leaves out the response.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retort_core.devices import at_true, put_at_true

# A function that receives each token of a reply, including EOS, as soon as the token is chosen. It returns
# whether to continue the reply.
TokenListener = Callable[[int], bool]


@dataclass
class Padded:
    """Right-padded sequences.

    Attributes:
        ids: (rows, length).
        mask: (rows, length), true at real tokens.
        turns: (rows, length), for model inputs only: the index of the utterance that each token is in. It is
            -1 for padding, language tags and label tokens, such as the token for the response's emotion.
    """

    ids: Tensor
    mask: Tensor
    turns: Tensor | None = None
    # (rows,): each row's sampling seed, set when the source is used for generation. `padded[rows]` drops the
    # seeds, because an index tensor may repeat a row, and the copies would then draw identical samples.
    seeds: np.ndarray | None = field(default=None, init=False, repr=False)
    # Each row's listener, set when the replies to this source are streamed. Otherwise it is empty.
    listeners: Sequence[TokenListener] = field(default=(), init=False, repr=False)
    # The number of real tokens, cached on the host to avoid a device synchronisation.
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
        """Return `values[mask]`, from (rows, length, ...) to (tokens, ...), without a device sync."""
        return at_true(values, self.mask, self.count)

    def spread(self, per_token: Tensor) -> Tensor:
        """Invert `real`: return (rows, length, ...), with zeros at the padding."""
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
        """Return each row's ids without the padding."""
        return [row[:length] for row, length in zip(self.ids.tolist(), self.lengths.tolist(), strict=True)]

    def __getitem__(self, rows: slice | Tensor) -> "Padded":
        return Padded(self.ids[rows], self.mask[rows], None if self.turns is None else self.turns[rows])

    def row_sums(self, per_token: Tensor) -> Tensor:
        """Add up each row's values.

        Args:
            per_token: (real tokens,), in the order of `tokens`.

        Returns:
            (rows,).
        """
        return self.spread(per_token).sum(dim=1)


class SharedPrefixInput(NamedTuple):
    """A causal model's input with prefix sharing. Unrelated examples are never concatenated.

    Each row's source, `Direction.prefix` and target are joined into one sequence. If one row's sequence is
    the start of another's, as with two responses in one dialogue, the rows can share the longer sequence.
    The model then reads their common tokens only once.
    """

    ids: Tensor  # (sequences, length), right-padded
    places: Tensor  # (target tokens,): the position in `ids.flatten()` that predicts each token

    @classmethod
    def of(
        cls, sequences: list[np.ndarray], target_lengths: list[int], groups: np.ndarray, pad: int
    ) -> "SharedPrefixInput":
        """Pack the rows' sequences.

        Args:
            sequences: Each row's token ids.
            target_lengths: Each row's number of target tokens, which its last positions predict.
            groups: Each row's index in the packed `ids`. Rows with the same index share their longest
                sequence.
            pad: The padding token's id.
        """
        lengths = list(map(len, sequences))
        longest = {groups[row]: sequences[row] for row in np.argsort(lengths)}
        ids = Padded.of([longest[group] for group in range(len(longest))], pad).ids
        ends = groups * ids.shape[1] + lengths
        places = [np.arange(end - count, end) for end, count in zip(ends, target_lengths, strict=True)]
        return cls(ids, torch.from_numpy(np.concatenate(places)))


@dataclass
class Direction:
    """The sources and targets for one direction of prediction, forward or backward in the dialogue.

    The forward direction predicts the response from the past. The backward direction predicts the past's last
    utterance from the reversed future.

    Attributes:
        source: What the model reads.
        nearest: (rows, source length), a mask of the source's last utterance. In the dialogue, that utterance
            is the nearest to the target: just before it going forward, and just after it going backward.
        prefix: (rows, prefix length), the ids that the decoder is given before it writes the target.
        target: What the model should write. It ends with EOS, unless it was truncated.
        token_weight: 1 / the number of target tokens in the whole optimiser step, over all devices.
    """

    source: Padded
    nearest: Tensor
    prefix: Tensor
    target: Padded
    token_weight: float
    # The same tokens as one sequence, for a causal model only. `dataclasses.replace` resets this field,
    # because it is derived from the fields above.
    packed: SharedPrefixInput | None = field(default=None, init=False)

    def mean(self, per_token: Tensor) -> Tensor:
        """Return this batch's share of the mean over the optimiser step's target tokens.

        Every token has the same weight, on any number of devices.

        Args:
            per_token: (target tokens,).

        Returns:
            A scalar.
        """
        return per_token.sum() * self.token_weight


@dataclass
class WholeDialogue:
    """The past and the future in one sequence, with masks of the response and the utterance before it."""

    source: Padded
    response: Tensor
    last_of_past: Tensor


@dataclass
class Batch:
    """A batch of examples, as a model receives it in training, scoring or decoding.

    A training method asks for the optional fields with `datamodules.settings.Views`.

    Attributes:
        rows: The examples' indices in their split.
        language: The language of the responses, or None if they differ in language.
        forward: The past as the source, and the response as the target.
        backward: The reversed future as the source, and the past's last utterance as the target. It is set
            only with `Views.backward`.
        dialogue: The past and the future in one sequence. It is set only with `Views.dialogue`.
        future: The utterances after the response, as a source. Unlike `backward` and `dialogue`, this field
            leaves out the response. It is set only with `Views.future`.
        rejected: The same source and prefix as `forward`, with the rejected reply as the target. The target
            of `forward` is then the chosen reply. It is set only with `Views.rejected`.
        pair_weight: 1 / the number of preference pairs in the whole optimiser step, over all devices.
        pair_width: For a causal model, the most tokens that a row needs if the model reads its source and
            prefix once, followed by both replies. The last token of a reply is predicted but not read.
        split: The name of the split that `rows` refers to, if the batch comes from a data loader.
    """

    rows: np.ndarray
    language: str | None
    forward: Direction
    backward: Direction | None = None
    dialogue: WholeDialogue | None = None
    number: int = 0  # the batch's index in a pass over the split, counted across all devices
    filler: bool = False  # a dummy batch, which keeps a device without examples in sync with the others
    future: Padded | None = None
    rejected: Direction | None = None
    pair_weight: float = 0
    pair_width: int = 0
    split: str = ""

    def pair_mean(self, per_pair: Tensor) -> Tensor:
        """Return this batch's share of the mean over the optimiser step's preference pairs.

        Every pair has the same weight, in any number of passes and on any number of devices.

        Args:
            per_pair: (rows,).

        Returns:
            A scalar.
        """
        return per_pair.sum() * self.pair_weight


@dataclass
class Step:
    """One device's part of an optimiser step."""

    batches: list[Batch]
    epoch: float  # the number of epochs completed after this step
