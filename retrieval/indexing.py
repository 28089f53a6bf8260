"""Building the index that `knn.index` asks for, and opening a search over a datastore."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from retort_core.errors import UserError
from retort_core.files import write_json
from retrieval.datastore import Datastore, checksum
from retrieval.index_choice import EXACT, check_for_gpu, choose_index, finer_index, has_dominant_dimension
from retrieval.recall import RECALL_AT, WANTED_RECALL, HeldOutQueries, SearchEffort, raise_effort
from retrieval.search import ExactSearch, Search
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

INDEX_FILE = "index.faiss"


def _uses_faiss(settings: KnnSettings) -> bool:
    if settings.index != "auto":
        return settings.index != EXACT
    # Outside Linux, faiss and torch each load an OpenMP runtime, which is known to cause crashes.
    return sys.platform == "linux" and find_spec("faiss") is not None


def _faiss_index(needed_by: str) -> Any:
    """Import the module that uses faiss. If faiss is missing, the error names `needed_by`."""
    if find_spec("faiss") is None:
        raise UserError(
            f"{needed_by} needs faiss. Install it with pip install faiss-cpu (or faiss-gpu), or set "
            "knn.index=exact."
        )
    return import_module("retrieval.faiss_index")


def check_index(settings: KnnSettings, device: torch.device, k: int = RECALL_AT) -> None:
    """Reject a bad `knn.index` before training starts."""
    if settings.enabled and _uses_faiss(settings):
        faiss_index = _faiss_index(f"knn.index={settings.index}")
        if settings.index != "auto":
            faiss_index.check_factory(settings.index)
        if faiss_index.has_gpu(device):
            check_for_gpu(settings, k)


def index_store(
    store: Datastore,
    settings: KnnSettings,
    device: torch.device,
    held_out_keys: Callable[[], Tensor],
    advance: Callable[[int], None] = lambda _: None,
    smallest_index: str = EXACT,
) -> None:
    """Build the index if it is needed and missing. Record the index and its recall in the manifest.

    With `knn.index=auto`, recall is first measured at `knn.probes` and `knn.rerank`. While it is too low,
    this function raises those two values, and then switches to a more accurate index. A datastore that is too
    small to benefit from an approximate index gets `smallest_index`, a faiss factory string or EXACT.

    `held_out_keys` returns the queries on which recall is measured. `advance` updates a progress bar by a
    number of keys.
    """
    build = partial(_build, store, settings.index, device, advance)
    factory = EXACT
    if _uses_faiss(settings):
        on_gpu = _faiss_index(f"knn.index={settings.index}").has_gpu(device)
        factory = choose_index(
            settings.index, len(store), store.width, on_gpu, has_dominant_dimension(store.keys)
        )
        factory = smallest_index if factory == EXACT and settings.index == "auto" else factory
    elif settings.index != EXACT:
        log.info("Using exact search, because knn.index=auto uses faiss only if it is installed on Linux.")
    if store.manifest.get("index", {}).get("factory") != factory:
        build(factory)
    store.manifest["index"] = {"requested": settings.index, "factory": factory}
    if store.manifest["index"]["factory"] != EXACT:
        held_out = HeldOutQueries(store, held_out_keys())
        while (factory := store.manifest["index"]["factory"]) != EXACT:
            effort, recall = _effort_and_recall(store, settings, device, held_out)
            if recall >= WANTED_RECALL or settings.index != "auto":
                store.manifest["index"]["recall"] = {
                    "k": RECALL_AT,
                    **effort._asdict(),
                    "value": round(recall, 3),
                }
                break
            log.info(
                "The index %s reaches a recall of only %.2f. Trying the more accurate %s.",
                factory,
                recall,
                finer_index(factory),
            )
            advance(-len(store))
            build(finer_index(factory))
    write_json(store.folder / "manifest.json", store.manifest)


def _build(
    store: Datastore, requested: str, device: torch.device, advance: Callable[[int], None], factory: str
) -> None:
    path, checksums = store.folder / INDEX_FILE, store.manifest.setdefault("checksums", {})
    if factory == EXACT:
        path.unlink(missing_ok=True)
        checksums.pop(INDEX_FILE, None)
    else:
        _faiss_index(f"knn.index={requested}").build_index(store, factory, path, device, advance)
        checksums[INDEX_FILE] = checksum(path)
    store.manifest["index"] = {"requested": requested, "factory": factory}
    # Write the manifest now, so that a killed run leaves no outdated checksum.
    write_json(store.folder / "manifest.json", store.manifest)


def _effort_and_recall(
    store: Datastore, settings: KnnSettings, device: torch.device, held_out: HeldOutQueries
) -> tuple[SearchEffort, float]:
    search: Any = open_search(store, settings, device)

    def measure(effort: SearchEffort) -> float:
        search.use(effort)
        return held_out.recall_of(search)

    effort = SearchEffort().overridden_by(settings)
    return raise_effort(effort, measure) if settings.index == "auto" else (effort, measure(effort))


def open_search(store: Datastore, settings: KnnSettings, device: torch.device) -> Search:
    """Open a search over the datastore.

    With `knn.index=auto`, `probes` and `rerank` are never lower than they were when recall was measured.
    """
    if "index" not in store.manifest:
        raise UserError(f"The datastore in {store.folder} has not been indexed.")
    store.verify()
    index = store.manifest["index"]
    if index["factory"] == EXACT:
        return ExactSearch(store)
    measured = {key: value for key, value in index.get("recall", {}).items() if key in SearchEffort._fields}
    effort, is_auto = SearchEffort(**measured).overridden_by(settings), settings.index == "auto"
    if is_auto:
        effort = effort._replace(**{key: max(value, getattr(effort, key)) for key, value in measured.items()})
    return _faiss_index(f"The index in {store.folder}").FaissSearch(
        store, store.folder / INDEX_FILE, effort, device, is_auto
    )
