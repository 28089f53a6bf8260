"""LoRA through `peft`, and a model's weights with its adapters merged in."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lightning_modules.settings import LoraSettings
from retort_core.errors import UserError

_PARAMETRISED = ".parametrizations.weight."


class _AddedRows(nn.Module):
    """Lets the embeddings of the added tokens train, in a table that is otherwise frozen."""

    def __init__(self, table: Tensor, added: range) -> None:
        super().__init__()
        self.added, self.added_rows = added, nn.Parameter(table[added.start : added.stop].detach().clone())

    def forward(self, table: Tensor) -> Tensor:
        return torch.cat([table[: self.added.start], self.added_rows, table[self.added.stop :]])


def add_adapters(model: Any, settings: LoraSettings, added_tokens: range) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # seconds that other runs need not spend

    targets = settings.targets or "all-linear"
    alpha: Any = settings.alpha  # peft declares an int, and only divides it
    config = LoraConfig(
        r=settings.rank, lora_alpha=alpha, lora_dropout=settings.dropout, target_modules=targets
    )
    if any(
        name.endswith(tuple(settings.targets or ()))
        for name, own in model.named_modules()
        if _has_a_row_per_token(model, own)
    ):
        raise UserError("lora.targets cannot name the embedding or the output layer, which may be tied.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft sets it for GPT-2, and says so
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"lora.targets={targets} does not fit the model: {error}") from error
    if added_tokens:
        table = model.get_input_embeddings().weight
        rows = _AddedRows(table, added_tokens)
        for module in [own for own in model.modules() if own._parameters.get("weight") is table]:
            parametrize.register_parametrization(module, "weight", rows)


def _has_a_row_per_token(model: Any, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or module is model.get_output_embeddings()


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


@torch.no_grad()
def merged_weights(model: Any) -> dict[str, Tensor]:
    """The `state_dict` of the plain model that computes the same. The model itself is left as it is."""
    weights, tables = {}, dict[int, Tensor]()
    if not has_adapters(model):
        return model.state_dict()
    for name, weight in model.state_dict().items():
        if name.endswith(f"{_PARAMETRISED}original"):
            module = model.get_submodule(owner := name.partition(_PARAMETRISED)[0])
            weights[f"{owner}.weight"] = tables.setdefault(weight.data_ptr(), module.weight)
        elif name.endswith(".base_layer.weight"):
            layer = model.get_submodule(owner := name.removesuffix(".base_layer.weight"))
            weights[f"{owner}.weight"] = weight + layer.get_delta_weight("default")
        elif ".lora_" not in name and not name.endswith(".added_rows"):
            weights[name.replace(".base_layer.", ".")] = weight
    return weights
