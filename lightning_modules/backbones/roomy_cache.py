"""A key-value cache that grows in place, because copying the cache at every token is slow on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

_SPARE_POSITIONS = 32


class _RoomyLayer(DynamicLayer):
    """A cache layer whose keys and values are views of longer, preallocated tensors."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, new = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(*new)
            self.stores = [states[:, :, :0] for states in new]
        if (lacking := end - self.stores[0].shape[2]) > 0:
            self.stores = [pad(store, (0, 0, 0, lacking + _SPARE_POSITIONS)) for store in self.stores]
        for store, states in zip(self.stores, new, strict=True):
            store[:, :, start:end] = states
        return self._set_views(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length, count = self.get_seq_length(), len(beam_idx)
        if count > len(self.stores[0]):
            self.stores = [store.index_select(0, beam_idx) for store in self.stores]
        else:
            moved = (beam_idx != torch.arange(count)).nonzero()[:, 0]
            for store in self.stores:
                store[moved, :, :length] = store[beam_idx[moved], :, :length]
            self.stores = [store[:count] for store in self.stores]
        self._set_views(length)

    def _set_views(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (store[:, :, :length] for store in self.stores)
        self.keys, self.values = keys, values
        return keys, values


def decoding_cache(config: Any, device: torch.device) -> Any:
    """Return an empty cache. On a CPU, its full-attention layers grow in place."""
    cache = DynamicCache(config=config)
    if device.type == "cpu":
        cache.layers = [_RoomyLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def keeps_every_position(cache: Any) -> bool:
    """Return False if any layer has a sliding window or a recurrent state."""
    return bool(cache.layers) and all(type(layer) in (DynamicLayer, _RoomyLayer) for layer in cache.layers)


def has_attention(cache: Any) -> bool:
    """Return False for a purely recurrent model, such as Mamba."""
    return not cache.layers or any(hasattr(layer, "keys") for layer in cache.layers)
