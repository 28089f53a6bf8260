"""A causal model's keys and values for the texts that it has read, kept from one reply to the next.

In a conversation, each context starts with the previous context and reply. Without this cache, reading those
tokens again at every turn takes most of the time on a CPU.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

_MAX_BYTES = 2 << 30

# One sequence's keys and values, each (heads, length, head width), by the index of their layer.
KeysAndValues = dict[int, tuple[Tensor, Tensor]]


class ContextCache:
    """Keys and values by token sequence.

    A full cache accepts no new sequence. Evicting the oldest would be worse: conversations take turns, so the
    oldest sequence is the next to be needed.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], KeysAndValues] = {}
        self._sorted: list[tuple[int, ...]] = []
        self._bytes = 0

    def longest_prefix(self, ids: Sequence[int]) -> tuple[int, KeysAndValues]:
        """Return the length of the longest cached prefix of `ids`, and the entry that starts with it."""
        length, nearest = self._nearest(tuple(ids))
        return length, self._entries.get(nearest, {})

    def store(self, ids: Sequence[int], states: KeysAndValues) -> None:
        """Keep a copy of a sequence's keys and values, in place of those of a sequence that it extends."""
        sequence = tuple(ids)
        length, nearest = self._nearest(sequence)
        if length == len(sequence):
            return
        if nearest and length == len(nearest):
            self._sorted.remove(nearest)
            self._bytes -= _size(self._entries.pop(nearest))
        if self._bytes + _size(states) <= _MAX_BYTES:
            self._entries[sequence] = {
                layer: (keys.clone(), values.clone()) for layer, (keys, values) in states.items()
            }
            insort(self._sorted, sequence)
            self._bytes += _size(states)

    def _nearest(self, sequence: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """Return the length of the longest prefix shared with a stored sequence, and that stored sequence."""
        place = bisect_left(self._sorted, sequence)  # in sorted order, the best match is a neighbour
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max(((_shared_length(sequence, other), other) for other in neighbours), default=(0, ()))


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _size(states: KeysAndValues) -> int:
    return sum(keys.nbytes + values.nbytes for keys, values in states.values())


def row_of(cache: Any, row: int, start: int = 0) -> KeysAndValues:
    """Return views of one row of a `transformers` cache, from the position `start` on."""
    return {
        index: (layer.keys[row, :, start:], layer.values[row, :, start:])
        for index, layer in enumerate(cache.layers)
        if layer.is_initialized  # a layer that shares another layer's keys has none
    }


def fill_rows(cache: Any, rows: Sequence[KeysAndValues], lengths: np.ndarray, width: int) -> None:
    """Fill an empty `transformers` cache with each row's first `lengths[row]` positions, left-padded."""
    for index, longest in rows[int(lengths.argmax())].items():
        layer = cache.layers[index]
        layer.update(
            *(part.new_zeros(()).expand(len(rows), len(part), width, part.shape[2]) for part in longest)
        )
        for row in np.flatnonzero(lengths).tolist():
            for filled, part in zip((layer.keys, layer.values), rows[row][index], strict=True):
                filled[row, :, width - lengths[row] :] = part[:, : lengths[row]]
