"""One interface to the `transformers` encoder-decoders that Retort trains and decodes with."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.batch import Direction, Padded
from datamodules.batching import PassCosts
from datamodules.tokens.tokenizer import TokenLayout
from lightning_modules.backbones.families import family_of
from lightning_modules.backbones.unpadding import skipping_padding

# In a narrower model, copying the real positions out and back costs about what it saves.
_LEAST_WIDTH_TO_SKIP_PADDING = 512


class Backbone(nn.Module):
    def __init__(self, model: Any, layout: TokenLayout) -> None:
        super().__init__()
        self.model, self.layout = model, layout
        self.family = family_of(model.config)
        self.checkpoints_layers = False
        # transformers renamed this argument within the range of versions that Retort supports.
        arguments = inspect.signature(self.decoder.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    @property
    def encoder(self) -> Any:
        return self.model.get_encoder()

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def width(self) -> int:
        return int(self.model.config.d_model)

    @property
    def heads(self) -> int:
        """The model's number of attention heads, or the nearest below it that divides the width."""
        most = self.model.config.num_attention_heads
        return next(heads for heads in range(most, 0, -1) if self.width % heads == 0)

    @property
    def dropout(self) -> float:
        return self.family.dropout(self.model.config)

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.config.vocab_size)

    def checkpoint_layers(self) -> None:
        """Keep fewer activations, and compute them again in the backward pass."""
        model = self.model
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        self.checkpoints_layers = True

    def pass_costs(self, device: torch.device) -> PassCosts:
        if device.type != "cpu":
            return PassCosts(extra_pass=2000)
        return PassCosts(extra_pass=2000, enough_tokens=1024) if self._skips_padding(device) else PassCosts()

    def _skips_padding(self, device: torch.device) -> bool:
        # A checkpointed layer runs again in the backward pass, when the hooks are gone.
        recomputes = self.training and self.checkpoints_layers
        return device.type == "cpu" and self.width >= _LEAST_WIDTH_TO_SKIP_PADDING and not recomputes

    def unpadded(self, stack: Any, *masks: Tensor) -> AbstractContextManager[None]:
        skips = self._skips_padding(masks[0].device)
        return skipping_padding(stack, self.family, *masks) if skips else nullcontext()

    def embed(self, ids: Tensor) -> Tensor:
        """Token embeddings as the encoder adds positions to them: after any scaling."""
        return self.encoder.embed_tokens(ids)

    def encode(self, source: Padded, embeddings: Tensor | None = None) -> Tensor:
        """(rows, length, width), from `embeddings` in place of the source's own if they are given."""
        inputs = {"input_ids": source.ids} if embeddings is None else {"inputs_embeds": embeddings}
        with self.unpadded(self.encoder, source.mask):
            return self.encoder(**inputs, attention_mask=source.mask).last_hidden_state

    def decode(
        self, ids: Tensor, memory: Tensor, memory_mask: Tensor, cache: Any = None, decoder: Any = None
    ) -> Tensor:
        """The states after each of `ids`. Padding on the right needs no mask, as attention is causal."""
        return (decoder or self.decoder)(
            input_ids=ids,
            encoder_hidden_states=memory,
            encoder_attention_mask=memory_mask,
            use_cache=cache is not None,
            **{self._cache_argument: cache},
        ).last_hidden_state

    def teacher_forced(self, direction: Direction, memory: Tensor, decoder: Any = None) -> Tensor:
        """(rows, target length, width): state j predicts target token j from the tokens before it."""
        ids = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
        forced = direction.prefix.shape[1] - 1
        real = nn.functional.pad(direction.target.mask, (forced, 0), value=True)
        with self.unpadded(decoder or self.decoder, real, direction.source.mask):
            return self.decode(ids, memory, direction.source.mask, decoder=decoder)[:, forced:]

    def target_states(self, direction: Direction) -> Tensor:
        """(target tokens, width). Leaving out the padding spares the output layer most of its work."""
        return self.teacher_forced(direction, self.encode(direction.source))[direction.target.mask]

    def logits(self, states: Tensor) -> Tensor:
        return self.family.logits(self.model, states).float()

    @contextmanager
    def recording_keys(self, key_layer: str) -> Iterator[list[Tensor]]:
        """A list that holds the kNN keys, (rows, length, width), of the decoder's latest call."""
        latest: list[Tensor] = []

        def keep(keys: Tensor) -> None:
            latest[:] = [keys]

        if key_layer == "final":
            hook = self.decoder.register_forward_hook(lambda _, __, output: keep(output.last_hidden_state))
        else:
            block = self.family.feed_forward(self.family.layers(self.decoder)[-1])
            hook = block.register_forward_pre_hook(lambda _, inputs: keep(inputs[0]))
        with hook:
            yield latest
