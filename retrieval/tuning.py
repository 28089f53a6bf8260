"""Validation tokens whose neighbours were searched once, for a mixer to tune itself on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from retrieval.mixing import Mixer, mixed, placed
from retrieval.neighbours import Neighbours

TUNING_FILE = "tuning.json"
TUNING_FORMAT = 1
# It keeps a perplexity finite at weight 1, where most true tokens have no probability.
LEAST_PROBABILITY = 1e-30

_FIGURES = ("format", "subset", "tokens", "model_perplexity", "perplexity")


@dataclass
class ValidationTokens:
    """The tokens of held-out responses, on the CPU. It has a length.

    Attributes:
        neighbours: Each token's.
        targets: (tokens,), the true ids.
        log_probabilities: (tokens,), of the true ids under the model alone.
    """

    neighbours: Neighbours
    targets: Tensor
    log_probabilities: Tensor
    logits_of: Callable[[slice], Tensor]  # worked out anew, since they would not fit in memory

    def __len__(self) -> int:
        return len(self.targets)

    def batches(self, size: int = 512) -> Iterator[tuple[Tensor, Neighbours, Tensor]]:
        """Go through the tokens with the model's logits.

        Args:
            size: The most tokens in a batch.

        Yields:
            The logits (rows, vocabulary), the neighbours and the true ids (rows,), on the run's device.
        """
        for start in range(0, len(self), size):
            logits = self.logits_of(rows := slice(start, start + size))
            yield logits, self.neighbours[rows].to(logits.device), self.targets[rows].to(logits.device)

    @torch.no_grad()
    def perplexity(self, mix: Callable[[Tensor, Neighbours], Tensor]) -> float:
        """Measure a way of mixing.

        Args:
            mix: As `Mixer.mix`.

        Returns:
            The perplexity of the true ids under it.
        """
        losses = [
            cross_entropy(mix(logits, neighbours), targets, reduction="none").cpu()
            for logits, neighbours, targets in self.batches()
        ]
        return _perplexity(torch.cat(losses))


def _perplexity(losses: Tensor) -> float:
    return float(losses.clamp(max=-math.log(LEAST_PROBABILITY)).double().mean().exp())


def tune_mixer(mixer: Mixer, validation: ValidationTokens, folder: Path, subset: str) -> dict[str, Any]:
    """What the mixer chooses goes beside the store, with the figures behind it."""
    rule = f"{type(mixer).__name__}.tune must give a dict that JSON can hold"
    tuned, path = mixer.tune(validation), folder / TUNING_FILE
    if not isinstance(tuned, dict) or tuned.keys() & _FIGURES:
        raise UserError(f"{rule}, with none of the keys {', '.join(_FIGURES)}.")
    try:
        write_json(path, {"format": TUNING_FORMAT, "subset": None, **tuned})
    except (TypeError, ValueError) as error:
        raise UserError(f"{rule}: {error}.") from error
    mixer.load(tuning := read_json(path))
    if len(validation):

        def mix(logits: Tensor, neighbours: Neighbours) -> Tensor:
            return mixed(placed(mixer, logits.device), logits, neighbours.nearest(mixer.k))

        tuning |= {"subset": subset, "tokens": len(validation), "perplexity": validation.perplexity(mix)}
        tuning["model_perplexity"] = _perplexity(-validation.log_probabilities)
        if math.isnan(tuning["perplexity"]):
            raise UserError(f"{type(mixer).__name__}.mix gives NaN on the validation tokens.")
        write_json(path, tuning)
    return tuning
