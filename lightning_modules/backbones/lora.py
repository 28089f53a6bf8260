"""Adding LoRA adapters with `peft`, and merging them into a model's weights."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.backbones.checks import agree, stock_logits, trying_out
from lightning_modules.settings import LoraSettings
from retort_core.devices import in_float32
from retort_core.errors import UserError


def add_adapters(
    model: Any, settings: LoraSettings, added_tokens: Sequence[int], template_tokens: Sequence[int]
) -> None:
    """Freeze the model and add LoRA adapters.

    The embedding rows of the added tokens and of the chat template's tokens stay trainable, because these
    tokens may not have occurred in pretraining.
    """
    from peft import LoraConfig, inject_adapter_in_model  # imported late, as it takes seconds

    from lightning_modules.backbones.token_rows import train_token_rows

    targets = settings.targets or "all-linear"
    alpha: Any = settings.alpha  # peft's type hint says int, but a float works
    config = LoraConfig(
        r=settings.rank, lora_alpha=alpha, lora_dropout=settings.dropout, target_modules=targets
    )
    if any(
        name.endswith(tuple(settings.targets or ()))
        for name, module in model.named_modules()
        if _has_a_row_per_token(model, module)
    ):
        raise UserError(
            "lora.targets cannot name the embedding or the output layer, because their weights may be "
            "tied. Remove that name from lora.targets."
        )
    ids = torch.tensor([[*range(8), *template_tokens[:4]]], device=model.device)
    problem = f"lora.targets={targets} does not fit the model:"
    with trying_out(model, problem):
        expected = stock_logits(model, ids)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft sets it for GPT-2, and warns
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"{problem} {error}") from error
    embeddings, output_layer = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    train_token_rows(model, embeddings, [*template_tokens, *added_tokens])
    if output_layer is not embeddings:
        train_token_rows(model, output_layer, template_tokens)  # replies never contain the added tokens
    # peft may ignore the custom behaviour of a layer's subclass, so check that the logits are unchanged.
    with trying_out(model, problem):
        if not agree(stock_logits(model, ids), expected):
            raise UserError(f"{problem} adding the adapters changes the logits before any training.")


def _has_a_row_per_token(model: Any, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or module is model.get_output_embeddings()


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def adapter_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(layer, "merged_adapters")]


@contextmanager
def merged(layers: Iterable[Any]) -> Iterator[None]:
    """Temporarily merge these adapters. This works in place, so the device holds each weight only once.

    The original weights are restored from CPU copies, because `unmerge` would add rounding errors. A layer
    that trains some embedding rows needs no copy, since it never uses the original values of those rows.
    """
    layers = [layer for layer in layers if not layer.merged]
    weights = {_adapted_weight(layer) for layer in layers if not _holds_token_rows(layer)}
    originals = {weight: weight.detach().to("cpu", copy=True) for weight in weights}
    try:
        for layer in layers:
            device = _adapted_weight(layer).device
            # Training continues with these tensors, so they must not be inference tensors.
            with torch.inference_mode(False), torch.no_grad(), in_float32(device):
                layer.merge()
        yield
    finally:
        for layer in layers:
            layer.merged_adapters.clear()
        for weight, original in originals.items():
            weight.data.copy_(original)


def merged_for_decoding(module: nn.Module) -> AbstractContextManager[None]:
    """Temporarily merge the adapters of embeddings and of mixture-of-experts weights.

    Unmerged, these adapters would rebuild a whole weight matrix for every token.
    """
    return merged(
        layer
        for layer in adapter_layers(module)
        if _holds_token_rows(layer) or hasattr(layer, "parameter_name")
    )


def _holds_token_rows(layer: Any) -> bool:
    """Return whether the layer trains some rows of an embedding table, and is not a low-rank adapter."""
    return hasattr(layer, "trainable_tokens_delta")


def _adapted_weight(layer: Any) -> Tensor:
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def base_weights(model: nn.Module) -> dict[str, Any]:
    """Return the model's `state_dict` without its adapters, under the plain model's parameter names."""
    return {
        name.replace(".base_layer", ""): weight
        for name, weight in model.state_dict(keep_vars=True).items()
        if ".lora_" not in name and ".trainable_tokens_" not in name
    }


def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` of an equivalent model without adapters. `model` is not changed."""
    if not has_adapters(model):
        return model.state_dict()
    on_cpu: dict[Tensor, Tensor] = {}
    for layer in adapter_layers(model):
        if (weight := _adapted_weight(layer)) not in on_cpu:  # tied weights stay one tensor
            with merged([layer]):
                on_cpu[weight] = weight.detach().to("cpu", copy=True)
    weights = base_weights(model)
    on_cpu |= {weight: weight.detach().cpu() for weight in set(weights.values()) - on_cpu.keys()}
    return {name: on_cpu[weight] for name, weight in weights.items()}
