"""Retort's default index against faiss's usual IVF-PQ, on a run's keys and held-out queries."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from retrieval.datastore import Datastore
from retrieval.faiss_index import placed
from retrieval.indexing import index_store, open_search
from retrieval.recall import RECALL_AT, RECALL_QUERIES, recall
from retrieval.search import ExactSearch
from retrieval.settings import KnnSettings
from speed.measuring import DEVICE, Figures, timed

_PROBES, _QUERIES_PER_CALL, _ROUNDS = 32, 64, 5


def stock_index(store: Datastore, factory: str) -> Any:
    """With faiss's defaults, trained on all keys."""
    keys = store.keys.astype(np.float32)
    index = faiss.index_factory(store.width, factory)
    faiss.extract_index_ivf(index).nprobe = _PROBES
    index = placed(index, DEVICE)
    index.train(keys)
    index.add(keys)
    return index


def compare_indexes(store: Datastore, queries: Tensor, factory: str, scratch: Path) -> dict[str, Figures]:
    """The figures of `index` and of `search`. Ours is written to `scratch`, not into the run."""
    fresh, settings = copy.copy(store), KnnSettings()
    fresh.folder, fresh.manifest = scratch, {}
    for path in store.folder.glob("*.bin"):
        (scratch / path.name).symlink_to(path.resolve())
    _, our_seconds = timed(
        lambda: index_store(fresh, settings, DEVICE, lambda: queries[:RECALL_QUERIES].to(DEVICE))
    )
    stock, stock_seconds = timed(lambda: stock_index(store, factory))
    # By default faiss also orders the codes for a Hamming filter that this search does not use.
    _, lean_seconds = timed(lambda: stock_index(store, f"{factory}np"))
    ours = open_search(fresh, settings, DEVICE)
    nearest = ExactSearch(store)(queries, RECALL_AT).entries

    def measured(search: Callable[[Tensor], Tensor]) -> Figures:
        blocks = queries.split(_QUERIES_PER_CALL)
        rounds = [timed(lambda: torch.cat([search(block) for block in blocks])) for _ in range(_ROUNDS)]
        return {
            "queries_per_second": len(queries) / float(np.median([seconds for _, seconds in rounds])),
            "recall": recall(store, queries, rounds[0][0], nearest),
        }

    our_search = measured(lambda block: ours(block.to(DEVICE), RECALL_AT).entries)
    stock_search = measured(lambda block: torch.from_numpy(stock.search(block.numpy(), RECALL_AT)[1]))
    own = fresh.manifest["index"]
    size = {"keys": len(store), "width": store.width}
    return {
        "index": {
            "ratio": stock_seconds / our_seconds,
            **size,
            "ours": {"factory": own["factory"], "seconds": our_seconds},
            "baseline": {"factory": factory, "seconds": stock_seconds},
            "lean_baseline": {
                "factory": f"{factory}np",
                "seconds": lean_seconds,
                "ratio": lean_seconds / our_seconds,
            },
        },
        "search": {
            "ratio": our_search["queries_per_second"] / stock_search["queries_per_second"],
            **size,
            "queries": len(queries),
            "ours": our_search | {"factory": own["factory"], "manifest_recall": own.get("recall")},
            "baseline": stock_search | {"factory": factory},
        },
    }
