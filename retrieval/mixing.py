"""The Mixer interface, the kNN distribution, and its interpolation with the model's, as in kNN-Chat."""

from typing import Any

import torch
from torch import Tensor, nn

from retort_core.errors import UserError
from retrieval.neighbours import Neighbours
from retrieval.tuning import ValidationTokens

# The model's weight in the mixture is never below e^-500. That is zero probability in float32, but unlike
# a weight of 0, it keeps the model's ranking of tokens in the logits. Decoding falls back on that ranking if
# all of the neighbours' tokens are banned.
_MIN_LOG_SHARE = -500.0


class Mixer:
    """The base class of mixers, which combine the model's prediction with the retrieved neighbours.

    A subclass defines `mix`, and its constructor may take `options`. Each response language gets a separate
    mixer. Attributes that are `nn.Module`s are moved to the run's device.

    Attributes:
        k: The number of neighbours that `mix` receives. `knn.k` overrides it.
        tuned: The result of `tune`.
    """

    k = 16
    tuned: dict[str, Any]

    def mix(self, logits: Tensor, neighbours: Neighbours) -> Tensor:
        """Mix the model's logits with the neighbours, for one decoding step of several replies.

        Args:
            logits: (rows, vocabulary), the model's logits in float32. They may be overwritten.
            neighbours: Each row's `k` nearest keys.

        Returns:
            (rows, vocabulary), the mixture's logits. They need not be normalised.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mix.")

    def tune(self, validation: ValidationTokens) -> dict[str, Any]:
        """Choose hyperparameters on validation data. Retort calls this only if a subclass defines it.

        Args:
            validation: Validation tokens with their `k` neighbours. If it is empty, return fixed values.

        Returns:
            A JSON-serialisable dict, which is passed to `load` before any mixing. Nothing else is saved, so
            the dict must include any learned weights.
        """
        raise NotImplementedError

    def load(self, tuned: dict[str, Any]) -> None:
        """Load the result of `tune`. A subclass may also lower `k` here.

        Args:
            tuned: The dict that `tune` returned, with the validation scores added as extra keys.
        """
        self.tuned = tuned

    def describe(self) -> str:
        """Describe the tuned values in a few words, for the log."""
        return type(self).__name__

    def shares(self, neighbours: Neighbours) -> Tensor:
        """Return each neighbour's weight in the mixture. By default, the weights are equal.

        The weights are for display only, in a run's report and in the `/why` command of `retort chat`.

        Args:
            neighbours: The same neighbours that `mix` receives.

        Returns:
            (rows, k), on any scale.
        """
        return neighbours.distances.isfinite().float()

    @property
    def needs_tuning(self) -> bool:
        return type(self).tune is not Mixer.tune

    @property
    def is_idle(self) -> bool:
        """Whether mixing would leave the logits unchanged, so that the search can be skipped."""
        return False


def placed(mixer: Mixer, device: torch.device) -> Mixer:
    """Move the mixer's networks to the device, and return the mixer."""
    for part in (mixer, *vars(mixer).values()):
        if isinstance(part, nn.Module):
            part.to(device).eval()
    return mixer


def mixed(mixer: Mixer, logits: Tensor, neighbours: Neighbours) -> Tensor:
    """Call `mixer.mix`, and check the shape of its result."""
    result = mixer.mix(logits, neighbours)
    if not isinstance(result, Tensor) or result.shape != logits.shape:
        raise UserError(f"{type(mixer).__name__}.mix must return a tensor with the same shape as its logits.")
    return result


def neighbour_probabilities(distances: Tensor, temperature: float | Tensor) -> Tensor:
    """Return softmax(-distance / temperature) over each row's neighbours. A missing neighbour gets 0."""
    # Subtract the nearest distance first, which keeps float32 accurate at low temperatures.
    return torch.softmax((distances[..., :1] - distances) / temperature, dim=-1).nan_to_num(0.0)


def interpolate(
    logits: Tensor, neighbours: Neighbours, weight: float | Tensor, temperature: float | Tensor
) -> Tensor:
    """Return the logits of `weight * p_knn + (1 - weight) * p_model`.

    Args:
        logits: (rows, vocabulary), the model's logits. They are overwritten.
        neighbours: Each row's neighbours. A row without neighbours keeps the model's distribution.
        weight: The kNN weight, from 0 to 1. A number, or a tensor (rows, 1).
        temperature: The divisor of the distances. A number, or a tensor (rows, 1).

    Returns:
        (rows, vocabulary).
    """
    masses = weight * neighbour_probabilities(neighbours.distances, temperature)
    model_share = torch.where(neighbours.distances[:, :1].isfinite(), 1 - weight, 1.0)
    return with_masses(logits, neighbours.tokens, masses, model_share)


def with_masses(logits: Tensor, tokens: Tensor, masses: Tensor, model_share: Tensor) -> Tensor:
    """Return the logits of a mixture that gives `masses` to `tokens` (rows, k), and the rest to the model.

    `model_share` is (rows, 1). `logits` is modified in place, and only at `tokens`, so the cost is one
    log-sum-exp per row.
    """
    if any(part.requires_grad for part in (logits, masses, model_share)):  # a mixer is being trained
        mixture = (model_share * logits.softmax(dim=1)).scatter_add(1, tokens, masses.to(logits.dtype))
        return mixture.clamp(min=torch.finfo(mixture.dtype).tiny).log()
    scale = logits.logsumexp(dim=1, keepdim=True) - model_share.log().clamp(min=_MIN_LOG_SHARE)
    model_logits = logits.gather(1, tokens)
    # Sum the masses of neighbours that have the same token. The logits at `tokens` serve as scratch space.
    token_masses = (
        logits.scatter_(1, tokens, 0).scatter_add_(1, tokens, masses.to(logits.dtype)).gather(1, tokens)
    )
    return logits.scatter_(1, tokens, torch.logaddexp(model_logits, scale + token_masses.log()))
