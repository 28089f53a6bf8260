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


def search_recall(store: Datastore, search: Search, queries: Tensor) -> float:
    """The queries must be held out: the store's own keys lie nearer to their lists than others do."""
    return recall(store, queries, *(one(queries, RECALL_AT).entries for one in (search, ExactSearch(store))))
