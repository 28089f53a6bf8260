"""Rebuilding a `transformers` model from a Retort checkpoint, without network access."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.initialization import no_init_weights

from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import StockBackbone
from lightning_modules.backbones.causal import Causal
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from retort_core.errors import UserError


def backbone_kind(config: Any) -> type[StockBackbone]:
    if config.is_encoder_decoder:
        return EncoderDecoder
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.get_text_config() is not config:
        raise UserError(
            f"model.pretrained is a {config.model_type} model, which cannot generate text from text alone. "
            "Choose a causal or encoder-decoder language model."
        )
    return Causal


def as_backbone(model: Any, tokenizer: DialogueTokenizer) -> StockBackbone:
    return backbone_kind(model.config)(model, tokenizer)


def new_model(config: Any) -> Any:
    return backbone_kind(config).auto_class.from_config(config, dtype=torch.float32)


def config_text(model: Any) -> str:
    """Return the model's full config as JSON. `model_config` reads it back."""
    return model.config.to_json_string(use_diff=False)


def model_config(text: str) -> Any:
    # JSON has no Infinity, so transformers writes {"__float__": "Infinity"}.
    values = json.loads(
        text, object_hook=lambda entry: float(entry["__float__"]) if "__float__" in entry else entry
    )
    return AutoConfig.for_model(**values)


def weight_ties(model: nn.Module) -> dict[str, str]:
    """Map each parameter name to the name of the first parameter that it is tied to, or else to itself.

    The config cannot be trusted for this. mT5's config claims a tied output layer, although it is untied.
    """
    first_names: dict[int, str] = {}
    return {
        name: first_names.setdefault(id(weight), name)
        for name, weight in model.named_parameters(remove_duplicate=False)
    }


def blank_model(config: Any, ties: Mapping[str, str]) -> Any:
    """Build a model with random weights, which are tied as `ties` specifies."""
    model = new_model(config)
    weights = {name: copy.deepcopy(model.get_parameter(name)) for name in set(ties.values())}
    for name, first in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weights[first])
    return model


def weightless_model(config: Any) -> Any:
    """Build a model with uninitialised weights, which take no physical memory until they are written.

    The meta device is not used, because it would lose the buffers of rotary embeddings.
    """
    with no_init_weights():
        return new_model(config)


def model_with_weights(config: Any, weights: Mapping[str, Tensor]) -> Any:
    """Build a model that uses `weights` without copying them. Entries that share memory become tied."""
    model, state, shared = weightless_model(config), dict(weights), dict[int, nn.Parameter]()
    for name, blank in model.named_parameters(remove_duplicate=False):
        address = state[name].data_ptr() or id(state[name])  # an empty tensor has no address
        state[name] = shared.setdefault(address, nn.Parameter(state[name], blank.requires_grad))
    model.load_state_dict(state, assign=True)
    return model
