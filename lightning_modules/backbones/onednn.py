"""Wide linear layers through oneDNN while decoding, on the CPUs where torch's own choice is slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from retort_core.devices import autocast_dtype

# In a narrower layer, the copies in and out and the mode's own calls cost what oneDNN saves.
_LEAST_WIDTH = 512


@cache
def onednn_is_faster() -> bool:
    """torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's CPUs."""
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and bool(cpu.get("avx512_f")) and "AMD" in cpu.get("cpu_name", "")


def _is_wide(weight: Tensor) -> bool:
    is_plain = weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.ndim == 2
    return is_plain and min(weight.shape) >= _LEAST_WIDTH


class _WideLinears(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_linear = function is nn.functional.linear and not kwargs
        if is_linear and _is_wide(args[1]) and args[0].numel() and args[0].layout == torch.strided:
            return function(args[0].to_mkldnn(), *args[1:]).to_dense()
        return function(*args, **kwargs or {})


def fastest_linears(module: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """For work without gradients. Under autocast, torch chooses oneDNN itself."""
    is_allowed = torch.backends.mkldnn.enabled and autocast_dtype(device) is None
    gains = is_allowed and onednn_is_faster() and any(map(_is_wide, module.parameters()))
    return _WideLinears() if gains else nullcontext()
