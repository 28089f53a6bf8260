"""Building, saving and searching a faiss index.

faiss loads its own OpenMP runtime, so this module is imported only when an index is used. File I/O goes
through Python, because faiss cannot open every path.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from retort_core.devices import to_device
from retort_core.errors import UserError
from retort_core.files import atomic_path
from retrieval.datastore import REBUILD, Datastore
from retrieval.index_choice import GPU_MOST_NEIGHBOURS, KEYS_PER_CENTROID
from retrieval.neighbours import Neighbours
from retrieval.recall import RECALL_AT, SearchEffort
from retrieval.search import found_neighbours, placed_keys, rerank

log = logging.getLogger(__name__)

_KEYS_PER_ADD = 32_768
# Extra candidates are fetched for at most this many neighbours. More distant neighbours have too little
# weight for their order to matter.
_MAX_OVERFETCHED_K = 64
_FEWEST_TRAINING_KEYS = 16_384


def has_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and faiss.get_num_gpus() > 0


@contextmanager
def _as_user_error(problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # faiss puts the C++ function and line in front of the reason.
        reason = re.sub(r"^Error in .*?:\d+: ", "", str(error), flags=re.DOTALL)
        raise UserError(f"{problem}: {reason}{advice}") from error


def check_factory(factory: str) -> None:
    """Reject a factory string that faiss cannot parse.

    The number of sub-quantizers (the 64 in `PQ64`) is not checked, because it is later adapted to the width
    of the keys.
    """
    with _as_user_error(f"knn.index={factory} is not auto, exact or a faiss factory string"):
        faiss.index_factory(1024, re.sub(r"PQ\d+", "PQ2", factory))


@cache
def _gpu_resources() -> Any:
    return faiss.StandardGpuResources()


def placed(index: Any, device: torch.device) -> Any:
    """Return a GPU copy of the index if faiss supports that, and otherwise the index itself."""
    if not has_gpu(device):
        return index
    options = faiss.GpuClonerOptions()
    options.useFloat16 = True  # in float32, PQ64's look-up tables would overflow the GPU's shared memory
    try:
        return faiss.index_cpu_to_gpu(_gpu_resources(), device.index or 0, index, options)
    except RuntimeError as error:
        log.warning("faiss could not move the index to the GPU, so the search runs on the CPU: %s", error)
        return index


def build_index(
    store: Datastore, factory: str, path: Path, device: torch.device, advance: Callable[[int], None]
) -> None:
    """Train on a sample of the keys, add them all block by block, and write the index to `path`.

    `advance` is called with the number of keys in each block, to update a progress bar.
    """
    with _as_user_error(
        f"faiss cannot build knn.index={factory} on {len(store):,} keys of width {store.width}"
    ):
        index = faiss.index_factory(store.width, factory)
        inverted = faiss.try_extract_index_ivf(index)
        nlist = inverted.nlist if inverted is not None else 0
        _shorten_training(index if inverted is None else faiss.downcast_index(inverted))
        on_cpu, index = index, placed(index, device)
        if not index.is_trained:
            size = min(len(store), max(_FEWEST_TRAINING_KEYS, KEYS_PER_CENTROID * nlist))
            sample = np.sort(np.random.default_rng(0).choice(len(store), size, replace=False))
            index.train(store.keys[sample].astype(np.float32))
        for start in range(0, len(store), _KEYS_PER_ADD):
            block = store.keys[start : start + _KEYS_PER_ADD]
            index.add(block.astype(np.float32))
            advance(len(block))
        if index is not on_cpu:
            index = faiss.index_gpu_to_cpu(index)
    with atomic_path(path) as temporary, temporary.open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))  # type: ignore[attr-defined]


def _shorten_training(index: Any) -> None:
    """Silence faiss's warnings about small samples. Skip polysemous training, as the search never uses it."""
    for part in (index, getattr(index, "pq", None)):
        if part is not None and hasattr(part, "cp"):
            part.cp.min_points_per_centroid = 1
    if hasattr(index, "do_polysemous_training"):
        index.do_polysemous_training = False


class FaissSearch:
    """Searches a faiss index.

    If `effort.rerank` is above 0, the search fetches `effort.rerank * k` candidates, and keeps the nearest k
    by exact distance.

    `is_auto` means that `knn.index=auto` chose the index. The number of candidates is then computed as if k
    were at least `RECALL_AT`, the k at which the index's recall was measured. The number of extra candidates
    also stops growing once k reaches `_MAX_OVERFETCHED_K`.
    """

    def __init__(
        self, store: Datastore, path: Path, effort: SearchEffort, device: torch.device, is_auto: bool = False
    ) -> None:
        self.store, self.is_auto = store, is_auto
        store.verify(path.name)
        with _as_user_error(f"{path} is damaged", f" {REBUILD}"), path.open("rb") as stream:
            self.index = faiss.read_index(faiss.PyCallbackIOReader(stream.read))  # type: ignore[attr-defined]
        if self.index.ntotal != len(store):
            raise UserError(
                f"{path} holds {self.index.ntotal:,} keys, but its datastore has {len(store):,}. {REBUILD}"
            )
        on_cpu, self.index = self.index, placed(self.index, device)
        self.is_on_gpu = self.index is not on_cpu
        inverted = faiss.try_extract_index_ivf(on_cpu)
        self.nlist = 0 if inverted is None else inverted.nlist
        self.keys = placed_keys(store, device) if effort.rerank else store.key_tensor
        self.use(effort)

    def use(self, effort: SearchEffort) -> None:
        self.rerank = effort.rerank
        if self.nlist:
            parameters = faiss.GpuParameterSpace() if self.is_on_gpu else faiss.ParameterSpace()
            parameters.set_index_parameter(self.index, "nprobe", min(effort.probes, self.nlist))

    def __call__(self, queries: Tensor, k: int) -> Neighbours:
        on_cpu = queries.detach().float().cpu().contiguous()
        fetched = k * self.rerank or k
        if self.is_auto and self.rerank:
            fetched = max(k, RECALL_AT) + (self.rerank - 1) * min(max(k, RECALL_AT), _MAX_OVERFETCHED_K)
        result = self.index.search(
            on_cpu.numpy(), min(fetched, GPU_MOST_NEIGHBOURS) if self.is_on_gpu else fetched
        )
        distances, entries = map(torch.from_numpy, result)
        if self.rerank:
            exact_queries = on_cpu if self.keys.is_cpu else queries.float()
            distances, entries = rerank(self.keys, exact_queries, to_device(entries, self.keys.device), k)
        return found_neighbours(
            self.store, to_device(distances, queries.device), to_device(entries, queries.device), k
        )
