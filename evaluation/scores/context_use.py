"""Perplexity after the true contexts and after shuffled ones."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from evaluation.statistics.per_dialogue import Sums
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, Estimate, Variance


def context_use(
    nll: np.ndarray, shuffled_nll: np.ndarray, tokens: np.ndarray, dialogues: np.ndarray
) -> dict[str, Any]:
    """From each example's figures. The interval of the perplexities' ratio resamples whole dialogues."""
    groups = np.unique(dialogues, return_inverse=True)[1]
    gaps, counts = (np.bincount(groups, values) for values in (shuffled_nll - nll, tokens))
    log_ratio = Sums(np.stack([gaps, counts], axis=1), lambda totals: totals[..., 0] / totals[..., 1])
    interval = Estimate.of([log_ratio], len(gaps)).interval

    def per_token(total: float) -> float:
        return round(float(np.exp(min(total / tokens.sum(), 700))), 4)

    return {
        "n": len(nll),
        "dialogues": len(gaps),
        "perplexity": per_token(nll.sum()),
        "shuffled_perplexity": per_token(shuffled_nll.sum()),
        "ratio": per_token(gaps.sum()),
        "ratio_interval": np.exp(np.clip(interval, -9, 700)).round(4).tolist(),
    }


def log_ratio_over_seeds(seeds: Sequence[Mapping[str, Any]]) -> Difference | None:
    """Tests the ratio's mean log against 0, from each seed's `context_use`. Too few dialogues give None."""
    dialogues = min(own.get("dialogues", own["n"]) for own in seeds)
    if dialogues < FEWEST_DIALOGUES:
        return None
    logs = [math.log(own["ratio"]) for own in seeds]
    # The seeds share their dialogues, so averaging them cannot be counted on to narrow this interval.
    margin = fmean(math.log(high / low) / 2 for low, high in (own["ratio_interval"] for own in seeds))
    variances = [Variance((margin / stdtrit(dialogues - 1, 1 - SIGNIFICANT / 2)) ** 2, dialogues - 1)]
    if of_method := len(seeds) > 1:
        variances.append(Variance.of_mean(logs))
    return Difference.tested(fmean(logs), variances, of_method)
