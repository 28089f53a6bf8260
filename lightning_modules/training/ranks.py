"""Agreement between the processes of one run. With a single process, each function is trivial."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _patient_group() -> Any:
    """Apart from the training group, whose timeout an index build would outlast. A dead peer ends it."""
    return _distributed().new_group(backend="gloo", timeout=timedelta(days=14))


def _distributed() -> Any:
    """torch.distributed if there are other processes. Commands that do without torch never import it."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    return distributed.get_rank() if (distributed := _distributed()) else 0


def count() -> int:
    return distributed.get_world_size() if (distributed := _distributed()) else 1


def gather(value: T) -> list[T]:
    """Every process's `value`, in rank order, on every process."""
    if not (distributed := _distributed()):
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value, group=_patient_group())
    return values


def gather_on_first(value: T) -> list[T]:
    """As `gather`, for a large value. The other processes get none."""
    if not (distributed := _distributed()):
        return [value]
    values = [value] * count() if rank() == 0 else None
    distributed.gather_object(value, values, dst=0, group=_patient_group())
    return values or []


def any_of(*flags: bool) -> list[bool]:
    """For each flag, whether any process has it. This is cheap enough for every step."""
    if not (distributed := _distributed()):
        return list(flags)
    import torch

    counts = torch.tensor(flags, dtype=torch.int32)
    distributed.all_reduce(counts, group=_patient_group())
    return counts.bool().tolist()


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on the first process alone, while the others wait for its result."""
    if not (distributed := _distributed()):
        return work()
    group = _patient_group()
    result: list[Any] = [work() if rank() == 0 else None]
    distributed.broadcast_object_list(result, src=0, group=group)
    return result[0]


def disconnect() -> None:
    if distributed := _distributed():
        gather(None)
        _patient_group.cache_clear()
        distributed.destroy_process_group()
