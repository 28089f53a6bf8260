"""What the backbones that wrap a `transformers` model have in common."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from torch import Tensor, nn

from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Backbone, Shape
from lightning_modules.training.memory import TokenBytes


def cache_argument(module: nn.Module) -> str:
    """transformers renamed it within the range of versions that Retort supports."""
    arguments = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


class StockBackbone(Backbone):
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
