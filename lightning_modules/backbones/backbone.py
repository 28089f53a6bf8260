"""The base classes of generators that work token by token, and so get decoding, scoring and kNN-Chat."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrize

from datamodules.batch import Batch, Direction
from datamodules.settings import DataSettings, Views
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.lora import merged_for_decoding
from lightning_modules.inference.decoding import MixStep, Steps, generate
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.memory import TokenBytes
from retort_core.devices import autocast_dtype, casting_weights_once, in_float32
from retort_core.errors import UserError
from retort_core.onednn import fastest_linears

_FUTURE_FRAME = 2  # a start token and a language tag
_PREFIX = 2  # the longest that a decoder is forced to start with


class TokenStates(NamedTuple):
    """One row for each response token of a batch, EOS included."""

    keys: Tensor
    final: Tensor  # what the output layer reads
    tokens: Tensor


def _float32_outside_training(logits: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Switch autocast off for a backbone's `logits` in eval mode.

    GPT-2's logits lie near -100, where bfloat16 has steps of 0.5, so its likeliest tokens would often tie.
    """

    @wraps(logits)
    def wrapped(self: "Backbone", states: Tensor, *more: Any, **named: Any) -> Tensor:
        if self.training or autocast_dtype(states.device) is None:
            return logits(self, states, *more, **named)
        with in_float32(states.device):
            return logits(self, states.float(), *more, **named)

    return wrapped


class Backbone(Generator):
    """A generator made from `target_states`, `logits` and `start`.

    From those it gets greedy, beam and sampled decoding, scoring and kNN keys.

    Args:
        tokenizer: The run's.

    Attributes:
        tokenizer: It has `encode(texts)`, `decode(lists_of_ids)` and `len()`.
        layout: The tokenizer's special ids, such as `pad` and `eos`.
        key_layers: The values of knn.key_layer that it serves.
    """

    key_layers: tuple[str, ...] = ("final",)
    scores_as_it_decodes = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "logits" in vars(cls):
            cls.logits = _float32_outside_training(vars(cls)["logits"])  # type: ignore[method-assign]

    def __init__(self, tokenizer: DialogueTokenizer) -> None:
        super().__init__()
        self.tokenizer, self.layout = tokenizer, tokenizer.layout

    @abstractmethod
    def target_states(self, direction: Direction) -> Tensor:
        """Read the targets with teacher forcing.

        Args:
            direction: The sources and their targets, such as `batch.forward`.

        Returns:
            (target tokens, width). Each state predicts its token from the source and the tokens before it.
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
        """Read the sources, to decode from them.

        Args:
            direction: Only its `source` and `prefix` may be read.
            key_layer: Which of `key_layers` gives the kNN keys.

        Returns:
            The decoder's steps. The first ids that `Steps.read` gets are the prefix.
        """

    @property
    def best_key_layer(self) -> str:
        """What `knn.key_layer=auto` stands for."""
        return "final"

    def token_states(self, direction: Direction, key_layer: str) -> TokenStates:
        states = self.target_states(direction)
        return TokenStates(states, states, direction.target.tokens)

    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        return self.search(batch.forward, decode, n)

    @torch.no_grad()
    def search(
        self,
        direction: Direction,
        decode: DecodeSettings,
        n: int = 1,
        mixer: MixStep | None = None,
        key_layer: str = "final",
    ) -> list[list[Hypothesis]]:
        device = direction.prefix.device
        with self._preparing_weights_once(device), fastest_linears(self, device):
            steps, seeds = self.start(direction, key_layer), direction.source.seeds
            decode = decode.within(self.layout.limits)
            return generate(steps, direction.prefix, self.layout.eos, decode, n, mixer, seeds)

    @contextmanager
    def _preparing_weights_once(self, device: torch.device) -> Iterator[None]:
        # Autocast keeps the cast copies only of weights that require a gradient.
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
        logits = self.logits(self.target_states(batch.forward))
        return -target.row_sums(cross_entropy(logits, target.tokens, reduction="none"))


class Shape(NamedTuple):
    """What is known of a backbone before its weights load.

    Attributes:
        has_encoder: Without one, a source and its reply share the positions.
        positions: The longest sequence that it takes, or None for any.
        decoder_layers: How many the decoder has.
        overflows_float16: Whether its activations outgrow float16.
    """

    has_encoder: bool
    positions: int | None
    decoder_layers: int
    overflows_float16: bool

    def require_positions(self, what: str, length: int) -> None:
        if self.positions is not None and length > self.positions:
            raise UserError(f"{what} is {length}, and the model has only {self.positions} positions.")

    def require_encoder(self, who: str) -> None:
        if not self.has_encoder:
            raise UserError(f"{who} needs an encoder, and model.pretrained is a causal model.")

    def room_for_reply(self, data: DataSettings) -> float:
        """The most tokens that a reply can have."""
        return (self.positions or math.inf) - (_PREFIX if self.has_encoder else data.limits().source)

    def require_room_for_reply(self, what: str, tokens: int, data: DataSettings) -> None:
        if self.has_encoder:
            self.require_positions(f"{what} plus the decoder's prefix", tokens + _PREFIX)
        else:
            self.require_positions(f"{what} plus data.source_tokens", tokens + data.limits().source)

    def require_room(self, data: DataSettings, views: Views) -> None:
        """Refuse length limits under which a method with these views would exceed the positions."""
        limits = data.limits()
        self.require_positions("data.source_tokens", limits.source)
        self.require_room_for_reply(
            "data.utterance_tokens", limits.utterance - _PREFIX * self.has_encoder, data
        )
        if views.backward or views.dialogue:
            self.require_encoder("A method that reads the dialogue backwards, or as a whole,")
        if views.backward or views.future:
            self.require_positions("data.future_tokens plus its tags", limits.future + _FUTURE_FRAME)
        if views.dialogue:
            both = limits.source + limits.future
            self.require_positions("data.source_tokens plus data.future_tokens", both)


def cache_argument(module: nn.Module) -> str:
    """Return the name of the module's cache argument, which differs between versions of transformers."""
    arguments = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


class StockBackbone(Backbone):
    """A backbone that wraps a `transformers` model."""

    auto_class: ClassVar[Any]  # of `transformers`, which builds and loads the model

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
        """The entries to change in a config, these rates of dropout among them."""

    def check(self) -> None:
        """Raise a UserError if this class does not compute what the model does."""

    @abstractmethod
    def last_feed_forward(self) -> nn.Module | None:
        """The decoder's last feed-forward block, or its first layer."""

    @property
    def key_layers(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("final",) if self.last_feed_forward() is None else ("final", "feed_forward")

    @property
    def best_key_layer(self) -> str:
        """A subclass may move or change the states after that block, so it keeps the final ones."""
        return self.key_layers[-1] if StockBackbone in type(self).__bases__ else "final"

    @contextmanager
    def recording_keys(self, key_layer: str) -> Iterator[list[Tensor]]:
        """A list with the keys of the decoder's latest call, which stays empty for final states."""
        latest: list[Tensor] = []

        def keep(_: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            latest[:] = (*inputs, *named.values())[:1]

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
        """Keep fewer activations, and compute them again in the backward pass."""
        model = self.model
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
