"""Prefetching, which builds the next batch in a thread while the GPU works on the current one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from lightning_utilities import apply_to_collection

T = TypeVar("T")


def built_ahead(items: Iterator[T], device: torch.device) -> Iterator[T]:
    """Build the next item while the device works on the current one.

    A thread is enough, since the backward pass and each wait for the device release the GIL.
    """
    if device.type == "cpu":  # the CPU has no idle cores for a second thread
        yield from items
        return

    def build() -> T | None:
        item = next(items, None)
        if device.type != "cuda":
            return item
        with torch.cuda.device(device):  # otherwise every process would also initialise the first GPU
            return apply_to_collection(item, torch.Tensor, torch.Tensor.pin_memory)

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(build)
        while (item := coming.result()) is not None:
            coming = thread.submit(build)
            yield item
