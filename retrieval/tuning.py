"""The data for tuning a mixer: validation tokens and their neighbours, which are retrieved only once.

A mixer combines the model's next-token distribution with the retrieved neighbours.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from retrieval.neighbours import Neighbours

# This floor keeps perplexity finite at a kNN weight of 1, where a true token that is not among the neighbours
# has zero probability.
LEAST_PROBABILITY = 1e-30


@dataclass
class ValidationTokens:
    """The tokens of the validation responses, on the CPU. `len()` gives their number.

    Attributes:
        neighbours: Each token's neighbours.
        targets: (tokens,), the true ids.
        log_probabilities: (tokens,), the log-probabilities of the true ids under the model alone.
        logits_of: Recomputes the logits for a slice of the tokens, since all logits would not fit in memory.
    """

    neighbours: Neighbours
    targets: Tensor
    log_probabilities: Tensor
    logits_of: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return len(self.targets)

    def batches(self, size: int = 512) -> Iterator[tuple[Tensor, Neighbours, Tensor]]:
        """Iterate over the tokens in batches, with the model's logits.

        Args:
            size: The maximum number of tokens in a batch.

        Yields:
            The logits (rows, vocabulary), the neighbours and the true ids (rows,), on the run's device.
        """
        for start in range(0, len(self), size):
            logits = self.logits_of(rows := slice(start, start + size))
            yield logits, self.neighbours[rows].to(logits.device), self.targets[rows].to(logits.device)

    @torch.no_grad()
    def perplexity(self, mix: Callable[[Tensor, Neighbours], Tensor]) -> float:
        """Measure the perplexity of a mixing function.

        Args:
            mix: A function with the signature of `Mixer.mix`.

        Returns:
            The perplexity of the true ids under the mixture.
        """
        losses = [
            cross_entropy(mix(logits, neighbours), targets, reduction="none").cpu()
            for logits, neighbours, targets in self.batches()
        ]
        return _perplexity(torch.cat(losses))

    def model_perplexity(self) -> float:
        """Return the perplexity of the true ids under the model alone."""
        return _perplexity(-self.log_probabilities)


def _perplexity(losses: Tensor) -> float:
    return float(losses.clamp(max=-math.log(LEAST_PROBABILITY)).double().mean().exp())
