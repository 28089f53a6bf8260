"""The likelihood of the test references under a model, with or without kNN, per token and per byte."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evaluation.metric import Metric, Replies
from evaluation.statistics.per_dialogue import Sums

# The cap on a reference's mean loss per token. It keeps perplexity finite when mixing with kNN gives a true
# token zero probability.
MAX_TOKEN_LOSS = -math.log(1e-30)


class Perplexity(Metric):
    title, heading, higher_is_better, value_range = "Perplexity", "perpl-\nexity", False, (1, math.inf)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.exp(super().score(totals))


class BitsPerByte(Metric):
    """The loss per UTF-8 byte of the references, which is comparable between lossless tokenizers."""

    title, heading, higher_is_better, value_range = "Bits/byte", "bits/\nbyte", False, (0, math.inf)


# These metrics are computed from a model's losses, by `likelihood_statistics`, and not from its replies.
LIKELIHOODS: dict[str, Metric] = {"perplexity": Perplexity(), "bits_per_byte": BitsPerByte()}


def likelihood_statistics(
    examples: Replies, losses: Sequence[Sequence[float]], is_lossless: bool
) -> dict[str, Sums]:
    """Return each metric's per-dialogue sums for one task. `losses` has each reference's (loss, tokens).

    `is_lossless` says whether the tokenizer's decoding restores the references' text.
    """
    counts = {"perplexity": losses}
    if is_lossless:  # a tokenizer that drops text, as with <unk>, would make bits per byte too low
        counts["bits_per_byte"] = [
            (loss / math.log(2), len(row.reference.encode(errors="surrogatepass")) if tokens else 0)
            for row, (loss, tokens) in zip(examples, losses, strict=True)
        ]
    return {
        name: Sums(examples.by_dialogue(np.array(rows, dtype=np.float64)), LIKELIHOODS[name].score)
        for name, rows in counts.items()
    }


def incomparable_likelihoods(runs: Sequence[Mapping[str, str | None]]) -> dict[str, str]:
    """Return the likelihood metrics that cannot be compared between these runs, each with the reason.

    Each run is a dict of three hashes. `tokens` hashes the references' token counts, `pieces` hashes the
    tokens themselves, and `scored` hashes which references were scored.
    """

    def differ(key: str) -> bool:
        return len({run.get(key) for run in runs} - {None}) > 1

    reasons = {}
    if differ("tokens") or differ("pieces"):
        reasons["perplexity"] = "Perplexity is left out, since the models predict different tokens."
    if differ("scored"):
        reasons["bits_per_byte"] = (
            "Bits/byte is left out, since the models' length limits exclude different references."
        )
    return reasons
