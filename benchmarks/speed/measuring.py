"""Timers, peak memory, and the sampling of a few batches whose cost is typical of an epoch."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Figures = dict[str, Any]  # a benchmark's results, by name

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = clock()
    return work(), clock() - start


def peak_gb() -> float:
    """Return the peak memory in GB: that of the GPU if there is one, and otherwise of this process."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def in_own_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def typical(costs: Sequence[float], count: int) -> list[int]:
    """Sort the costs into `count` equal bands. Return the index of the cost nearest each band's mean.

    Batches are grouped by length and differ tenfold in cost, so a small random sample would be too noisy.
    """
    values = np.array(costs)
    bands = np.array_split(np.argsort(values, kind="stable"), count)
    return [int(band[np.abs(values[band] - values[band].mean()).argmin()]) for band in bands]
