"""Masks and hooks that spare a stock encoder-decoder's attention its waits and copies."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from retort_core.devices import autocast_dtype


def padding_mask(real: Tensor, dtype: torch.dtype) -> Tensor:
    """transformers takes a mask of four dimensions as it is. Any other it inspects, which is a wait."""
    return _all_hidden(real.shape, real.device, dtype).masked_fill_(real.bool(), 0)[:, None, None]


def causal_mask(ids: Tensor, cached: int, dtype: torch.dtype) -> Tensor:
    length = ids.shape[1]
    return _all_hidden((1, 1, length, cached + length), ids.device, dtype).triu_(cached + 1)


def _all_hidden(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    dtype = autocast_dtype(device) or dtype
    return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device)


@contextmanager
def sharing_memory(attentions: Iterable[nn.Module], beams: int) -> Iterator[None]:
    """Cross-attention reads a context's beams as one row of several queries, over one copy of its keys."""

    def fold(
        _: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        states = inputs[0] if inputs else named["hidden_states"]
        masks = {name: named[name][::beams] for name in ("attention_mask", "mask") if name in named}
        return (), named | masks | {"hidden_states": states.view(-1, beams, states.shape[2])}

    def unfold(_: nn.Module, __: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return outputs[0].flatten(0, 1)[:, None], *outputs[1:]

    with ExitStack() as hooks:
        for attention in attentions if beams > 1 else ():
            hooks.enter_context(attention.register_forward_pre_hook(fold, with_kwargs=True))
            hooks.enter_context(attention.register_forward_hook(unfold))
        yield
