"""A causal model's input for preference pairs, in which both replies follow one copy of their context.

Each row is one sequence: the context, the chosen reply and the rejected reply. The attention mask hides the
chosen reply from the rejected one, and the position ids make both replies start right after the context.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from datamodules.batch import Direction
from retort_core.devices import autocast_dtype

_CONTEXT, _CHOSEN, _REJECTED = range(3)
# The endings of the config entries that limit how far back a token can attend.
_WINDOW_NAMES = ("window", "window_size", "attention_chunk_size")


class JoinedPairs(NamedTuple):
    """The joined sequences of a batch of pairs, padded on the right."""

    ids: Tensor  # (pairs, length)
    positions: Tensor  # (pairs, length)
    parts: Tensor  # (pairs, length): whether each token is in the context, the chosen or the rejected reply
    # (chosen tokens + rejected tokens,): the position in `ids.flatten()` that predicts each reply token
    places: Tensor

    @classmethod
    def of(cls, chosen: Direction, rejected: Direction, length: int) -> "JoinedPairs":
        """Join the pairs on their device. `length`, that of the longest sequence, avoids a device sync."""
        source, prefix, device = chosen.source, chosen.prefix, chosen.prefix.device
        context_ends = source.lengths[:, None] + prefix.shape[1]

        def piece(ids: Tensor, is_real: Tensor, first_position: Tensor | int, part: int) -> Tensor:
            positions = (first_position + torch.arange(ids.shape[1], device=device)) * is_real
            return torch.stack([ids, positions, torch.full_like(ids, part), is_real.long()])

        # A reply's last token is predicted, but not read.
        pieces = [
            piece(source.ids, source.mask, 0, _CONTEXT),
            piece(prefix, torch.ones_like(prefix), source.lengths[:, None], _CONTEXT),
            piece(chosen.target.ids[:, :-1], chosen.target.mask[:, 1:], context_ends, _CHOSEN),
            piece(rejected.target.ids[:, :-1], rejected.target.mask[:, 1:], context_ends, _REJECTED),
        ]
        *padded, is_real = torch.cat(pieces, dim=2)
        real_first = is_real.argsort(dim=1, descending=True, stable=True)[:, :length]
        ids, positions, parts = (values.gather(1, real_first) for values in padded)

        # The context's last token predicts the first token of both replies.
        first_places = torch.arange(len(ids), device=device)[:, None] * length + context_ends - 1
        places = []
        for target, skipped in ((chosen.target, 0), (rejected.target, chosen.target.lengths[:, None] - 1)):
            offsets = torch.arange(target.ids.shape[1], device=device)
            places.append(target.real(first_places + (offsets + skipped) * (offsets > 0)))
        return cls(ids, positions, parts, torch.cat(places))

    def attention_mask(self, dtype: torch.dtype) -> Tensor:
        """Return an additive mask (pairs, 1, length, length). Padding comes last, so it needs no masking."""
        device, length = self.ids.device, self.ids.shape[1]
        is_later = torch.ones(length, length, dtype=torch.bool, device=device).triu_(1)
        is_other_reply = (self.parts == _REJECTED)[:, :, None] & (self.parts == _CHOSEN)[:, None, :]
        mask = torch.zeros_like(is_other_reply, dtype=autocast_dtype(device) or dtype)
        return mask.masked_fill_(is_later | is_other_reply, torch.finfo(mask.dtype).min)[:, None]


def attention_span(config: Any) -> float:
    """Return the length of the longest sequence in which every layer attends to all earlier tokens.

    Only such a sequence can be joined. Beyond it, a custom mask would switch off a model's sliding window,
    or the model would measure the window across the other reply.
    """
    windows = [size for name, size in config.to_dict().items() if name.endswith(_WINDOW_NAMES)]
    sizes = [*windows, getattr(config, "max_position_embeddings", None)]
    return min((size for size in sizes if type(size) is int and size > 0), default=math.inf)
