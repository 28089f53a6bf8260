"""The base classes of autoregressive generators, which provide decoding, scoring and kNN keys.

A source is an encoded context, and a target is the utterance to predict from it. The prefix is the decoder's
forced first tokens. A kNN key is the hidden state with which kNN-Chat retrieves neighbours for a token.
"""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from datamodules.batch import Batch, Direction
from datamodules.settings import DataSettings, Views
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.lora import merged_for_decoding
from lightning_modules.inference.decoding import MixStep, Steps, generate
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.chunked_loss import chunked_losses
from lightning_modules.training.memory import TokenBytes
from retort_core.devices import autocast_dtype, casting_weights_once, in_float32
from retort_core.errors import UserError
from retort_core.onednn import fastest_linears

_FUTURE_TAG_TOKENS = 2  # the start token and language tag that are added to the utterances after a response
_MAX_PREFIX_TOKENS = 2  # the longest forced prefix of any decoder


class TokenStates(NamedTuple):
    """The teacher-forced states of a batch, with one row per response token, including EOS."""

    keys: Tensor  # (tokens, width), the kNN keys
    final: Tensor  # (tokens, width), the input of the output layer
    tokens: Tensor  # (tokens,), the gold ids


def _float32_outside_training(logits: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Disable autocast for a backbone's `logits` in eval mode.

    GPT-2's logits are near -100, where bfloat16 values are 0.5 apart, so rounding would often tie the top
    tokens.
    """

    @wraps(logits)
    def wrapped(self: "Backbone", states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.training or autocast_dtype(states.device) is None:
            return logits(self, states, *args, **kwargs)
        with in_float32(states.device):
            return logits(self, states.float(), *args, **kwargs)

    return wrapped


class Backbone(Generator):
    """An autoregressive generator. A subclass defines `target_states`, `logits` and `start`.

    This class builds greedy decoding, beam search, sampling, scoring and kNN keys on those three methods.

    Args:
        tokenizer: The run's tokenizer.

    Attributes:
        tokenizer: The tokenizer, which has `encode(texts)`, `decode(lists_of_ids)` and `len()`.
        layout: The tokenizer's special ids, such as `pad` and `eos`.
        key_layers: The values of `knn.key_layer` that this backbone supports.
    """

    key_layers: tuple[str, ...] = ("final",)
    scores_as_it_decodes = True  # False if `score` and decoding give different probabilities by design

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "logits" in vars(cls):
            cls.logits = _float32_outside_training(vars(cls)["logits"])  # type: ignore[method-assign]

    def __init__(self, tokenizer: DialogueTokenizer) -> None:
        super().__init__()
        self.tokenizer, self.layout = tokenizer, tokenizer.layout

    @abstractmethod
    def target_states(self, direction: Direction) -> Tensor:
        """Compute the final hidden states of the targets with teacher forcing.

        Args:
            direction: The sources and their targets, such as `batch.forward`.

        Returns:
            (target tokens, width). Each state predicts one target token from the source and the earlier
            target tokens.
        """

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """Apply the output layer. In eval mode this runs in float32, even under mixed precision.

        Args:
            states: (..., width).

        Returns:
            (..., vocabulary), in float32.
        """

    @abstractmethod
    def start(self, direction: Direction, key_layer: str) -> Steps:
        """Read the sources, and return a decoder that is ready for its first step.

        Args:
            direction: The sources. Only its `source` and `prefix` may be read.
            key_layer: The layer that provides the kNN keys, which is one of `key_layers`.

        Returns:
            The incremental decoder. The first call of `Steps.read` receives the prefix.
        """

    def pair_states(self, batch: Batch) -> Tensor:
        """Compute `target_states` for both replies of each preference pair.

        This version reads each context twice. The built-in backbones read it once where they can.

        Args:
            batch: Pairs, whose replies are the targets of `batch.forward` and `batch.rejected`.

        Returns:
            (chosen tokens + rejected tokens, width), with the states of all chosen replies first.
        """
        assert batch.rejected is not None
        return torch.cat([self.target_states(batch.forward), self.target_states(batch.rejected)])

    @property
    def pair_memory_factor(self) -> float:
        """The most memory that `pair_states` needs, relative to `target_states` on the two replies joined."""
        return 2

    @property
    def best_key_layer(self) -> str:
        """The layer that `knn.key_layer=auto` selects."""
        return "final"

    def token_states(self, direction: Direction, key_layer: str) -> TokenStates:
        """Compute each target token's kNN key and final state with teacher forcing."""
        states = self.target_states(direction)
        return TokenStates(states, states, direction.target.tokens)

    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        return self.search(batch.forward, decode, n)

    @property
    def streams_tokens(self) -> bool:
        """False for a subclass that overrides `candidates`, since it may change a reply after decoding it."""
        return type(self).candidates is Backbone.candidates

    @torch.no_grad()
    def search(
        self,
        direction: Direction,
        decode: DecodeSettings,
        n: int = 1,
        mixer: MixStep | None = None,
        key_layer: str = "final",
    ) -> list[list[Hypothesis]]:
        """Decode up to `n` replies per source. `mixer` mixes kNN-Chat's neighbours into the logits."""
        device = direction.prefix.device
        with self._preparing_weights_once(device), fastest_linears(self, device):
            steps, source = self.start(direction, key_layer), direction.source
            decode = decode.within(self.layout.limits)
            return generate(
                steps, direction.prefix, self.layout.eos, decode, n, mixer, source.seeds, source.listeners
            )

    @contextmanager
    def _preparing_weights_once(self, device: torch.device) -> Iterator[None]:
        """Merge LoRA adapters, evaluate parametrizations and autocast weights once, not at every token."""
        # Autocast caches a weight's low-precision copy only if the weight requires a gradient. So frozen
        # weights are unfrozen until the search ends.
        weights = self.parameters() if autocast_dtype(device) else ()
        frozen = [weight for weight in weights if weight.is_floating_point() and not weight.requires_grad]
        with merged_for_decoding(self), parametrize.cached():
            try:
                for weight in frozen:
                    weight.requires_grad_(True)
                with casting_weights_once(device):
                    yield
            finally:
                for weight in frozen:
                    weight.requires_grad_(False)

    def score(self, batch: Batch) -> Tensor:
        target = batch.forward.target
        return -target.row_sums(chunked_losses(self, self.target_states(batch.forward), target.tokens))


class Shape(NamedTuple):
    """The properties of a backbone that are known before its weights load.

    Attributes:
        has_encoder: False for a causal model, whose source and reply must together fit in `positions`.
        positions: The maximum sequence length, or None if there is no limit.
        decoder_layers: The number of decoder layers.
        overflows_float16: Whether the activations can exceed the range of float16.
    """

    has_encoder: bool
    positions: int | None
    decoder_layers: int
    overflows_float16: bool

    def require_positions(self, what: str, length: int) -> None:
        """Raise a UserError if `length` exceeds the model's positions. `what` names the limit."""
        if self.positions is not None and length > self.positions:
            raise UserError(
                f"{what} is {length}, but the model has only {self.positions} positions. Lower the limit, "
                "or choose a model with more positions."
            )

    def require_encoder(self, who: str) -> None:
        """Raise a UserError for a causal model. `who` names what needs the encoder."""
        if not self.has_encoder:
            raise UserError(
                f"{who} needs an encoder, but model.pretrained is a causal model. Choose an "
                "encoder-decoder model, such as facebook/bart-base."
            )

    def room_for_reply(self, data: DataSettings) -> float:
        """Return the maximum number of tokens in a reply."""
        return (self.positions or math.inf) - (
            _MAX_PREFIX_TOKENS if self.has_encoder else data.limits().source
        )

    def require_room_for_reply(self, what: str, tokens: int, data: DataSettings) -> None:
        if self.has_encoder:
            self.require_positions(f"{what} plus the decoder's prefix", tokens + _MAX_PREFIX_TOKENS)
        else:
            self.require_positions(f"{what} plus data.source_tokens", tokens + data.limits().source)

    def require_room(self, data: DataSettings, views: Views) -> None:
        """Raise a UserError if the length limits would exceed the model's positions.

        `views` says which extra inputs the training batches have, such as the utterances after the response.
        """
        limits = data.limits()
        self.require_positions("data.source_tokens", limits.source)
        prefix_tokens = _MAX_PREFIX_TOKENS if self.has_encoder else 0
        self.require_room_for_reply("data.utterance_tokens", limits.utterance - prefix_tokens, data)
        if views.backward or views.dialogue:
            self.require_encoder("A method that encodes the reversed future or the whole dialogue")
        if views.backward or views.future:
            self.require_positions("data.future_tokens plus its tags", limits.future + _FUTURE_TAG_TOKENS)
        if views.dialogue:
            dialogue_tokens = limits.source + limits.future
            self.require_positions("data.source_tokens plus data.future_tokens", dialogue_tokens)


def cache_argument(module: nn.Module) -> str:
    """Return the name of the cache argument of `forward`, which varies by model and transformers version."""
    arguments = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


class StockBackbone(Backbone):
    """A backbone that wraps a `transformers` model."""

    auto_class: ClassVar[Any]  # the `transformers` Auto class that builds and loads the model

    def __init__(self, model: Any, tokenizer: DialogueTokenizer) -> None:
        super().__init__(tokenizer)
        self.model = model

    @classmethod
    @abstractmethod
    def shape_of(cls, config: Any) -> Shape: ...

    @classmethod
    @abstractmethod
    def training_config(
        cls, config: Any, dropout: float, attention: float, activation: float
    ) -> dict[str, Any]:
        """Return the config entries to change for training, including these dropout rates."""

    def check(self) -> None:
        """Raise a UserError if this wrapper's outputs differ from those of the wrapped model."""

    @abstractmethod
    def last_feed_forward(self) -> nn.Module | None:
        """Return the decoder's last feed-forward block, or the first layer of that block."""

    @property
    def key_layers(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("final",) if self.last_feed_forward() is None else ("final", "feed_forward")

    @property
    def best_key_layer(self) -> str:
        """The layer that `knn.key_layer=auto` selects: "feed_forward" if it is supported, or else "final".

        Subclasses of `Causal` and `EncoderDecoder` always get "final", since they may change the states after
        the feed-forward block.
        """
        return self.key_layers[-1] if StockBackbone in type(self).__bases__ else "final"

    @contextmanager
    def recording_keys(self, key_layer: str) -> Iterator[list[Tensor]]:
        """Yield a list that holds the kNN keys of the decoder's latest call.

        The list stays empty if `key_layer` is "final".
        """
        latest: list[Tensor] = []

        def keep(_: nn.Module, inputs: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            latest[:] = (*inputs, *kwargs.values())[:1]

        block = None if key_layer == "final" else self.last_feed_forward()
        with nullcontext() if block is None else block.register_forward_pre_hook(keep, with_kwargs=True):
            yield latest

    @property
    def width(self) -> int:
        return int(self.model.get_output_embeddings().in_features)

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.config.vocab_size)

    def token_embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def token_bytes(self) -> TokenBytes:
        layers = self.shape_of(self.model.config).decoder_layers
        return TokenBytes.of_transformer(self.width, layers, self.vocabulary_size)

    def checkpoint_layers(self) -> None:
        """Enable gradient checkpointing, which saves memory by recomputing activations."""
        model = self.model
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
