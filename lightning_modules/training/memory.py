"""How large a pass fits in a device's memory."""

from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import nn

from datamodules.batching import PassCosts
from lightning_modules.training import ranks
from retort_core import devices

_USABLE_SHARE = 0.85  # the rest is for CUDA itself, and for gaps between torch's blocks
_FEWEST_TOKENS = 512
# A weight that trains has a gradient, Adam's two moments, a cast copy and a share of the temporaries.
_TRAINED_BYTES, _FROZEN_BYTES = 22, 6
_CAST_BYTES = 2


class TokenBytes(NamedTuple):
    """Roughly what a training pass keeps for each token, in mixed precision."""

    source: float
    target: float

    @classmethod
    def of_transformer(cls, width: int, layers: int, vocabulary: int) -> "TokenBytes":
        return cls(64 * width * layers, 72 * width * layers + 16 * vocabulary)


class Estimator(Protocol):
    """The part of a Generator that estimates what its passes cost."""

    def pass_costs(self, device: torch.device) -> PassCosts: ...

    def token_bytes(self) -> TokenBytes | None: ...


def training_costs(
    device: torch.device, generator: Estimator, model: nn.Module, factor: float = 1
) -> PassCosts:
    """Size the training passes of `model`, which hold `factor` times the generator's activations."""
    weights = sum(
        weight.numel() * (_TRAINED_BYTES if weight.requires_grad else _FROZEN_BYTES)
        for weight in model.parameters()
    )
    return _costs(device, generator, weights, factor)


def inference_costs(device: torch.device, generator: Estimator, model: nn.Module) -> PassCosts:
    """Size the passes outside training, where no weight has a gradient or an optimiser's state.

    The room that training leaves for a token's activations goes to the beams' caches and the datastore.
    """
    weights = sum(weight.nbytes + _CAST_BYTES * weight.numel() for weight in model.parameters())
    return _costs(device, generator, weights)


def _costs(device: torch.device, generator: Estimator, weights: int, factor: float = 1) -> PassCosts:
    costs, token = generator.pass_costs(device), generator.token_bytes()
    if token is None or (memory := least_memory(device)) is None:
        return costs
    # Sources and targets may both fill the budget. The estimates are high enough to cover the rest.
    tokens = max(_FEWEST_TOKENS, int((_USABLE_SHARE * memory - weights) / (1.5 * factor * token.source)))
    # A device that holds more also computes more in the time that launching another pass takes.
    extra_pass = max(costs.extra_pass, tokens // 4)
    return PassCosts(extra_pass, costs.enough_tokens, tokens, token.target / token.source)


@cache
def least_memory(device: torch.device) -> int | None:
    """Return the least memory among the job's devices, whose processes must cut the same batches."""
    memory = devices.total_memory(device)
    return memory and min(ranks.gather(memory))
