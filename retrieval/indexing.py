"""From `knn.index` to a search over a store."""

from collections.abc import Callable

import torch

from retort_core.errors import UserError
from retort_core.files import write_json
from retrieval.datastore import Datastore
from retrieval.index_choice import EXACT, check_for_gpu, choose_index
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


def index_store(
    store: Datastore, requested: str, device: torch.device, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Build the index, if one is needed, and record the choice in the store's manifest."""
    factory = EXACT
    if requested != EXACT:
        from retrieval import faiss_index

        factory = choose_index(requested, len(store), store.width, faiss_index.has_gpu(device))
        if factory != EXACT:
            faiss_index.build_index(store, factory, store.folder / INDEX_FILE, device, advance)
    store.manifest["index"] = {"requested": requested, "factory": factory}
    write_json(store.folder / "manifest.json", store.manifest)


def open_search(store: Datastore, settings: KnnSettings, device: torch.device) -> Search:
    if "index" not in store.manifest:
        raise UserError(f"The datastore in {store.folder} has not been indexed.")
    if store.manifest["index"]["factory"] == EXACT:
        return ExactSearch(store)
    from retrieval.faiss_index import FaissSearch

    return FaissSearch(store, store.folder / INDEX_FILE, settings.probes, settings.rerank, device)
