"""kNN-Chat's two equations: the neighbours' distribution, and its mixture with the model's."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from retrieval.search import Neighbours

# The model's share is never below e^-500 of the whole. That is zero in float32, yet it leaves a ranking to
# fall back on when every neighbour's token is banned.
_LEAST_LOG_SHARE = -500.0


def neighbour_probabilities(distances: Tensor, temperature: float) -> Tensor:
    """softmax(-d / T) over each row's neighbours; zero for those that are missing."""
    # Dividing the gaps, not the distances, keeps float32 exact enough at low temperatures.
    return torch.softmax((distances[..., :1] - distances) / temperature, dim=-1).nan_to_num(0.0)


class Weighing(Protocol):
    """How far to trust each neighbour."""

    @property
    def k(self) -> int: ...

    def __call__(self, neighbours: Neighbours) -> tuple[Tensor, Tensor]:
        """The probability given to each neighbour (rows, k), and the share left to the model (rows, 1)."""


@dataclass(frozen=True)
class Interpolation:
    """`weight * p_knn + (1 - weight) * p_model`; a row without neighbours keeps the model's distribution."""

    k: int
    weight: float
    temperature: float

    def __call__(self, neighbours: Neighbours) -> tuple[Tensor, Tensor]:
        masses = self.weight * neighbour_probabilities(neighbours.distances, self.temperature)
        any_found = neighbours.distances.isfinite().any(dim=1, keepdim=True)
        return masses, torch.where(any_found, 1 - self.weight, 1.0)


def mix(logits: Tensor, neighbours: Neighbours, weighing: Weighing) -> Tensor:
    """Turn `logits` (rows, vocabulary), in place, into logits of the mixture.

    Only the neighbours' entries change, so the cost is one log-sum-exp per row.
    """
    masses, model_share = weighing(neighbours)
    tokens = neighbours.tokens
    scale = logits.logsumexp(dim=1, keepdim=True) - model_share.log().clamp(min=_LEAST_LOG_SHARE)
    own = logits.gather(1, tokens)
    # The entries that are about to be replaced serve to add up each token's neighbours.
    token_masses = (
        logits.scatter_(1, tokens, 0).scatter_add_(1, tokens, masses.to(logits.dtype)).gather(1, tokens)
    )
    return logits.scatter_(1, tokens, torch.logaddexp(own, scale + token_masses.log()))
