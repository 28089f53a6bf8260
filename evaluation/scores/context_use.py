"""A test of whether a model uses its context: perplexity with true and with shuffled contexts."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from evaluation.statistics.per_dialogue import Sums
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, Estimate, Variance

# With thousands of tokens, even a rise in perplexity from 50.1 to 50.3 is significant. A model makes little
# use of its context unless shuffling multiplies its perplexity by at least this much.
SUBSTANTIAL_RATIO = 1.05


def context_use(
    nll: np.ndarray, shuffled_nll: np.ndarray, tokens: np.ndarray, dialogues: np.ndarray
) -> dict[str, Any]:
    """Return both perplexities and their ratio, from each example's negative log-likelihoods.

    The ratio is the perplexity with shuffled contexts divided by that with true contexts. Its confidence
    interval comes from a bootstrap over whole dialogues. `tokens` and `dialogues` hold each example's number
    of tokens and its dialogue.
    """
    groups = np.unique(dialogues, return_inverse=True)[1]
    nll_increases, token_counts = (np.bincount(groups, values) for values in (shuffled_nll - nll, tokens))
    log_ratio = Sums(
        np.stack([nll_increases, token_counts], axis=1), lambda totals: totals[..., 0] / totals[..., 1]
    )
    interval = Estimate.of([log_ratio], len(nll_increases)).interval

    def exp_per_token(total: float) -> float:
        return round(float(np.exp(min(total / tokens.sum(), 700))), 4)  # the cap prevents overflow

    return {
        "n": len(nll),
        "dialogues": len(nll_increases),
        "perplexity": exp_per_token(nll.sum()),
        "shuffled_perplexity": exp_per_token(shuffled_nll.sum()),
        "ratio": exp_per_token(nll_increases.sum()),
        "ratio_interval": np.exp(np.clip(interval, -9, 700)).round(4).tolist(),
    }


def log_ratio_over_seeds(seeds: Sequence[Mapping[str, Any]]) -> Difference | None:
    """Test whether the mean log ratio differs from 0, given each seed's result from `context_use`.

    Return None if there are too few dialogues.
    """
    dialogues = min(result.get("dialogues", result["n"]) for result in seeds)
    if dialogues < FEWEST_DIALOGUES:
        return None
    logs = [math.log(result["ratio"]) for result in seeds]
    # The intervals' mean half-width gives the variance from the choice of test dialogues. All seeds use the
    # same dialogues, so that variance is not divided by the number of seeds.
    margin = fmean(math.log(high / low) / 2 for low, high in (result["ratio_interval"] for result in seeds))
    variances = [Variance((margin / stdtrit(dialogues - 1, 1 - SIGNIFICANT / 2)) ** 2, dialogues - 1)]
    if has_several_seeds := len(seeds) > 1:
        variances.append(Variance.of_mean(logs))
    return Difference.tested(fmean(logs), variances, has_several_seeds)
