"""A `transformers` model from what a checkpoint holds of it, with no network."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM


def config_text(model: Any) -> str:
    return model.config.to_json_string(use_diff=False)


def model_config(text: str) -> Any:
    return AutoConfig.for_model(**json.loads(text))


def weight_ties(model: nn.Module) -> dict[str, str]:
    """Each parameter's first name. A config cannot tell: it always asks for a tied head, even mT5's."""
    first: dict[int, str] = {}
    return {
        name: first.setdefault(id(own), name) for name, own in model.named_parameters(remove_duplicate=False)
    }


def blank_model(config: Any, ties: Mapping[str, str]) -> Any:
    """With random weights."""
    model = AutoModelForSeq2SeqLM.from_config(config)
    weights = {name: nn.Parameter(model.get_parameter(name).detach().clone()) for name in set(ties.values())}
    for name, first in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weights[first])
    return model


def weightless_model(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForSeq2SeqLM.from_config(config)


def model_with_weights(config: Any, weights: Mapping[str, Tensor]) -> Any:
    """It shares the memory of `weights`, and is tied exactly where they are."""
    model, own, shared = weightless_model(config), dict(weights), dict[int, nn.Parameter]()
    for name, _ in model.named_parameters(remove_duplicate=False):
        own[name] = shared.setdefault(own[name].data_ptr(), nn.Parameter(own[name]))
    model.load_state_dict(own, assign=True)
    return model
