"""Measuring the recall of an approximate search, and searching harder until that recall is enough."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from retrieval.datastore import Datastore
from retrieval.search import ExactSearch, Search, rerank
from retrieval.settings import KnnSettings

RECALL_AT = 16
RECALL_QUERIES = 256
# Above 0.9 by about the error of a measured recall, so that other queries get 0.9 too.
WANTED_RECALL = 0.92


def recall(store: Datastore, queries: Tensor, found: Tensor, nearest: Tensor) -> float:
    """The share of the entries `found` that are no farther than the last of the `nearest` entries.

    Both are (queries, k). Distances decide, since copies of one key are equally good answers.
    """
    ours, best = (
        rerank(store.key_tensor, queries.cpu().double(), entries.cpu(), entries.shape[1])[0]
        for entries in (found, nearest)
    )
    return float(((ours <= best[:, -1:]) & ours.isfinite()).sum() / best.isfinite().sum())


class HeldOut:
    """Queries with their nearest keys. The store's own keys would not do: they lie nearer to their lists."""

    def __init__(self, store: Datastore, queries: Tensor) -> None:
        self.store, self.queries = store, queries
        self.nearest = ExactSearch(store)(queries, RECALL_AT).entries

    def recall_of(self, search: Search) -> float:
        return recall(self.store, self.queries, search(self.queries, RECALL_AT).entries, self.nearest)


class Effort(NamedTuple):
    """How hard an index searches: the lists that it probes, and its candidates per neighbour."""

    probes: int = 16
    rerank: int = 3

    def under(self, settings: KnnSettings) -> "Effort":
        """Return this effort with the values that the user has set in place of its own."""
        return Effort(
            settings.probes or self.probes, self.rerank if settings.rerank is None else settings.rerank
        )


# From here on, a finer index is the cheaper way to find more.
MOST_EFFORT = Effort(probes=256, rerank=24)


def raised(effort: Effort, measure: Callable[[Effort], float]) -> tuple[Effort, float]:
    """Double whichever value gains more, until the recall is enough or both have reached `MOST_EFFORT`."""
    recall_at = cache(measure)
    while recall_at(effort) < WANTED_RECALL:
        doubled = (
            effort._replace(rerank=min(2 * effort.rerank or Effort().rerank, MOST_EFFORT.rerank)),
            effort._replace(probes=min(2 * effort.probes, MOST_EFFORT.probes)),
        )
        if not (greater := [candidate for candidate in doubled if candidate > effort]):
            break
        effort = max(greater, key=recall_at)
    return effort, recall_at(effort)
