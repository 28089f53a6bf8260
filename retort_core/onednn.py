"""Inference for wide linear layers through oneDNN, on AMD CPUs, where torch's default (MKL) is slow.

oneDNN (`mkldnn` in torch) is a CPU library for matrix products. To "pack" a weight is to copy it into the
memory layout that oneDNN computes with.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from retort_core.devices import autocast_dtype, onednn_linear, onednn_packed, onednn_rows

# In a narrower layer, the overhead of the TorchFunctionMode cancels oneDNN's gain.
_LEAST_WIDTH = 512
# For inputs with this many rows, packing takes much of a matrix product's time, so packed weights are cached.
_FEW_ROWS = range(2, 257)
_MAX_PACKED_BYTES = 2 << 30

# The packed copy of each weight, by module and by the weight's id. It is None until it is first needed.
_PACKED: WeakKeyDictionary[nn.Module, dict[int, Tensor | None]] = WeakKeyDictionary()


def _is_wide(weight: Tensor) -> bool:
    is_plain = weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.ndim == 2
    return is_plain and min(weight.shape) >= _LEAST_WIDTH


def keep_packed_weights(module: nn.Module) -> None:
    """Allow packed copies of the module's weights to be cached. The weights must never change afterwards."""
    weights = list(filter(_is_wide, module.parameters()))
    if sum(weight.nbytes for weight in weights) <= _MAX_PACKED_BYTES:
        _PACKED[module] = dict.fromkeys(map(id, weights))


class _WideLinears(TorchFunctionMode):
    def __init__(self, packed: dict[int, Tensor | None]) -> None:
        super().__init__()
        self.packed = packed

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and not kwargs and self._should_use_onednn(*args[:2]):
            return self._linear(args[0], args[1], id(args[1]), *args[2:])
        # GPT-2's Conv1D layers call addmm.
        if (
            function is torch.addmm
            and not kwargs
            and args[0].ndim == 1
            and self._should_use_onednn(*args[1:])
        ):
            return self._linear(args[1], args[2].T, id(args[2]), args[0])
        return function(*args, **kwargs or {})

    def _should_use_onednn(self, inputs: Tensor, weight: Tensor) -> bool:
        is_plain = inputs.layout == torch.strided and inputs.dtype == torch.float32 and inputs.numel() > 0
        is_faster = is_plain and _is_wide(weight) and inputs.numel() // inputs.shape[-1] <= onednn_rows()
        return is_faster and not torch.is_grad_enabled()

    def _linear(self, inputs: Tensor, weight: Tensor, key: int, bias: Tensor | None = None) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if key in self.packed and self.packed[key] is None and len(rows) in _FEW_ROWS:
            self.packed[key] = onednn_packed(weight)
        packed = self.packed.get(key)
        return onednn_linear(rows, weight if packed is None else packed, bias).view(*inputs.shape[:-1], -1)


def fastest_linears(module: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that runs the module's wide linear layers through oneDNN, where that is faster.

    The context affects only work without gradients. Under autocast, torch already chooses oneDNN.
    """
    is_allowed = torch.backends.mkldnn.enabled and autocast_dtype(device) is None
    is_faster = is_allowed and onednn_rows() > 0 and any(map(_is_wide, module.parameters()))
    return _WideLinears(_PACKED.get(module, {})) if is_faster else nullcontext()
