"""Which faiss index suits a store's size, its width and the device. Needs no faiss."""

import logging
import math
import re

import numpy as np

from retort_core.errors import UserError
from retrieval.recall import Effort
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

EXACT = "exact"
GPU_MOST_NEIGHBOURS = 2048
KEYS_PER_CENTROID = 39  # below this, faiss's k-means is unreliable
_FEWEST_KEYS_FOR_AUTO = 1000
_LOOKUP_LEVELS = 256  # fast scan rounds every part of a distance to one byte, on one scale
_VARIANCE_KEYS = 4096
_GPU_CODE_SIZES = (96, 64, 56, 48, 40, 32, 28, 24, 20, 16, 12, 8, 4, 3, 2, 1)
_LISTS = re.compile(r"IVF(\d+)")
_CODES = re.compile(r"(?<![A-Z])PQ(\d+)(?:x(\d+))?")


def check_for_gpu(settings: KnnSettings, k: int) -> None:
    """Refuse what faiss's GPU indexes cannot do."""
    if settings.index == EXACT:
        return
    effort = Effort().under(settings)
    fetched = (settings.k or 1) * max(1, settings.rerank or 1)  # a tuned k gets as many as there is room for
    for keys, value in (("knn.k", k), ("knn.k times knn.rerank", fetched), ("knn.probes", effort.probes)):
        if value > GPU_MOST_NEIGHBOURS:
            raise UserError(f"{keys} is {value}, and a GPU index allows at most {GPU_MOST_NEIGHBOURS}.")
    if re.search(r"x4fs|HNSW", settings.index):
        raise UserError(f"knn.index={settings.index} has no GPU form in faiss. Use knn.index=auto.")


def is_lopsided(keys: np.ndarray) -> bool:
    """Whether one dimension varies so much that fast scan would round the usual ones away, as GPT-2's do."""
    variances = keys[:: max(1, len(keys) // _VARIANCE_KEYS)].astype(np.float32).var(axis=0)
    return bool(variances.max() > _LOOKUP_LEVELS * np.median(variances))


def choose_index(requested: str, entries: int, width: int, on_gpu: bool, lopsided: bool = False) -> str:
    """A faiss factory string that can be trained on this store, or EXACT."""
    if requested == EXACT:
        return EXACT
    wanted = _automatic(entries, width, on_gpu, lopsided) if requested == "auto" else requested
    chosen = _within_reach(wanted, entries, width)
    if chosen == EXACT:
        log.info("%s keys are too few for knn.index=%s: searching exactly.", f"{entries:,}", requested)
    elif requested not in ("auto", chosen):
        log.info("%s keys of width %d do not suit %s: using %s.", f"{entries:,}", width, requested, chosen)
    return chosen


def finer_index(automatic: str) -> str:
    """The same lists with a byte for each dimension, and after that exact search."""
    lists = _LISTS.search(automatic)
    return f"{lists[0]},SQ8" if lists and _CODES.search(automatic) else EXACT


def _automatic(entries: int, width: int, on_gpu: bool, lopsided: bool) -> str:
    if entries < _FEWEST_KEYS_FOR_AUTO:
        return EXACT
    lists = 2 ** round(math.log2(2 * math.sqrt(entries)))
    if on_gpu:
        return f"IVF{lists},PQ{next(size for size in _GPU_CODE_SIZES if width % size == 0)}"
    # Four bits for every four dimensions, and more for a narrow model, whose codes would be too coarse:
    # at width 128, 32 codes found 71% of the nearest keys, and 128 codes found 97%.
    fewest = max(width // 4, min(width, 128))
    codes = next(size for size in range(fewest, width + 1) if width % size == 0)
    # A random rotation evens the dimensions out, and changes no distance.
    return f"{'RR,' if lopsided else ''}IVF{lists},PQ{codes}x4fs"


def _within_reach(factory: str, entries: int, width: int) -> str:
    if codes := _CODES.search(factory):
        if entries < 2 ** int(codes[2] or 8):
            return EXACT
        # A transform in front of the codes sets its own width.
        if not re.search(r"OPQ|PCA|RR|Pad", factory):
            parts = next(size for size in range(int(codes[1]), 0, -1) if width % size == 0)
            factory = factory[: codes.start(1)] + str(parts) + factory[codes.end(1) :]
    if lists := _LISTS.search(factory):
        most = entries // KEYS_PER_CENTROID
        if most < 2:
            return EXACT
        factory = _LISTS.sub(f"IVF{min(int(lists[1]), most)}", factory, count=1)
    return factory
