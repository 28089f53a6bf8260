"""The likelihood of the test references under a system, per token and per byte."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evaluation.metric import Metric, Replies
from retort_core.errors import UserError

# Of a token, on average over a reference. It keeps a mixer that rules out a true token finite.
MOST_LOSS = -math.log(1e-30)


class Likelihood(Metric):
    """`losses` has, by task, each example's negative log-likelihood and its number of tokens."""

    higher_is_better = False

    def __init__(self, losses: Mapping[str, Sequence[Sequence[float]]]) -> None:
        self.losses = losses

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.losses

    def counts(self, replies: Replies) -> Sequence[Sequence[float]]:
        if len(losses := self.losses[replies[0].task]) != len(replies):
            raise UserError(f"The run is damaged: it lacks a perplexity for each {replies[0].task} example.")
        return losses


class Perplexity(Likelihood):
    title, heading, value_range = "Perplexity", "perpl-\nexity", (1, math.inf)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.exp(super().score(totals))


class BitsPerByte(Likelihood):
    """The loss per UTF-8 byte of the references, which is comparable between lossless tokenizers."""

    title, heading, value_range = "Bits/byte", "bits/\nbyte", (0, math.inf)

    def counts(self, replies: Replies) -> list[tuple[float, int]]:
        return [
            (loss / math.log(2), len(row.reference.encode(errors="surrogatepass")) if tokens else 0)
            for row, (loss, tokens) in zip(replies, super().counts(replies), strict=True)
        ]


LIKELIHOODS: dict[str, type[Likelihood]] = {"perplexity": Perplexity, "bits_per_byte": BitsPerByte}
