"""From `knn.index` to a search over a store."""

from collections.abc import Callable

import torch

from retort_core.errors import UserError
from retort_core.files import write_json
from retrieval.datastore import Datastore
from retrieval.index_choice import EXACT, check_for_gpu, choose_index
from retrieval.recall import RECALL_AT, own_recall
from retrieval.search import ExactSearch, Search
from retrieval.settings import KnnSettings

INDEX_FILE = "index.faiss"


def check_index(settings: KnnSettings, device: torch.device) -> None:
    """Find a bad `knn.index` before any training is spent."""
    if settings.enabled and settings.index != EXACT:
        from retrieval import faiss_index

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
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Build the index, unless it is there or not needed, and record it and its recall in the manifest."""
    if store.manifest.get("index", {}).get("requested") != settings.index:
        factory = EXACT
        if settings.index != EXACT:
            from retrieval import faiss_index

            factory = choose_index(settings.index, len(store), store.width, faiss_index.has_gpu(device))
            if factory != EXACT:
                faiss_index.build_index(store, factory, store.folder / INDEX_FILE, device, advance)
        store.manifest["index"] = {"requested": settings.index, "factory": factory}
    if store.manifest["index"]["factory"] != EXACT:
        store.manifest["index"]["recall"] = {
            "k": RECALL_AT,
            "probes": settings.probes,
            "rerank": settings.rerank,
            "value": round(own_recall(store, open_search(store, settings, device)), 3),
        }
    write_json(store.folder / "manifest.json", store.manifest)


def open_search(store: Datastore, settings: KnnSettings, device: torch.device) -> Search:
    if "index" not in store.manifest:
        raise UserError(f"The datastore in {store.folder} has not been indexed.")
    if store.manifest["index"]["factory"] == EXACT:
        return ExactSearch(store)
    from retrieval.faiss_index import FaissSearch

    return FaissSearch(store, store.folder / INDEX_FILE, settings.probes, settings.rerank, device)
