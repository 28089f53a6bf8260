"""A key-value cache that grows in place, because copying the cache at every token is slow on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

_SPARE_POSITIONS = 32


class _PreallocatedLayer(DynamicLayer):
    """A cache layer whose keys and values are views of longer, preallocated tensors."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, new = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(*new)
            self.buffers = [states[:, :, :0] for states in new]
        if (shortfall := end - self.buffers[0].shape[2]) > 0:
            self.buffers = [pad(buffer, (0, 0, 0, shortfall + _SPARE_POSITIONS)) for buffer in self.buffers]
        for buffer, states in zip(self.buffers, new, strict=True):
            buffer[:, :, start:end] = states
        return self._set_views(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length, count = self.get_seq_length(), len(beam_idx)
        if count > len(self.buffers[0]):
            self.buffers = [buffer.index_select(0, beam_idx) for buffer in self.buffers]
        else:
            moved = (beam_idx != torch.arange(count)).nonzero()[:, 0]
            for buffer in self.buffers:
                buffer[moved, :, :length] = buffer[beam_idx[moved], :, :length]
            self.buffers = [buffer[:count] for buffer in self.buffers]
        self._set_views(length)

    def _set_views(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:, :, :length] for buffer in self.buffers)
        self.keys, self.values = keys, values
        return keys, values


def decoding_cache(config: Any, device: torch.device) -> Any:
    """Return an empty cache. On a CPU, its full-attention layers grow in place."""
    cache = DynamicCache(config=config)
    if device.type == "cpu":
        cache.layers = [
            _PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers
        ]
    return cache


def keeps_every_position(cache: Any) -> bool:
    """Return False if any layer has a sliding window or a recurrent state."""
    return bool(cache.layers) and all(
        type(layer) in (DynamicLayer, _PreallocatedLayer) for layer in cache.layers
    )


def has_attention(cache: Any) -> bool:
    """Return False for a purely recurrent model, such as Mamba."""
    return not cache.layers or any(hasattr(layer, "keys") for layer in cache.layers)
