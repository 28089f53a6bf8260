"""Nearest keys by squared L2 distance."""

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
# Candidates beyond k, for the keys that rounding has put too far back.
_SPARE, _SPARE_ON_DEVICE = 8, 256
# Of a score, relative to the squared norms in it. distilgpt2's keys show up to a fifth of this.
_ROUNDING = 2**-17


def fits(size: int, device: torch.device) -> bool:
    """Whether a search may keep so many bytes on the device, beside the model and its cache."""
    memory = devices.total_memory(device)
    return size <= (_BYTES_KEPT_WITHOUT_GPU if memory is None else memory // 3)


def placed_keys(store: Datastore, device: torch.device) -> Tensor:
    """Return the store's keys: on the device if they fit, and else mapped from their file."""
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


def found_neighbours(store: Datastore, distances: Tensor, entries: Tensor, k: int) -> Neighbours:
    """Look up the tokens of a search's raw result, which may hold -1 or have fewer than `k` columns."""
    short = (0, k - entries.shape[1])
    entries = torch.nn.functional.pad(entries, short, value=-1)
    missing = entries < 0
    distances = torch.nn.functional.pad(distances.float(), short).masked_fill(missing, torch.inf)
    tokens = store.placed("tokens", entries.device)[entries].long().masked_fill(missing, 0)
    return Neighbours(distances, tokens, entries, store)


class ExactSearch:
    """A float32 product over all the keys finds candidates, and direct differences rank them.

    The product cannot tell very close keys apart. A CPU takes more candidates wherever that could matter.
    Another device would have to wait to know, so it always takes many.
    """

    def __init__(self, store: Datastore) -> None:
        self.store = store
        self.device: torch.device | None = None

    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        with devices.in_float32(queries.device):
            if queries.device != self.device:
                self._place(queries.device)
            spare = _SPARE if queries.is_cpu else _SPARE_ON_DEVICE
            distances, entries = self._nearest(queries.float(), k, k + spare)
        return found_neighbours(self.store, distances.to(queries.device), entries.to(queries.device), k)

    def _place(self, device: torch.device) -> None:
        self.device, self.keys = device, placed_keys(self.store, device)
        # Rounding grows with the norms, and centring changes no distance.
        self.centre = self.keys[:: max(1, len(self.keys) // 4096)].to(device).float().mean(dim=0)
        is_kept = fits(6 * self.keys.numel(), device)
        self.blocks = [(devices.packed(keys), norms) for keys, norms in self._centred()] if is_kept else None

    def _centred(self) -> Iterator[tuple[Tensor, Tensor]]:
        for block in self.keys.split(_KEYS_PER_BLOCK):
            keys = block.to(self.device).float() - self.centre
            yield keys, keys.square().sum(dim=1)

    def _nearest(self, queries: Tensor, k: int, wanted: int) -> tuple[Tensor, Tensor]:
        wanted, found = min(wanted, len(self.keys)), []
        for part in queries.split(max(1, _SCORES_PER_PASS // max(_KEYS_PER_BLOCK, 8 * wanted))):
            centred = part - self.centre
            scores, candidates = self._candidates(centred, wanted)
            near = self.keys.device
            distances, entries = rerank(self.keys, part.to(near), candidates.sort(dim=1).values.to(near), k)
            if part.is_cpu and wanted < len(self.keys):
                norms, farthest = centred.square().sum(dim=1), distances[:, -1]
                error = _ROUNDING * (norms + farthest)
                if (unsure := scores.amax(dim=1) + norms - error < farthest).any():
                    distances[unsure], entries[unsure] = self._nearest(part[unsure], k, 8 * wanted)
            found.append((distances, entries))
        distances, entries = map(torch.cat, zip(*found, strict=True))
        return distances, entries

    def _candidates(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The least squared distances, less each query's squared norm, and their entries."""
        scores, entries, doubled = queries[:, :0], queries[:, :0].long(), -2 * queries
        for number, (keys, norms) in enumerate(self.blocks or self._centred()):
            least, places = _least(devices.linear(doubled, keys, norms), count)
            scores, places_kept = _least(torch.cat([scores, least], dim=1), count)
            entries = torch.cat([entries, places + number * _KEYS_PER_BLOCK], dim=1).gather(1, places_kept)
        return scores, entries


def _least(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, unsorted. The least scores lie in the groups with the least minima, which are quick to find."""
    rows, width = scores.shape
    groups = width // _KEYS_PER_GROUP
    if groups < 4 * count or width % _KEYS_PER_GROUP:
        return scores.topk(min(count, width), largest=False, sorted=False)
    chosen = scores.view(rows, -1, groups).amin(dim=1).topk(count, largest=False, sorted=False).indices
    places = (chosen[:, None] + torch.arange(0, width, groups, device=scores.device)[:, None]).flatten(1)
    least, among = scores.gather(1, places).topk(count, largest=False, sorted=False)
    return least, places.gather(1, among)
