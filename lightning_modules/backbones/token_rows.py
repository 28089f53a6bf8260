"""Training selected rows of a frozen embedding table or output layer, with `peft`'s trainable tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn


class _TokenRows(TrainableTokensLayer):
    """Trains a few rows of a table without copying the table.

    This class avoids three problems of peft's layer. That layer builds the whole table and its gradient in
    every pass. It blocks while it copies the trained tokens' ids to the device. It also gives no gradient to
    the padding token, which often doubles as the end-of-turn token.
    """

    ids: Tensor

    def __init__(self, module: nn.Module, tokens: Sequence[int], tied: "_TokenRows | None") -> None:
        super().__init__(module, "default", None, tied)
        self.update_layer("default", token_indices=list(tokens), tied_adapter=tied)
        self.register_buffer(
            "ids", torch.tensor(tokens, device=module.get_parameter("weight").device), persistent=False
        )

    @property
    def weight(self) -> Tensor:
        """The table with the trained rows filled in, for code that reads the weight directly."""
        table: Any = self.base_layer.weight
        if self.merged or not self.trainable_tokens_delta:
            return table
        return table.index_copy(0, self.ids, self.trainable_tokens_delta["default"])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base: Any = self.base_layer
        frozen, rows = base(x, *args, **kwargs), self.trainable_tokens_delta["default"]
        if self.merged:
            return frozen
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else base.bias[self.ids]
            return frozen.index_copy_(-1, self.ids, nn.functional.linear(x, rows, bias))
        is_trained, row_indices = (x[..., None] == self.ids).max(dim=-1)
        trained, scale = nn.functional.embedding(row_indices, rows), self._get_embed_scale()
        return torch.where(is_trained[..., None], trained if scale is None else trained * scale, frozen)

    def merge(self, *_: Any, **__: Any) -> None:
        table: Any = self.base_layer.weight
        table.data.index_copy_(0, self.ids, self.trainable_tokens_delta["default"].detach())
        self.merged_adapters.append("default")


def train_token_rows(model: Any, table: Tensor, tokens: Sequence[int]) -> None:
    """Train these tokens' rows in every module whose weight is `table`.

    peft's `trainable_token_indices` is not used, because it trusts the config to say whether the output layer
    is tied. mT5's config wrongly says that it is.
    """
    layers: dict[nn.Module, _TokenRows] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if tokens and module._parameters.get("weight") is table:
            if module not in layers:
                layers[module] = _TokenRows(module, tokens, next(iter(layers.values()), None))
            model.set_submodule(name, layers[module])
