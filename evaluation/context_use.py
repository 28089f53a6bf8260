"""Perplexity after the true contexts and after shuffled ones."""

from typing import Any

import numpy as np

_ROUNDS = 1000


def context_use(
    nll: np.ndarray, shuffled_nll: np.ndarray, tokens: np.ndarray, dialogues: np.ndarray
) -> dict[str, Any]:
    """From each example's figures. The interval of the perplexities' ratio resamples whole dialogues."""
    groups = np.unique(dialogues, return_inverse=True)[1]
    gaps, counts = (np.bincount(groups, values) for values in (shuffled_nll - nll, tokens))
    draws = np.random.default_rng(0).integers(len(gaps), size=(_ROUNDS, len(gaps)))
    ratios = np.exp(gaps[draws].sum(axis=1) / counts[draws].sum(axis=1))

    def per_token(total: float) -> float:
        return round(float(np.exp(min(total / tokens.sum(), 700))), 4)

    return {
        "n": len(nll),
        "perplexity": per_token(nll.sum()),
        "shuffled_perplexity": per_token(shuffled_nll.sum()),
        "ratio": per_token(gaps.sum()),
        "ratio_interval": np.percentile(ratios, [2.5, 97.5]).round(4).tolist(),
    }
