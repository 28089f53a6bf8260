"""How many of the truly nearest keys an approximate search finds."""

from torch import Tensor

from retrieval.datastore import Datastore
from retrieval.search import ExactSearch, Search, rerank

RECALL_AT = 16
RECALL_QUERIES = 256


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
