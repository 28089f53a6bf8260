"""Hooks that let an unmodified `transformers` encoder-decoder skip unnecessary work and copies."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_modules.backbones.families import Family


class _RealPositions:
    """Hooks that convert between padded (rows, length, width) and packed (real tokens, width) states."""

    def __init__(self, mask: Tensor) -> None:
        self.shape, self.real_indices = mask.shape, mask.flatten().nonzero()[:, 0]
        # For each position, the index of its packed state. A padding position gets the previous real state.
        self.gather_indices = (mask.flatten().cumsum(0) - 1).clamp(min=0)
        self.last_packed: tuple[Tensor, Tensor] | None = None

    def pack(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (states,) = inputs
        if states.ndim == 2:
            return states
        # The query, key and value projections have the same input, so it is packed only once.
        if self.last_packed is None or self.last_packed[0] is not states:
            self.last_packed = (states, states.flatten(0, 1).index_select(0, self.real_indices))
        return self.last_packed[1]

    def unpack(self, _: nn.Module, __: Any, packed: Tensor) -> Tensor:
        if packed.ndim == 3:  # an earlier hook has unpacked these states
            return packed
        # Gather instead of copying `packed` into a tensor of zeros. The copy would make autograd keep
        # `packed` in memory until the backward pass.
        return packed.index_select(0, self.gather_indices).unflatten(0, self.shape)


@contextmanager
def skipping_padding(
    stack: nn.Module, family: Family, mask: Tensor, memory_mask: Tensor | None = None
) -> Iterator[None]:
    """Make the linear layers skip padding. Attention ignores padding, so the real tokens are unaffected.

    `stack` is the encoder or the decoder. `mask` marks the real tokens of its input, and `memory_mask` marks
    those of the encoder's states.
    """
    inputs, memory = (
        None if real is None or real.all() else _RealPositions(real) for real in (mask, memory_mask)
    )
    with ExitStack() as hooks:
        for name, module in stack.named_modules():
            positions = memory if name.endswith(family.cross_attention_kv_projections) else inputs
            if isinstance(module, nn.Linear) and positions is not None:
                hooks.enter_context(module.register_forward_pre_hook(positions.pack))
                if not name.endswith(family.feed_forward_inputs):
                    hooks.enter_context(module.register_forward_hook(positions.unpack))
        yield


@contextmanager
def feed_forward_only_at(layers: nn.ModuleList, family: Family, mask: Tensor) -> Iterator[None]:
    """Make the feed-forward blocks of `layers` compute only the positions that `mask` marks.

    The other positions get meaningless states. If `with` blocks are nested, the outer mask applies.
    """
    positions = _RealPositions(mask)
    with ExitStack() as hooks:
        for name, module in () if mask.all() else layers.named_modules():
            if name.endswith(family.feed_forward_inputs):
                hooks.enter_context(module.register_forward_pre_hook(positions.pack))
            elif name.endswith(family.feed_forward_output):
                hooks.enter_context(module.register_forward_hook(positions.unpack))
        yield


@contextmanager
def sharing_encoder_states(attentions: Iterable[nn.Module], beams: int) -> Iterator[None]:
    """Make the beams of one source share one copy of the cross-attention keys and values.

    The keys and values come from the encoder's states, which are the same for every beam. The hooks present a
    source's beams to cross-attention as one row with several queries.
    """

    def fold(
        _: nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        states = inputs[0] if inputs else kwargs["hidden_states"]
        masks = {name: kwargs[name][::beams] for name in ("attention_mask", "mask") if name in kwargs}
        return (), kwargs | masks | {"hidden_states": states.view(-1, beams, states.shape[2])}

    def unfold(_: nn.Module, __: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return outputs[0].flatten(0, 1)[:, None], *outputs[1:]

    with ExitStack() as hooks:
        for attention in attentions if beams > 1 else ():
            hooks.enter_context(attention.register_forward_pre_hook(fold, with_kwargs=True))
            hooks.enter_context(attention.register_forward_hook(unfold))
        yield
