"""Nearest keys by squared L2 distance."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from retrieval.datastore import Datastore

_KEYS_PER_BLOCK = 16_384
_QUERIES_PER_BLOCK = 1024
_VALUES_PER_RERANK = 2**19  # small enough to stay in the processor's cache


class Neighbours(NamedTuple):
    """Each (queries, k), nearest first. A missing neighbour has entry -1, distance infinity and token 0."""

    distances: Tensor
    tokens: Tensor
    entries: Tensor

    def nearest(self, k: int) -> "Neighbours":
        return Neighbours(*(column[:, :k] for column in self))

    @classmethod
    def of(cls, store: Datastore, distances: Tensor, entries: Tensor, k: int) -> "Neighbours":
        """From a search's raw result, which may hold -1 or have fewer than `k` columns."""
        short = (0, k - entries.shape[1])
        entries = torch.nn.functional.pad(entries, short, value=-1)
        distances = torch.nn.functional.pad(distances.float(), short).masked_fill(entries < 0, torch.inf)
        tokens = store.token_tensor[entries.cpu()].long().to(entries.device)
        return cls(distances, tokens.masked_fill(entries < 0, 0), entries)


class Search(Protocol):
    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        """The `k` nearest entries to each of `queries` (queries, width), on the queries' device."""


def rerank(keys: Tensor, queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Distances and entries of the best `k` candidates (queries, candidates), by direct differences."""
    rows = max(1, _VALUES_PER_RERANK // (candidates.shape[1] * keys.shape[1]))
    if keys.is_cuda:
        rows *= 64
    distances = []
    for block, entries in zip(queries.split(rows), candidates.clamp(min=0).split(rows), strict=True):
        differences = keys.index_select(0, entries.flatten()).view(*entries.shape, -1).to(block.dtype)
        distances.append(torch.linalg.vector_norm(differences.sub_(block[:, None]), dim=2).square_())
    ranked = torch.cat(distances).masked_fill_(candidates < 0, torch.inf).sort(dim=1, stable=True)
    return ranked.values[:, :k], candidates.gather(1, ranked.indices[:, :k])


class ExactSearch:
    """Compares every key, in float64: a float32 matrix product cannot tell close keys apart."""

    def __init__(self, store: Datastore) -> None:
        self.store = store
        self.keys = store.key_tensor

    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if queries.is_mps else queries.device
        self.keys = self.keys.to(device)
        found = [self._search(block, k) for block in queries.to(device).double().split(_QUERIES_PER_BLOCK)]
        distances, entries = (torch.cat(parts) for parts in zip(*found, strict=True))
        return Neighbours.of(self.store, distances.float().to(queries.device), entries.to(queries.device), k)

    def _search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, entries = [], []
        for start in range(0, len(self.keys), _KEYS_PER_BLOCK):
            keys = self.keys[start : start + _KEYS_PER_BLOCK].double()
            block = torch.addmm(keys.square().sum(dim=1), queries, keys.T, alpha=-2)
            best = block.topk(min(k, len(keys)), largest=False)
            scores.append(best.values)
            entries.append(best.indices + start)
        chosen = torch.cat(scores, dim=1).topk(min(k, len(self.keys)), largest=False).indices
        return rerank(self.keys, queries, torch.cat(entries, dim=1).gather(1, chosen).sort(dim=1).values, k)
