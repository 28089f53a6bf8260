"""Communication between the processes of one run. Every function also works with a single process."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _long_timeout_group() -> Any:
    """Return a process group with a long timeout, in which ranks can wait while one builds a kNN index.

    That can outlast the default group's timeout. If a process dies, the others still stop waiting.
    """
    return _distributed().new_group(backend="gloo", timeout=timedelta(days=14))


def _distributed() -> Any:
    """Return `torch.distributed` if it is initialised, and otherwise None. This never imports torch."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    return distributed.get_rank() if (distributed := _distributed()) else 0


def count() -> int:
    return distributed.get_world_size() if (distributed := _distributed()) else 1


def gather(value: T) -> list[T]:
    """Return every process's `value`, in rank order, on every process."""
    if not (distributed := _distributed()):
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value, group=_long_timeout_group())
    return values


def gather_on_first(value: T) -> list[T]:
    """Gather a large value on rank 0 only. The other processes get an empty list."""
    if not (distributed := _distributed()):
        return [value]
    values = [value] * count() if rank() == 0 else None
    distributed.gather_object(value, values, dst=0, group=_long_timeout_group())
    return values or []


def any_of(*flags: bool) -> list[bool]:
    """Return, for each flag, whether any process has set it. This is cheap enough to call at every step."""
    if not (distributed := _distributed()):
        return list(flags)
    import torch

    counts = torch.tensor(flags, dtype=torch.int32)
    distributed.all_reduce(counts, group=_long_timeout_group())
    return counts.bool().tolist()


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 only. The other processes wait, and receive its result."""
    if not (distributed := _distributed()):
        return work()
    group = _long_timeout_group()
    result: list[Any] = [work() if rank() == 0 else None]
    distributed.broadcast_object_list(result, src=0, group=group)
    return result[0]


def disconnect() -> None:
    if distributed := _distributed():
        gather(None)  # wait for every process
        _long_timeout_group.cache_clear()
        distributed.destroy_process_group()
