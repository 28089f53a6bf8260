"""Nearest keys by squared L2 distance."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from retort_core import devices
from retrieval.datastore import Datastore

_KEYS_PER_BLOCK = 16_384
_QUERIES_PER_BLOCK = 1024
_VALUES_PER_RERANK = 2**19  # small enough to stay in the processor's cache
_BYTES_KEPT_WITHOUT_GPU = 1 << 29


class Neighbours(NamedTuple):
    """Each (queries, k), nearest first. A missing neighbour has entry -1, distance infinity and token 0."""

    distances: Tensor
    tokens: Tensor
    entries: Tensor

    def nearest(self, k: int) -> "Neighbours":
        return Neighbours(*(column[:, :k] for column in self))

    @classmethod
    def of(cls, tokens: Tensor, distances: Tensor, entries: Tensor, k: int) -> "Neighbours":
        """From the store's `tokens` and a search's raw result, which may hold -1 or have too few columns."""
        short = (0, k - entries.shape[1])
        entries = torch.nn.functional.pad(entries, short, value=-1)
        missing = entries < 0
        distances = torch.nn.functional.pad(distances.float(), short).masked_fill(missing, torch.inf)
        return cls(distances, tokens[entries].long().masked_fill(missing, 0), entries)


def fits(size: int, device: torch.device) -> bool:
    """Whether a search may keep so many bytes on the device, beside the model and its cache."""
    memory = devices.total_memory(device)
    return size <= (_BYTES_KEPT_WITHOUT_GPU if memory is None else memory // 3)


def placed_keys(store: Datastore, device: torch.device) -> Tensor:
    """On the device if they fit, and else mapped from their file."""
    return store.key_tensor.to(device) if fits(store.keys.nbytes, device) else store.key_tensor


class Search(Protocol):
    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        """The `k` nearest entries to each of `queries` (queries, width), on the queries' device."""


def rerank(keys: Tensor, queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Distances and entries of the best `k` candidates (queries, candidates), by direct differences."""
    rows = max(1, _VALUES_PER_RERANK // (candidates.shape[1] * keys.shape[1]))
    if not keys.is_cpu:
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
        self.device: torch.device | None = None

    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if queries.is_mps else queries.device
        if device != self.device:
            self.device, self.keys = device, placed_keys(self.store, device)
            self.tokens = self.store.token_tensor.to(queries.device)
            self.blocks = list(self._converted()) if fits(10 * self.keys.numel(), device) else None
        found = [self._search(block, k) for block in queries.to(device).double().split(_QUERIES_PER_BLOCK)]
        distances, entries = (torch.cat(parts) for parts in zip(*found, strict=True))
        return Neighbours.of(self.tokens, distances.float().to(queries.device), entries.to(queries.device), k)

    def _converted(self) -> Iterator[tuple[Tensor, Tensor]]:
        for block in self.keys.split(_KEYS_PER_BLOCK):
            keys = block.to(self.device).double()
            yield keys, keys.square().sum(dim=1)

    def _search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, entries = [], []
        for number, (keys, norms) in enumerate(self.blocks or self._converted()):
            best = torch.addmm(norms, queries, keys.T, alpha=-2).topk(min(k, len(keys)), largest=False)
            scores.append(best.values)
            entries.append(best.indices + number * _KEYS_PER_BLOCK)
        chosen = torch.cat(scores, dim=1).topk(min(k, len(self.keys)), largest=False).indices
        candidates = torch.cat(entries, dim=1).gather(1, chosen).sort(dim=1).values
        return rerank(self.keys, queries.to(self.keys.device), candidates.to(self.keys.device), k)
