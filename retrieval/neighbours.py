"""What a search finds for each query."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from retrieval.datastore import Datastore


class Origins(NamedTuple):
    """Where in the training split each neighbour's token stands. Each is (rows, k), and -1 if it is missing.

    Attributes:
        task: Its task's place in `data.tasks`.
        dialogue: Its dialogue's number, from 0.
        turn: Its response's place in that dialogue, from 0.
        position: Its place in that response, from 0.
    """

    task: Tensor
    dialogue: Tensor
    turn: Tensor
    position: Tensor


@dataclass(frozen=True)
class Neighbours:
    """The nearest stored keys. A missing one has distance infinity, token 0 and entry -1.

    Attributes:
        distances: (rows, k), squared L2 distances between transformed keys, nearest first.
        tokens: (rows, k), the token that followed each key.
        entries: (rows, k), each key's number in the store.
    """

    distances: Tensor
    tokens: Tensor
    entries: Tensor
    store: Datastore | None = field(default=None, repr=False)

    @property
    def origins(self) -> Origins:
        """Where each came from."""
        assert self.store is not None
        found = self.store.placed("origins", self.entries.device)[self.entries].long()
        return Origins(*found.masked_fill(self.entries[..., None] < 0, -1).unbind(dim=-1))

    def nearest(self, k: int) -> "Neighbours":
        """The first `k` of each row."""
        return self[:, :k]

    def to(self, device: torch.device | str) -> "Neighbours":
        distances, tokens, entries = (one.to(device) for one in (self.distances, self.tokens, self.entries))
        return replace(self, distances=distances, tokens=tokens, entries=entries)

    def __getitem__(self, rows: Tensor | slice | tuple[slice, slice]) -> "Neighbours":
        return Neighbours(self.distances[rows], self.tokens[rows], self.entries[rows], self.store)
