"""The result of a nearest-neighbour search. Each tensor has one row per query."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from retrieval.datastore import Datastore


class Origins(NamedTuple):
    """The location of each neighbour's token in the training split.

    Each field is (rows, k), with -1 for a missing neighbour.

    Attributes:
        task: The index in `data.tasks` of the example's language pair, such as `zh-en`.
        dialogue: The dialogue's index, from 0.
        turn: The response's index in that dialogue, from 0.
        position: The token's index in that response, from 0.
    """

    task: Tensor
    dialogue: Tensor
    turn: Tensor
    position: Tensor


@dataclass(frozen=True)
class Neighbours:
    """The nearest stored keys of each query. A missing neighbour has distance infinity, token 0 and entry -1.

    Attributes:
        distances: (rows, k), squared L2 distances from the query, nearest first. They are measured after the
            datastore's key transform, if it has one.
        tokens: (rows, k), each key's value: the next token in the training response.
        entries: (rows, k), each key's index in the datastore.
    """

    distances: Tensor
    tokens: Tensor
    entries: Tensor
    store: Datastore | None = field(default=None, repr=False)

    @property
    def origins(self) -> Origins:
        """The location of each neighbour in the training split."""
        assert self.store is not None
        origins = self.store.placed("origins", self.entries.device)[self.entries].long()
        return Origins(*origins.masked_fill(self.entries[..., None] < 0, -1).unbind(dim=-1))

    def nearest(self, k: int) -> "Neighbours":
        """Return the nearest `k` neighbours of each row."""
        return self[:, :k]

    def to(self, device: torch.device | str) -> "Neighbours":
        distances, tokens, entries = (part.to(device) for part in (self.distances, self.tokens, self.entries))
        return replace(self, distances=distances, tokens=tokens, entries=entries)

    def __getitem__(self, rows: Tensor | slice | tuple[slice, slice]) -> "Neighbours":
        return Neighbours(self.distances[rows], self.tokens[rows], self.entries[rows], self.store)
