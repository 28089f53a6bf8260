"""Choosing a faiss index for a datastore's size, key width and device. This module does not need faiss.

An index is named by a faiss factory string, such as `IVF1024,PQ64x4fs`. IVF clusters the keys into "lists"
(here 1024), and a query searches only the nearest lists. PQ compresses each key into "codes" (here 64 of 4
bits), and `fs` is fast scan, faiss's quick CPU search of such codes. SQ8 keeps one byte per dimension.
"""

import logging
import math
import re

import numpy as np

from retort_core.errors import UserError
from retrieval.recall import SearchEffort
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

EXACT = "exact"
GPU_MOST_NEIGHBOURS = 2048
KEYS_PER_CENTROID = 39  # below this, faiss's k-means is unreliable
_FEWEST_KEYS_FOR_AUTO = 1000
_LOOKUP_LEVELS = 256  # fast scan quantises each term of a distance to one byte, on a shared scale
_VARIANCE_SAMPLE_SIZE = 4096
_GPU_CODE_SIZES = (96, 64, 56, 48, 40, 32, 28, 24, 20, 16, 12, 8, 4, 3, 2, 1)
_LISTS = re.compile(r"IVF(\d+)")
_CODES = re.compile(r"(?<![A-Z])PQ(\d+)(?:x(\d+))?")


def check_for_gpu(settings: KnnSettings, k: int) -> None:
    """Reject settings that faiss's GPU indexes do not support."""
    if settings.index == EXACT:
        return
    effort = SearchEffort().overridden_by(settings)
    # Only the user's own `knn.k` and `knn.rerank` count here. Otherwise the search caps its candidates.
    fetched = (settings.k or 1) * max(1, settings.rerank or 1)
    for name, value in (("knn.k", k), ("knn.k times knn.rerank", fetched), ("knn.probes", effort.probes)):
        if value > GPU_MOST_NEIGHBOURS:
            raise UserError(f"{name} is {value}, but a GPU index allows at most {GPU_MOST_NEIGHBOURS}.")
    if re.search(r"x4fs|HNSW", settings.index):
        raise UserError(f"faiss has no GPU version of knn.index={settings.index}. Use knn.index=auto.")


def has_dominant_dimension(keys: np.ndarray) -> bool:
    """Return whether one dimension's variance is so large that fast scan's rounding would hide the others.

    GPT-2's states have such a dimension.
    """
    variances = keys[:: max(1, len(keys) // _VARIANCE_SAMPLE_SIZE)].astype(np.float32).var(axis=0)
    return bool(variances.max() > _LOOKUP_LEVELS * np.median(variances))


def choose_index(requested: str, entries: int, width: int, on_gpu: bool, needs_rotation: bool = False) -> str:
    """Return a faiss factory string that can be trained on this datastore, or EXACT.

    `needs_rotation` is the result of `has_dominant_dimension` for the datastore's keys.
    """
    if requested == EXACT:
        return EXACT
    wanted = _default_factory(entries, width, on_gpu, needs_rotation) if requested == "auto" else requested
    chosen = _fit_to_store(wanted, entries, width)
    if chosen == EXACT:
        log.info("%s keys are too few for knn.index=%s, so the search is exact.", f"{entries:,}", requested)
    elif requested not in ("auto", chosen):
        log.info(
            "A datastore with %s keys of width %d cannot use %s. Using %s instead.",
            f"{entries:,}",
            width,
            requested,
            chosen,
        )
    return chosen


def finer_index(factory: str) -> str:
    """Return the next more accurate index: the same IVF lists with SQ8 codes, and after that EXACT."""
    lists = _LISTS.search(factory)
    return f"{lists[0]},SQ8" if lists and _CODES.search(factory) else EXACT


def _default_factory(entries: int, width: int, on_gpu: bool, needs_rotation: bool) -> str:
    if entries < _FEWEST_KEYS_FOR_AUTO:
        return EXACT
    lists = 2 ** round(math.log2(2 * math.sqrt(entries)))
    if on_gpu:
        return f"IVF{lists},PQ{next(size for size in _GPU_CODE_SIZES if width % size == 0)}"
    # Use one 4-bit code per four dimensions. Narrow keys need more codes: at width 128, 32 codes found 71% of
    # the nearest keys, and 128 codes found 97%.
    fewest = max(width // 4, min(width, 128))
    codes = next(size for size in range(fewest, width + 1) if width % size == 0)
    # A random rotation evens out the dimensions' variances without changing any distance.
    return f"{'RR,' if needs_rotation else ''}IVF{lists},PQ{codes}x4fs"


def _fit_to_store(factory: str, entries: int, width: int) -> str:
    """Reduce the numbers of codes and lists to suit the datastore. Return EXACT if it has too few keys."""
    if codes := _CODES.search(factory):
        if entries < 2 ** int(codes[2] or 8):
            return EXACT
        # The number of codes must divide the key width, unless a transform may change that width first.
        if not re.search(r"OPQ|PCA|RR|Pad", factory):
            parts = next(size for size in range(int(codes[1]), 0, -1) if width % size == 0)
            factory = factory[: codes.start(1)] + str(parts) + factory[codes.end(1) :]
    if lists := _LISTS.search(factory):
        most = entries // KEYS_PER_CENTROID
        if most < 2:
            return EXACT
        factory = _LISTS.sub(f"IVF{min(int(lists[1]), most)}", factory, count=1)
    return factory
