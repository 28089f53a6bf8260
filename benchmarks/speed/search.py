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
from retrieval.search import ExactSearch, rerank
from retrieval.settings import KnnSettings
from speed.measuring import DEVICE, Figures, timed

_PROBES, _QUERIES_PER_CALL, _ROUNDS = 32, 64, 5
_KEYS_PER_BLOCK = 16_384


def stock_index(store: Datastore, factory: str) -> Any:
    """Build an index with faiss's defaults, trained on all keys."""
    keys = store.keys.astype(np.float32)
    index = faiss.index_factory(store.width, factory)
    faiss.extract_index_ivf(index).nprobe = _PROBES
    index = placed(index, DEVICE)
    index.train(keys)
    index.add(keys)
    return index


def compare_exact(store: Datastore, queries: Tensor, k: int = RECALL_AT) -> Figures:
    """Compare exact search with a float64 matrix product over blocks of keys converted beforehand."""
    keys, exact_search = store.key_tensor.to(DEVICE), ExactSearch(store)
    blocks = [(block.double(), block.double().square().sum(dim=1)) for block in keys.split(_KEYS_PER_BLOCK)]

    def in_float64(part: Tensor) -> Tensor:
        best = [
            torch.addmm(norms, part.double(), block.T, alpha=-2).topk(min(k, len(block)), largest=False)
            for block, norms in blocks
        ]
        chosen = torch.cat([top.values for top in best], dim=1).topk(k, largest=False).indices
        entries = torch.cat(
            [top.indices + number * _KEYS_PER_BLOCK for number, top in enumerate(best)], dim=1
        )
        return rerank(keys, part.double(), entries.gather(1, chosen), k)[1]

    (entries_found, retort_rate), (nearest, baseline_rate) = (
        _timed_search(search, queries.to(DEVICE))
        for search in (lambda part: exact_search(part, k).entries, in_float64)
    )
    return {
        "ratio": retort_rate / baseline_rate,
        "keys": len(store),
        "width": store.width,
        "queries": len(queries),
        "ours": {"queries_per_second": retort_rate, "recall": recall(store, queries, entries_found, nearest)},
        "baseline": {"queries_per_second": baseline_rate},
    }


def _timed_search(search: Callable[[Tensor], Tensor], queries: Tensor) -> tuple[Tensor, float]:
    """Return the entries that `search` finds, and its queries per second."""
    blocks = queries.split(_QUERIES_PER_CALL)
    rounds = [timed(lambda: torch.cat([search(block) for block in blocks])) for _ in range(_ROUNDS)]
    return rounds[0][0], len(queries) / float(np.median([seconds for _, seconds in rounds]))


def compare_indexes(store: Datastore, queries: Tensor, factory: str, scratch: Path) -> dict[str, Figures]:
    """Compare the time to build each index, and its search speed. Retort's index is built in `scratch`."""
    scratch_store, settings = copy.copy(store), KnnSettings()
    scratch_store.folder, scratch_store.manifest = scratch, {}
    for path in store.folder.glob("*.bin"):
        (scratch / path.name).symlink_to(path.resolve())
    _, retort_seconds = timed(
        lambda: index_store(scratch_store, settings, DEVICE, lambda: queries[:RECALL_QUERIES].to(DEVICE))
    )
    stock, stock_seconds = timed(lambda: stock_index(store, factory))
    # The suffix "np" skips faiss's polysemous training, which only helps a Hamming filter that is off here.
    _, lean_seconds = timed(lambda: stock_index(store, f"{factory}np"))
    retort_index = open_search(scratch_store, settings, DEVICE)
    nearest = ExactSearch(store)(queries, RECALL_AT).entries

    def measured(search: Callable[[Tensor], Tensor]) -> Figures:
        entries, rate = _timed_search(search, queries)
        return {"queries_per_second": rate, "recall": recall(store, queries, entries, nearest)}

    retort_search = measured(lambda block: retort_index(block.to(DEVICE), RECALL_AT).entries)
    stock_search = measured(lambda block: torch.from_numpy(stock.search(block.numpy(), RECALL_AT)[1]))
    manifest = scratch_store.manifest["index"]
    size = {"keys": len(store), "width": store.width}
    size["bytes_per_key"] = sum(path.stat().st_size for path in store.folder.iterdir()) // len(store)
    return {
        "index": {
            "ratio": stock_seconds / retort_seconds,
            **size,
            "ours": {"factory": manifest["factory"], "seconds": retort_seconds},
            "baseline": {"factory": factory, "seconds": stock_seconds},
            "lean_baseline": {
                "factory": f"{factory}np",
                "seconds": lean_seconds,
                "ratio": lean_seconds / retort_seconds,
            },
        },
        "search": {
            "ratio": retort_search["queries_per_second"] / stock_search["queries_per_second"],
            **size,
            "queries": len(queries),
            "ours": retort_search
            | {"factory": manifest["factory"], "manifest_recall": manifest.get("recall")},
            "baseline": stock_search | {"factory": factory},
        },
    }
