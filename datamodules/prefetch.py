"""Building the next batch while the device works on the last."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from lightning_utilities import apply_to_collection

T = TypeVar("T")


def built_ahead(items: Iterator[T], device: torch.device) -> Iterator[T]:
    """A thread is enough: the backward pass and each wait for the device release Python's lock."""
    if device.type == "cpu":  # whose cores have no time to spare
        yield from items
        return

    def build() -> T | None:
        item = next(items, None)
        if device.type != "cuda":
            return item
        with torch.cuda.device(device):  # or each process would open the first GPU too
            return apply_to_collection(item, torch.Tensor, torch.Tensor.pin_memory)

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(build)
        while (item := coming.result()) is not None:
            coming = thread.submit(build)
            yield item
