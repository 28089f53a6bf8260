"""`peft`'s trainable tokens, for the labels and tags that were added to a frozen embedding table."""

from typing import Any

from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

# Checkpoints of format 2 have the names on the left.
_RENAMED = {
    "parametrizations.weight.0.added_rows": "trainable_tokens_delta.default",
    "parametrizations.weight.original": "base_layer.weight",
    "bias": "base_layer.bias",
}


class _TokenRows(TrainableTokensLayer):
    """For tokens whose ids follow one another."""

    @property
    def weight(self) -> Tensor:
        """With the trained rows, for code that reads the table without calling its module."""
        return self.get_merged_weights(self.active_adapters)

    def get_merged_weights(self, active_adapters: list[str]) -> Tensor:
        """peft's own sends the ids to the device at each call, which is a wait."""
        table: Any = self.base_layer.weight
        if self.merged or not self.trainable_tokens_delta:
            return table
        ids = self.token_indices["default"]
        return table.slice_scatter(self.trainable_tokens_delta["default"], start=ids[0], end=ids[-1] + 1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for old, new in _RENAMED.items():
            if prefix + old in state_dict:
                state_dict[prefix + new] = state_dict.pop(prefix + old)
        super()._load_from_state_dict(state_dict, prefix, *args)


def train_token_rows(model: Any, tokens: range) -> None:
    """In every module that shares the input embeddings.

    `trainable_token_indices` would go by the config, which claims a tied output layer even for mT5.
    """
    table, layers = model.get_input_embeddings().weight, dict[nn.Module, _TokenRows]()
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module._parameters.get("weight") is table:
            if module not in layers:
                first = next(iter(layers.values()), None)
                layers[module] = _TokenRows(module, "default", None, first)
                layers[module].update_layer("default", token_indices=list(tokens), tied_adapter=first)
            model.set_submodule(name, layers[module])
