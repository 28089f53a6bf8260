"""Exact nearest-neighbour search and reranking, by squared L2 distance.

`entries` are indices into the datastore. An entry of -1 marks a missing neighbour.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from retort_core import devices
from retrieval.datastore import Datastore
from retrieval.neighbours import Neighbours

_KEYS_PER_BLOCK = 16_384
_KEYS_PER_GROUP = 16
_SCORES_PER_PASS = 2**25
_VALUES_PER_RERANK = 2**19  # small enough to stay in the processor's cache
_BYTES_KEPT_WITHOUT_GPU = 1 << 30
# Extra candidates beyond k, to catch the keys that rounding errors have ranked too low.
_EXTRA_ON_CPU, _EXTRA_ON_DEVICE = 8, 256
# The matrix product's rounding error in a squared distance is at most this fraction of the squared norms
# involved. With distilgpt2's keys, the error reaches a fifth of this bound.
_RELATIVE_ROUNDING_ERROR = 2**-17


def fits(size: int, device: torch.device) -> bool:
    """Return whether a search may keep `size` bytes on the device, next to the model and its cache."""
    memory = devices.total_memory(device)
    return size <= (_BYTES_KEPT_WITHOUT_GPU if memory is None else memory // 3)


def placed_keys(store: Datastore, device: torch.device) -> Tensor:
    """Return the datastore's keys: on the device if they fit, and otherwise memory-mapped from their file."""
    return store.key_tensor.to(device) if fits(store.keys.nbytes, device) else store.key_tensor


class Search(Protocol):
    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        """Return the `k` nearest entries to each of `queries` (queries, width), on the queries' device."""


def rerank(keys: Tensor, queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the distances and entries of the nearest `k` of the `candidates` (queries, candidates).

    Distances come from subtracting the vectors, which is more accurate than a matrix product.
    """
    rows = max(1, _VALUES_PER_RERANK // (candidates.shape[1] * keys.shape[1]))
    if not keys.is_cpu:
        rows *= 64
    distances = []
    for block, entries in zip(queries.split(rows), candidates.clamp(min=0).split(rows), strict=True):
        differences = keys.index_select(0, entries.flatten()).view(*entries.shape, -1).to(block.dtype)
        distances.append(torch.linalg.vector_norm(differences.sub_(block[:, None]), dim=2).square_())
    ranked = torch.cat(distances).masked_fill_(candidates < 0, torch.inf).sort(dim=1, stable=True)
    return ranked.values[:, :k], candidates.gather(1, ranked.indices[:, :k])


def found_neighbours(store: Datastore, distances: Tensor, entries: Tensor, k: int) -> Neighbours:
    """Build Neighbours from a search's raw result, padding it to `k` neighbours with missing ones."""
    padding = (0, k - entries.shape[1])
    entries = torch.nn.functional.pad(entries, padding, value=-1)
    missing = entries < 0
    distances = torch.nn.functional.pad(distances.float(), padding).masked_fill(missing, torch.inf)
    tokens = store.placed("tokens", entries.device)[entries].long().masked_fill(missing, 0)
    return Neighbours(distances, tokens, entries, store)


class ExactSearch:
    """Finds candidates with a float32 matrix product over all keys, and reranks them by exact distance.

    The product is too imprecise to order very close keys. On a CPU, the search retries with more candidates
    for any query where that could matter. On other devices that check would force a synchronisation, so the
    search always takes many candidates.
    """

    def __init__(self, store: Datastore) -> None:
        self.store = store
        self.device: torch.device | None = None

    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        with devices.in_float32(queries.device):
            if queries.device != self.device:
                self._place(queries.device)
            extra = _EXTRA_ON_CPU if queries.is_cpu else _EXTRA_ON_DEVICE
            distances, entries = self._nearest(queries.float(), k, k + extra)
        return found_neighbours(self.store, distances.to(queries.device), entries.to(queries.device), k)

    def _place(self, device: torch.device) -> None:
        self.device, self.keys = device, placed_keys(self.store, device)
        # Rounding errors grow with the norms. Centring reduces the norms and changes no distance.
        self.centre = self.keys[:: max(1, len(self.keys) // 4096)].to(device).float().mean(dim=0)
        # Cache the centred keys if there is room for both copies: 2 bytes per value, plus 4 in float32.
        can_cache = fits(6 * self.keys.numel(), device)
        self.blocks = (
            [(devices.packed(keys), norms) for keys, norms in self._centred()] if can_cache else None
        )

    def _centred(self) -> Iterator[tuple[Tensor, Tensor]]:
        for block in self.keys.split(_KEYS_PER_BLOCK):
            keys = block.to(self.device).float() - self.centre
            yield keys, keys.square().sum(dim=1)

    def _nearest(self, queries: Tensor, k: int, wanted: int) -> tuple[Tensor, Tensor]:
        """Return the distances and entries of the nearest `k` keys, chosen from `wanted` candidates."""
        wanted, results = min(wanted, len(self.keys)), []
        for part in queries.split(max(1, _SCORES_PER_PASS // max(_KEYS_PER_BLOCK, 8 * wanted))):
            centred = part - self.centre
            scores, candidates = self._candidates(centred, wanted)
            key_device = self.keys.device
            distances, entries = rerank(
                self.keys, part.to(key_device), candidates.sort(dim=1).values.to(key_device), k
            )
            if part.is_cpu and wanted < len(self.keys):
                norms, farthest = centred.square().sum(dim=1), distances[:, -1]
                error = _RELATIVE_ROUNDING_ERROR * (norms + farthest)
                if (unsure := scores.amax(dim=1) + norms - error < farthest).any():
                    distances[unsure], entries[unsure] = self._nearest(part[unsure], k, 8 * wanted)
            results.append((distances, entries))
        distances, entries = map(torch.cat, zip(*results, strict=True))
        return distances, entries

    def _candidates(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the scores and entries of the nearest `count` keys. A score is |query - key|² - |query|²."""
        scores, entries, doubled = queries[:, :0], queries[:, :0].long(), -2 * queries
        for number, (keys, norms) in enumerate(self.blocks or self._centred()):
            least, columns = _smallest(devices.linear(doubled, keys, norms), count)
            scores, kept = _smallest(torch.cat([scores, least], dim=1), count)
            entries = torch.cat([entries, columns + number * _KEYS_PER_BLOCK], dim=1).gather(1, kept)
        return scores, entries


def _smallest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` smallest scores of each row and their indices, unsorted.

    For speed, each row is split into groups, and `topk` searches only the `count` groups with the smallest
    minima. Those groups always hold the `count` smallest scores.
    """
    rows, width = scores.shape
    groups = width // _KEYS_PER_GROUP
    if groups < 4 * count or width % _KEYS_PER_GROUP:
        return scores.topk(min(count, width), largest=False, sorted=False)
    chosen = scores.view(rows, -1, groups).amin(dim=1).topk(count, largest=False, sorted=False).indices
    columns = (chosen[:, None] + torch.arange(0, width, groups, device=scores.device)[:, None]).flatten(1)
    least, among = scores.gather(1, columns).topk(count, largest=False, sorted=False)
    return least, columns.gather(1, among)
