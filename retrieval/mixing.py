"""What a mixer is, and kNN-Chat's two equations: the neighbours' distribution, and its mixture."""

from typing import Any

import torch
from torch import Tensor, nn

from retort_core.errors import UserError
from retrieval.neighbours import Neighbours
from retrieval.tuning import ValidationTokens

# The model's share is never below e^-500 of the whole. That is zero in float32, yet it leaves a ranking to
# fall back on when every neighbour's token is banned.
_LEAST_LOG_SHARE = -500.0


class Mixer:
    """Joins the model's prediction with its neighbours'. Subclass it and define `mix`.

    Each response language gets a mixer of its own. Its constructor may take `options`. Any `nn.Module`
    among its attributes goes to the run's device.

    Attributes:
        k: How many neighbours it gets. `knn.k` takes its place.
        tuned: What `tune` gave.
    """

    k = 16
    tuned: dict[str, Any]

    def mix(self, logits: Tensor, neighbours: Neighbours) -> Tensor:
        """Mix one step of several replies.

        Args:
            logits: (rows, vocabulary), the model's, in float32. They may be overwritten.
            neighbours: Each row's `k` nearest keys.

        Returns:
            (rows, vocabulary), the mixture's logits. They need not be normalised.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mix.")

    def tune(self, validation: ValidationTokens) -> dict[str, Any]:
        """Choose values on validation data. It is called only if a subclass defines it.

        Args:
            validation: Held-out tokens with their `k` neighbours. If it is empty, give fixed values.

        Returns:
            A dict that JSON can hold, which `load` gets before any mixing. Nothing else is kept, so it
            must hold any weights that were learnt.
        """
        raise NotImplementedError

    def load(self, tuned: dict[str, Any]) -> None:
        """Take what `tune` gave, and perhaps lower `k`.

        Args:
            tuned: That dict, with the figures of the tuning beside its own keys.
        """
        self.tuned = tuned

    def describe(self) -> str:
        """A few words for the log, on what was tuned."""
        return type(self).__name__

    def shares(self, neighbours: Neighbours) -> Tensor:
        """Say how much each neighbour counts, for `/why` and the report. By default they count alike.

        Args:
            neighbours: As `mix` gets them.

        Returns:
            (rows, k), on any scale.
        """
        return neighbours.distances.isfinite().float()

    @property
    def needs_tuning(self) -> bool:
        return type(self).tune is not Mixer.tune

    @property
    def is_idle(self) -> bool:
        """Whether it would change nothing, which spares the search."""
        return False


def placed(mixer: Mixer, device: torch.device) -> Mixer:
    """Move the mixer's networks to the device, and return the mixer."""
    for part in (mixer, *vars(mixer).values()):
        if isinstance(part, nn.Module):
            part.to(device).eval()
    return mixer


def mixed(mixer: Mixer, logits: Tensor, neighbours: Neighbours) -> Tensor:
    result = mixer.mix(logits, neighbours)
    if not isinstance(result, Tensor) or result.shape != logits.shape:
        raise UserError(f"{type(mixer).__name__}.mix must give a tensor of its logits' shape.")
    return result


def neighbour_probabilities(distances: Tensor, temperature: float | Tensor) -> Tensor:
    """softmax(-d / T) over each row's neighbours; zero for those that are missing."""
    # Dividing the gaps, not the distances, keeps float32 exact enough at low temperatures.
    return torch.softmax((distances[..., :1] - distances) / temperature, dim=-1).nan_to_num(0.0)


def interpolate(
    logits: Tensor, neighbours: Neighbours, weight: float | Tensor, temperature: float | Tensor
) -> Tensor:
    """Give the logits of `weight * p_knn + (1 - weight) * p_model`.

    Args:
        logits: (rows, vocabulary), the model's. They are overwritten.
        neighbours: Each row's. A row that has none keeps the model's distribution.
        weight: From 0 to 1: one number, or (rows, 1).
        temperature: Divides the distances: one number, or (rows, 1).

    Returns:
        (rows, vocabulary).
    """
    masses = weight * neighbour_probabilities(neighbours.distances, temperature)
    model_share = torch.where(neighbours.distances[:, :1].isfinite(), 1 - weight, 1.0)
    return with_masses(logits, neighbours.tokens, masses, model_share)


def with_masses(logits: Tensor, tokens: Tensor, masses: Tensor, model_share: Tensor) -> Tensor:
    """The mixture in which `tokens` (rows, k) get `masses`, and the model the rest (rows, 1), in place.

    Only those tokens' entries change, so the cost is one log-sum-exp per row.
    """
    if any(part.requires_grad for part in (logits, masses, model_share)):  # a mixer is learning
        mixture = (model_share * logits.softmax(dim=1)).scatter_add(1, tokens, masses.to(logits.dtype))
        return mixture.clamp(min=torch.finfo(mixture.dtype).tiny).log()
    scale = logits.logsumexp(dim=1, keepdim=True) - model_share.log().clamp(min=_LEAST_LOG_SHARE)
    model_logits = logits.gather(1, tokens)
    # The entries that are about to be replaced serve to add up each token's neighbours.
    token_masses = (
        logits.scatter_(1, tokens, 0).scatter_add_(1, tokens, masses.to(logits.dtype)).gather(1, tokens)
    )
    return logits.scatter_(1, tokens, torch.logaddexp(model_logits, scale + token_masses.log()))
