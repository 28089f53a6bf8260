"""Linear layers that leave out the padding, inside an unchanged `transformers` encoder or decoder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_modules.backbones.families import Family


class _RealPositions:
    """Hooks between (rows, length, width) and (real tokens, width)."""

    def __init__(self, mask: Tensor) -> None:
        self.shape, self.places = mask.shape, mask.flatten().nonzero()[:, 0]
        self.sources = (mask.flatten().cumsum(0) - 1).clamp(min=0)  # padding repeats the state before it
        self.latest: tuple[Tensor, Tensor] | None = None

    def pack(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (states,) = inputs
        if states.ndim == 2:
            return states
        # Queries, keys and values share their input, and so one copy of it.
        if self.latest is None or self.latest[0] is not states:
            self.latest = (states, states.flatten(0, 1).index_select(0, self.places))
        return self.latest[1]

    def unpack(self, _: nn.Module, __: Any, packed: Tensor) -> Tensor:
        # Not a copy into zeros, whose backward pass would keep `packed` alive.
        return packed.index_select(0, self.sources).unflatten(0, self.shape)


@contextmanager
def skipping_padding(
    stack: nn.Module, family: Family, mask: Tensor, memory_mask: Tensor | None = None
) -> Iterator[None]:
    """States at real positions stay as they were, since attention never reads the others."""
    own, memory = (
        None if real is None or real.all() else _RealPositions(real) for real in (mask, memory_mask)
    )
    with ExitStack() as hooks:
        for name, module in stack.named_modules():
            positions = memory if name.endswith(family.memory_projections) else own
            if isinstance(module, nn.Linear) and positions is not None:
                hooks.enter_context(module.register_forward_pre_hook(positions.pack))
                if not name.endswith(family.feed_forward_inputs):
                    hooks.enter_context(module.register_forward_hook(positions.unpack))
        yield
