"""The perplexity of the test references under a system, which only that system can work out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evaluation.metric import Metric, Replies
from retort_core.errors import UserError

# Of a token, on average over a reference. It keeps a mixer that rules out a true token finite.
MOST_LOSS = -math.log(1e-30)


class Perplexity(Metric):
    """`losses` has, by task, each example's negative log-likelihood and its number of tokens."""

    title, heading, higher_is_better = "Perplexity", "perpl-\nexity", False

    def __init__(self, losses: Mapping[str, Sequence[Sequence[float]]]) -> None:
        self.losses = losses

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.losses

    def counts(self, replies: Replies) -> Sequence[Sequence[float]]:
        if len(losses := self.losses[replies[0].task]) != len(replies):
            raise UserError(f"The run is damaged: it lacks a perplexity for each {replies[0].task} example.")
        return losses

    def score(self, totals: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # if every reference was too long, there is no score
            return np.exp(totals[..., 0] / totals[..., 1])
