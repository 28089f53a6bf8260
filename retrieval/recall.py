"""Measuring the recall of an approximate search, and raising the search effort until recall suffices.

An IVF index clusters the datastore's keys, and a query searches only the nearest clusters (faiss's "lists").
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from retrieval.datastore import Datastore
from retrieval.search import ExactSearch, Search, rerank
from retrieval.settings import KnnSettings

RECALL_AT = 16  # the k of recall@k
RECALL_QUERIES = 256
# The goal is 0.9 on unseen queries, plus a margin of 0.02 for the sampling error of a measured recall.
WANTED_RECALL = 0.92


def recall(store: Datastore, queries: Tensor, found: Tensor, nearest: Tensor) -> float:
    """Return recall@k: the fraction of `found` entries that are no farther than the true k-th neighbour.

    `found` is the approximate result and `nearest` the exact one, both (queries, k). Distances are compared
    instead of entries, because duplicates of a key are equally good results.
    """
    # `rerank` is used here only to compute each entry's exact distance. It drops no entries.
    found_distances, true_distances = (
        rerank(store.key_tensor, queries.cpu().double(), entries.cpu(), entries.shape[1])[0]
        for entries in (found, nearest)
    )
    is_hit = (found_distances <= true_distances[:, -1:]) & found_distances.isfinite()
    return float(is_hit.sum() / true_distances.isfinite().sum())


class HeldOutQueries:
    """Held-out queries with their exact nearest keys.

    Using the datastore's own keys as queries would overestimate recall. The IVF centroids were fitted to
    those keys, so the keys lie closer to the centroids than new queries do.
    """

    def __init__(self, store: Datastore, queries: Tensor) -> None:
        self.store, self.queries = store, queries
        self.nearest = ExactSearch(store)(queries, RECALL_AT).entries

    def recall_of(self, search: Search) -> float:
        return recall(self.store, self.queries, search(self.queries, RECALL_AT).entries, self.nearest)


class SearchEffort(NamedTuple):
    """The two settings that trade a search's speed for its recall."""

    probes: int = 16  # the number of IVF clusters that a query searches
    # The search fetches `rerank * k` candidates, and keeps the nearest k by exact distance. With 0, it
    # fetches k and trusts the index's approximate distances.
    rerank: int = 3

    def overridden_by(self, settings: KnnSettings) -> "SearchEffort":
        """Return this effort, overridden by any values that the user has set."""
        return SearchEffort(
            settings.probes or self.probes, self.rerank if settings.rerank is None else settings.rerank
        )


# Beyond this effort, a more accurate index is the cheaper way to raise recall.
MOST_EFFORT = SearchEffort(probes=256, rerank=24)


def raise_effort(
    effort: SearchEffort, measure: Callable[[SearchEffort], float]
) -> tuple[SearchEffort, float]:
    """Raise the effort until recall reaches `WANTED_RECALL`, and return that effort and its recall.

    `measure` returns the recall at an effort. Each step doubles `probes` or `rerank`, whichever raises recall
    more. Neither is raised beyond `MOST_EFFORT`.
    """
    recall_at = cache(measure)
    while recall_at(effort) < WANTED_RECALL:
        doubled = (
            effort._replace(rerank=min(2 * effort.rerank or SearchEffort().rerank, MOST_EFFORT.rerank)),
            effort._replace(probes=min(2 * effort.probes, MOST_EFFORT.probes)),
        )
        if not (greater := [candidate for candidate in doubled if candidate > effort]):
            break
        effort = max(greater, key=recall_at)
    return effort, recall_at(effort)
