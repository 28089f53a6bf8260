"""From `knn.index` to a search over a store."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from retort_core.errors import UserError
from retort_core.files import write_json
from retrieval.checksums import checksum
from retrieval.datastore import Datastore
from retrieval.index_choice import EXACT, check_for_gpu, choose_index, is_lopsided
from retrieval.recall import RECALL_AT, search_recall
from retrieval.search import ExactSearch, Search
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

INDEX_FILE = "index.faiss"
_POOR_RECALL = 0.5


def _uses_faiss(settings: KnnSettings) -> bool:
    if settings.index != "auto":
        return settings.index != EXACT
    # Elsewhere faiss and torch each bring an OpenMP, and the two are known to crash together.
    return sys.platform == "linux" and find_spec("faiss") is not None


def _faiss_index(who: str) -> Any:
    if find_spec("faiss") is None:
        raise UserError(f"{who} needs faiss: pip install faiss-cpu, or faiss-gpu. knn.index=exact does not.")
    return import_module("retrieval.faiss_index")


def check_index(settings: KnnSettings, device: torch.device) -> None:
    """Find a bad `knn.index` before any training is spent."""
    if settings.enabled and _uses_faiss(settings):
        faiss_index = _faiss_index(f"knn.index={settings.index}")
        if settings.index != "auto":
            faiss_index.check_factory(settings.index)
        if faiss_index.has_gpu(device):
            check_for_gpu(settings)


def is_indexed(store: Datastore, settings: KnnSettings) -> bool:
    """Whether the store has the index that `settings` ask for, and its recall under them."""
    index = store.manifest.get("index", {})
    measured = index.get("recall", {})
    current = (measured.get("probes"), measured.get("rerank")) == (settings.probes, settings.rerank)
    return index.get("requested") == settings.index and (current or index["factory"] == EXACT)


def index_store(
    store: Datastore,
    settings: KnnSettings,
    device: torch.device,
    held_out_keys: Callable[[], Tensor],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Build the index, unless it is there or not needed, and record it and its recall in the manifest."""
    if store.manifest.get("index", {}).get("requested") != settings.index:
        factory = EXACT
        if _uses_faiss(settings):
            faiss_index = _faiss_index(f"knn.index={settings.index}")
            on_gpu = faiss_index.has_gpu(device)
            factory = choose_index(settings.index, len(store), store.width, on_gpu, is_lopsided(store.keys))
            if factory != EXACT:
                faiss_index.build_index(store, factory, store.folder / INDEX_FILE, device, advance)
                store.manifest.setdefault("checksums", {})[INDEX_FILE] = checksum(store.folder / INDEX_FILE)
        elif settings.index != EXACT:
            log.info("knn.index=auto uses faiss only on Linux, if it is installed. This search is exact.")
        store.manifest["index"] = {"requested": settings.index, "factory": factory}
    if store.manifest["index"]["factory"] != EXACT:
        recall = search_recall(store, open_search(store, settings, device), held_out_keys())
        store.manifest["index"]["recall"] = {
            "k": RECALL_AT,
            "probes": settings.probes,
            "rerank": settings.rerank,
            "value": round(recall, 3),
        }
        if recall < _POOR_RECALL:
            log.warning(
                "The index finds only %.0f%% of the nearest keys, so kNN will look weaker than it is. "
                "Raise knn.rerank and knn.probes, or set knn.index=exact.",
                100 * recall,
            )
    write_json(store.folder / "manifest.json", store.manifest)


def open_search(store: Datastore, settings: KnnSettings, device: torch.device) -> Search:
    if "index" not in store.manifest:
        raise UserError(f"The datastore in {store.folder} has not been indexed.")
    store.verify()
    if store.manifest["index"]["factory"] == EXACT:
        return ExactSearch(store)
    faiss_index = _faiss_index(f"The index in {store.folder}")
    return faiss_index.FaissSearch(store, store.folder / INDEX_FILE, settings.probes, settings.rerank, device)
