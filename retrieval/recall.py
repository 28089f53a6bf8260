"""How many of the truly nearest keys an approximate search finds."""

import numpy as np
import torch
from torch import Tensor

from retrieval.datastore import Datastore
from retrieval.search import ExactSearch, Search, rerank

RECALL_AT = 16
_QUERIES = 256


def recall(store: Datastore, queries: Tensor, found: Tensor, nearest: Tensor) -> float:
    """The share of the entries `found` that are no farther than the last of the `nearest` entries.

    Both are (queries, k). Distances decide, since copies of one key are equally good answers.
    """
    ours, best = (
        rerank(store.key_tensor, queries.double(), entries, entries.shape[1])[0]
        for entries in (found, nearest)
    )
    return float(((ours <= best[:, -1:]) & ours.isfinite()).sum() / best.isfinite().sum())


def own_recall(store: Datastore, search: Search) -> float:
    """Recall at RECALL_AT for a sample of the store's own keys, none of which counts as its own neighbour."""
    own = torch.from_numpy(np.random.default_rng(0).choice(len(store), min(len(store), _QUERIES), False))
    queries = store.key_tensor[own].float()

    def others(entries: Tensor) -> Tensor:
        own_last = (entries == own[:, None]).int().argsort(dim=1, stable=True)
        return entries.gather(1, own_last)[:, :-1]

    searches = (search, ExactSearch(store))
    found, nearest = (others(one(queries, RECALL_AT + 1).entries) for one in searches)
    return recall(store, queries, found, nearest) if len(store) > 1 else 1.0
