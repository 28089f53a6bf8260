"""The backbone for the encoder-decoder models of `transformers`.

A source is an encoded context, and a target is the utterance to predict from it. The prefix is the decoder's
forced first tokens. A family is a kind of architecture, such as BART or T5.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from datamodules.batch import Batch, Direction, Padded
from datamodules.batching import PassCosts
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Shape, StockBackbone, TokenStates, cache_argument
from lightning_modules.backbones.families import family_of
from lightning_modules.backbones.lora import has_adapters
from lightning_modules.backbones.shortcuts import (
    feed_forward_only_at,
    sharing_encoder_states,
    skipping_padding,
)
from lightning_modules.backbones.tied_embeddings import sharing_one_gradient
from lightning_modules.inference.decoding import Steps
from retort_core.devices import autocast_dtype

# To skip padding, hooks remove it before every linear layer and restore it afterwards. Below this width, that
# costs about as much time as it saves.
_LEAST_WIDTH_TO_SKIP_PADDING = 512


class EncoderDecoder(StockBackbone):
    """A backbone that wraps an encoder-decoder model.

    A subclass may override `encode`, `decode` and `logits`. Both training and decoding call them.

    Args:
        model: A `transformers` encoder-decoder.
        tokenizer: The run's tokenizer.

    Attributes:
        model: The wrapped model.
        width: The size of the hidden states.
        vocabulary_size: The number of logits per token.
    """

    auto_class = AutoModelForSeq2SeqLM
    # A narrow model can still gain by skipping padding in its feed-forward blocks. This is off unless a
    # training method enables it, because it changes the shapes that the method's hooks on those blocks see.
    skips_feed_forward_padding = False

    def __init__(self, model: Any, tokenizer: DialogueTokenizer) -> None:
        super().__init__(model, tokenizer)
        self.family = family_of(model.config)
        self._cache_argument = cache_argument(self.decoder)

    @classmethod
    def shape_of(cls, config: Any) -> Shape:
        family = family_of(config)
        return Shape(True, family.positions(config), family.decoder_layers(config), family.overflows_float16)

    @classmethod
    def training_config(
        cls, config: Any, dropout: float, attention: float, activation: float
    ) -> dict[str, Any]:
        # LayerDrop is disabled, because DDP fails when a layer is skipped.
        no_layerdrop = {
            name: 0.0 for name in ("encoder_layerdrop", "decoder_layerdrop") if hasattr(config, name)
        }
        return family_of(config).dropouts(dropout, attention, activation) | no_layerdrop

    @property
    def encoder(self) -> Any:
        return self.model.get_encoder()

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def heads(self) -> int:
        """The head count for new attention layers: the largest divisor of `width` up to the model's count."""
        model_heads = self.model.config.num_attention_heads
        return next(heads for heads in range(model_heads, 0, -1) if self.width % heads == 0)

    @property
    def dropout(self) -> float:
        return self.family.dropout(self.model.config)

    def pass_costs(self, device: torch.device) -> PassCosts:
        if self._skips_padding(device):
            return PassCosts(extra_pass=2000, enough_tokens=1024)
        return super().pass_costs(device)

    def _skips_padding(self, device: torch.device) -> bool:
        return self.width >= _LEAST_WIDTH_TO_SKIP_PADDING and self._can_skip_positions(device)

    def _can_skip_positions(self, device: torch.device) -> bool:
        """Return whether the forward hooks that skip positions, such as padding, can be used."""
        if device.type != "cpu" or has_adapters(self.model):
            return False  # the hooks find layers by name, and LoRA adapters change the names
        # With gradient checkpointing, a layer runs again in the backward pass, after the hooks are removed. A
        # compiled layer ignores hooks.
        layer = self.family.layers(self.decoder)[0]
        is_compiled = layer._compiled_call_impl is not None
        return not (self.training and (getattr(layer, "gradient_checkpointing", False) or is_compiled))

    @contextmanager
    def unpadded(self, stack: Any, *masks: Tensor) -> Iterator[None]:
        """On a CPU, make `stack`, which is the encoder or a decoder, skip padding where that is faster.

        The first mask marks the real tokens of the input. For a decoder, a second mask marks those of the
        encoder's states. In a wide model, the embedding lookups also get sparse gradients.
        """
        with ExitStack() as shortcuts:
            if self._skips_padding(masks[0].device):
                shortcuts.enter_context(skipping_padding(stack, self.family, *masks))
                table = self.model.get_output_embeddings().weight
                shortcuts.enter_context(sharing_one_gradient(table, stack.children()))
            elif self.skips_feed_forward_padding and self._can_skip_positions(masks[0].device):
                shortcuts.enter_context(
                    feed_forward_only_at(self.family.layers(stack), self.family, masks[0])
                )
            yield

    def embed(self, ids: Tensor) -> Tensor:
        """Return the encoder's token embeddings, after any scaling and before positions are added.

        Args:
            ids: (rows, length).

        Returns:
            (rows, length, width).
        """
        return self.family.embed(self.encoder, ids)

    def encode(self, source: Padded, embeddings: Tensor | None = None) -> Tensor:
        """Run the encoder.

        Args:
            source: The padded ids, such as `batch.forward.source`.
            embeddings: (rows, source length, width). If given, these replace `embed(source.ids)`.

        Returns:
            (rows, source length, width).
        """
        inputs = {"input_ids": source.ids} if embeddings is None else {"inputs_embeds": embeddings}
        mask = padding_mask(source.mask, self.token_embeddings().dtype)
        with self.unpadded(self.encoder, source.mask):
            return self.encoder(**inputs, attention_mask=mask).last_hidden_state

    def encode_at(self, source: Padded, wanted: Tensor) -> Tensor:
        """Run `encode` for a caller that reads only the positions in the mask `wanted` (rows, length).

        On a CPU, the last feed-forward block skips the other positions, whose states are then meaningless.
        """
        if not self._can_skip_positions(wanted.device):
            return self.encode(source)
        with feed_forward_only_at(self.family.layers(self.encoder)[-1:], self.family, wanted):
            return self.encode(source)

    def decode(
        self, ids: Tensor, memory: Tensor, memory_mask: Tensor, cache: Any = None, decoder: Any = None
    ) -> Tensor:
        """Run the decoder. Right padding needs no mask, because attention is causal.

        Args:
            ids: (rows, length). With a cache, pass only the ids that are not yet cached.
            memory: The encoder's states, (rows, source length, width).
            memory_mask: (rows, source length), true at real tokens.
            cache: The `transformers` cache during decoding, which this call extends. None in training.
            decoder: Another decoder of the same kind, to run instead of the model's decoder.

        Returns:
            (rows, length, width), the states after each of `ids`.
        """
        return (decoder or self.decoder)(
            input_ids=ids,
            attention_mask=causal_mask(ids, 0 if cache is None else cache.get_seq_length(), memory.dtype),
            encoder_hidden_states=memory,
            encoder_attention_mask=padding_mask(memory_mask, memory.dtype),
            use_cache=cache is not None,
            **{self._cache_argument: cache},
        ).last_hidden_state

    def teacher_forced(self, direction: Direction, memory: Tensor, decoder: Any = None) -> Tensor:
        """Run the decoder over the prefix and the targets.

        Args:
            direction: The sources and their targets, such as `batch.forward`.
            memory: The encoder's states, (rows, source length, width).
            decoder: As for `decode`.

        Returns:
            (rows, target length, width). State j predicts target token j from the tokens before it.
        """
        ids = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
        first_target = direction.prefix.shape[1] - 1
        real = nn.functional.pad(direction.target.mask, (first_target, 0), value=True)
        with self.unpadded(decoder or self.decoder, real, direction.source.mask):
            return self.decode(ids, memory, direction.source.mask, decoder=decoder)[:, first_target:]

    def target_states(self, direction: Direction) -> Tensor:
        """Encode the sources, and compute the targets' states with teacher forcing.

        Padding is removed, which saves most of the output layer's work.

        Args:
            direction: The sources and their targets, such as `batch.forward`.

        Returns:
            (target tokens, width).
        """
        return direction.target.real(self.teacher_forced(direction, self.encode(direction.source)))

    def pair_states(self, batch: Batch) -> Tensor:
        assert batch.rejected is not None
        if not self._encodes_pairs_once:
            return super().pair_states(batch)
        memory, directions = self.encode(batch.forward.source), (batch.forward, batch.rejected)
        return torch.cat([side.target.real(self.teacher_forced(side, memory)) for side in directions])

    @property
    def _encodes_pairs_once(self) -> bool:
        """False if a subclass overrides `target_states`, which one shared call of `encode` would bypass."""
        return type(self).target_states is EncoderDecoder.target_states

    @property
    def pair_memory_factor(self) -> float:
        # The two replies are padded separately, which at worst doubles the targets' half of the memory.
        return 1.5 if self._encodes_pairs_once else super().pair_memory_factor

    def logits(self, states: Tensor) -> Tensor:
        """Apply the output layer, with any scaling and bias that the architecture has.

        Args:
            states: (..., width).

        Returns:
            (..., vocabulary), in float32.
        """
        if not (torch.is_grad_enabled() and self._skips_padding(states.device)):
            return self.family.logits(self.model, states).float()
        output_layer = self.model.get_output_embeddings()
        with sharing_one_gradient(output_layer.weight, [output_layer]):
            return self.family.logits(self.model, states).float()

    def token_states(self, direction: Direction, key_layer: str) -> TokenStates:
        with self.recording_keys(key_layer) as recorded:
            final = self.target_states(direction)
        keys = direction.target.real(recorded[0][:, direction.prefix.shape[1] - 1 :]) if recorded else final
        return TokenStates(keys, final, direction.target.tokens)

    def start(self, direction: Direction, key_layer: str) -> Steps:
        return _CachedSteps(self, direction.source, key_layer)

    def last_feed_forward(self) -> nn.Module:
        return self.family.feed_forward(self.family.layers(self.decoder)[-1])


def padding_mask(real: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an additive mask (rows, 1, 1, length).

    The mask is 4D because transformers would otherwise inspect its values, which forces a device sync.
    """
    return _fully_masked(real.shape, real.device, dtype).masked_fill_(real.bool(), 0)[:, None, None]


def causal_mask(ids: Tensor, cached: int, dtype: torch.dtype) -> Tensor:
    length = ids.shape[1]
    return _fully_masked((1, 1, length, cached + length), ids.device, dtype).triu_(cached + 1)


def _fully_masked(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    dtype = autocast_dtype(device) or dtype
    return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device)


class _CachedSteps:
    """Incremental decoding with a key-value cache. The sources are encoded once."""

    def __init__(self, backbone: EncoderDecoder, source: Padded, key_layer: str) -> None:
        self.backbone, self.mask, self.key_layer = backbone, source.mask, key_layer
        # Decoding uses large batches. On a CPU, encode them in chunks, whose activations fit in the
        # processor's cache.
        chunk_tokens, (rows, length) = backbone.pass_costs(source.ids.device).enough_tokens, source.ids.shape
        chunk_rows = rows if chunk_tokens is None else max(1, chunk_tokens // length)
        self.memory = torch.cat(
            [backbone.encode(source[start : start + chunk_rows]) for start in range(0, rows, chunk_rows)]
        )
        self.cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.is_first_step = True
        self.beams = 1  # the number of consecutive rows that share one row of the cross-attention cache

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        backbone, family = self.backbone, self.backbone.family
        # Only the first step has padding to skip, as it projects the encoder's states to keys and values.
        unpadded = (
            backbone.unpadded(backbone.decoder, ids >= 0, self.mask) if self.is_first_step else nullcontext()
        )
        sharing = sharing_encoder_states(
            map(family.cross_attention, family.layers(backbone.decoder)), self.beams
        )
        with unpadded, sharing, backbone.recording_keys(self.key_layer) as recorded:
            states = backbone.decode(ids, self.memory, self.mask, self.cache)[:, -1]
        self.is_first_step = False
        return backbone.logits(states), recorded[0][:, -1] if recorded else states

    def select(self, rows: Tensor, same_sources: bool) -> None:
        self.select_beams(rows[:, None], same_sources)

    def select_beams(self, rows: Tensor, same_sources: bool) -> None:
        self.cache.self_attention_cache.reorder_cache(flat_rows := rows.flatten())
        if not same_sources:
            self.cache.cross_attention_cache.reorder_cache(rows[:, 0] // self.beams)
            self.memory, self.mask, self.beams = self.memory[flat_rows], self.mask[flat_rows], rows.shape[1]
