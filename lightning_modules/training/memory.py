"""Estimating how many tokens fit in one batch on a device.

A pass is the forward and backward computation of one batch. Source tokens are those of the contexts, and
target tokens are those of the responses. The chunked loss computes the logits for one chunk of target tokens
at a time, so that a pass can have more target tokens.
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
_MIN_CHUNK_TOKENS = 384  # each chunk reads the whole output layer, so smaller chunks are slow
# Bytes per weight. Training adds a gradient, Adam's two moments, a low-precision copy and temporaries.
_TRAINED_BYTES, _FROZEN_BYTES = 22, 6
_CAST_BYTES = 2  # autocast's low-precision copy of a weight


class TokenBytes(NamedTuple):
    """The approximate activation memory per token of a training pass, in mixed precision."""

    source: float
    target: float  # without the logits
    logits: float  # a target token's logits and log-probabilities, and their gradients

    @classmethod
    def of_transformer(cls, width: int, layers: int, vocabulary: int) -> "TokenBytes":
        return cls(64 * width * layers, 72 * width * layers, 16 * vocabulary)


class Estimator(Protocol):
    """The methods with which a Generator, such as a backbone, estimates the cost of its passes."""

    def pass_costs(self, device: torch.device) -> PassCosts: ...

    def token_bytes(self) -> TokenBytes | None: ...


def training_costs(
    device: torch.device, generator: Estimator, model: nn.Module, factor: float = 1, chunked: bool = False
) -> PassCosts:
    """Return the batch limits for training `model`, whose activations are `factor` times the generator's.

    `chunked` says that the model's loss is the chunked loss.
    """
    return _costs(device, generator, _training_bytes(model), factor, chunked)


def inference_costs(device: torch.device, generator: Estimator, model: nn.Module) -> PassCosts:
    """Return the batch limits for inference, in which the weights have no gradients or optimiser state.

    The estimate still reserves as much memory per token as training's activations would need. That leaves
    room for the beams' key-value caches and the kNN datastore.
    """
    weight_bytes = sum(weight.nbytes + _CAST_BYTES * weight.numel() for weight in model.parameters())
    return _costs(device, generator, weight_bytes)


def training_chunk_tokens(
    device: torch.device, generator: Estimator, model: nn.Module, factor: float, padded_targets: int
) -> int | None:
    """Return the tokens per chunk of the chunked loss, or None if there is no estimate of the memory.

    `padded_targets` is the pass's number of target tokens, with padding. A chunk's logits get the memory that
    those tokens' activations leave free. So a pass whose logits all fit has only one chunk.
    """
    if (memory := least_memory(device)) is None or (per_token := generator.token_bytes()) is None:
        return None
    budget = _token_budget(memory, _training_bytes(model), per_token, factor) * per_token.source
    return max(_MIN_CHUNK_TOKENS, int((budget - padded_targets * per_token.target) / per_token.logits))


def _training_bytes(model: nn.Module) -> int:
    return sum(
        weight.numel() * (_TRAINED_BYTES if weight.requires_grad else _FROZEN_BYTES)
        for weight in model.parameters()
    )


def _token_budget(memory: int, weight_bytes: int, per_token: TokenBytes, factor: float) -> int:
    """Return the number of source tokens that fit in a pass. Its targets get an equal number of bytes."""
    # Sources and targets may both fill their budgets. Dividing by 1.5, not 2, is enough for that, because the
    # per-token estimates are on the high side.
    return max(_MIN_TOKENS, int((_USABLE_SHARE * memory - weight_bytes) / (1.5 * factor * per_token.source)))


def _costs(
    device: torch.device, generator: Estimator, weight_bytes: int, factor: float = 1, chunked: bool = False
) -> PassCosts:
    costs, per_token = generator.pass_costs(device), generator.token_bytes()
    if per_token is None or (memory := least_memory(device)) is None:
        return costs
    tokens = _token_budget(memory, weight_bytes, per_token, factor)
    budget = tokens * per_token.source
    target_tokens = budget / (per_token.target + per_token.logits)
    if chunked:  # only one chunk's logits need room
        target_tokens = max(target_tokens, (budget - _MIN_CHUNK_TOKENS * per_token.logits) / per_token.target)
    # `extra_pass` is a pass's overhead, measured in tokens. A device with more memory is also faster, so it
    # could process more tokens in that time.
    extra_pass = max(costs.extra_pass, tokens // 4)
    return PassCosts(extra_pass, costs.enough_tokens, tokens, tokens / target_tokens)


@cache
def least_memory(device: torch.device) -> int | None:
    """Return the smallest memory of the job's devices, since all processes must form the same batches."""
    memory = devices.total_memory(device)
    return memory and min(ranks.gather(memory))
