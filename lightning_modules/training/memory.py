"""Estimating how many tokens fit in one batch on a device.

A pass is the forward and backward computation of one batch. Source tokens are those of the contexts, and
target tokens are those of the responses.
"""

from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import nn

from datamodules.batching import PassCosts
from lightning_modules.training import ranks
from retort_core import devices

_USABLE_SHARE = 0.85  # the rest is left for CUDA itself and for fragmentation
_MIN_TOKENS = 512
# Bytes per weight. Training adds a gradient, Adam's two moments, a low-precision copy and temporaries.
_TRAINED_BYTES, _FROZEN_BYTES = 22, 6
_CAST_BYTES = 2  # autocast's low-precision copy of a weight


class TokenBytes(NamedTuple):
    """The approximate activation memory per token of a training pass, in mixed precision."""

    source: float
    target: float

    @classmethod
    def of_transformer(cls, width: int, layers: int, vocabulary: int) -> "TokenBytes":
        return cls(64 * width * layers, 72 * width * layers + 16 * vocabulary)


class Estimator(Protocol):
    """The methods of a Generator that estimate the cost of its passes."""

    def pass_costs(self, device: torch.device) -> PassCosts: ...

    def token_bytes(self) -> TokenBytes | None: ...


def training_costs(
    device: torch.device, generator: Estimator, model: nn.Module, factor: float = 1
) -> PassCosts:
    """Return the batch limits for training `model`, whose activations are `factor` times the generator's."""
    weights = sum(
        weight.numel() * (_TRAINED_BYTES if weight.requires_grad else _FROZEN_BYTES)
        for weight in model.parameters()
    )
    return _costs(device, generator, weights, factor)


def inference_costs(device: torch.device, generator: Estimator, model: nn.Module) -> PassCosts:
    """Return the batch limits for inference, in which the weights have no gradients or optimiser state.

    The estimate still reserves training's activation memory for each token. The beams' caches and the kNN
    datastore use that memory instead.
    """
    weights = sum(weight.nbytes + _CAST_BYTES * weight.numel() for weight in model.parameters())
    return _costs(device, generator, weights)


def _costs(device: torch.device, generator: Estimator, weights: int, factor: float = 1) -> PassCosts:
    costs, token = generator.pass_costs(device), generator.token_bytes()
    if token is None or (memory := least_memory(device)) is None:
        return costs
    # Sources and targets may both fill the token budget. The per-token estimates leave a margin for this.
    tokens = max(_MIN_TOKENS, int((_USABLE_SHARE * memory - weights) / (1.5 * factor * token.source)))
    # `extra_pass` is a pass's overhead, measured in tokens. A device with more memory is also faster, so it
    # could process more tokens in that time.
    extra_pass = max(costs.extra_pass, tokens // 4)
    return PassCosts(extra_pass, costs.enough_tokens, tokens, token.target / token.source)


@cache
def least_memory(device: torch.device) -> int | None:
    """Return the smallest memory of the job's devices, since all processes must form the same batches."""
    memory = devices.total_memory(device)
    return memory and min(ranks.gather(memory))
