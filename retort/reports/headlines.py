"""The choice of the subsets and metrics that a comparison's findings, summary and slices are about."""

from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from retort.reports.comparison import Comparison

# F1-gain is the word overlap with the reference, minus the overlap with other dialogues' references.
RELEVANCE = "f1_gain"  # not BLEU or F1, which can rank a constant reply above human replies


def judged_subsets(comparison: Comparison) -> list[str]:
    """Return the subsets that get findings. Leaked examples are added to reveal memorisation."""
    if not comparison.is_testable(comparison.main_subset):
        return []
    if comparison.named_subset is None and comparison.is_testable("leaked"):
        return [comparison.main_subset, "leaked"]
    return [comparison.main_subset]


def shown_subsets(comparison: Comparison) -> list[str]:
    """Return the subsets that get findings or, if there are none, the narrowest subset with examples."""
    nonempty = (name for name in (comparison.main_subset, "clean", "leaked") if name in comparison.sizes)
    return judged_subsets(comparison) or [next(nonempty)]


def headline_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics that get findings: F1-gain, and optional metrics with `higher_is_better` set."""
    added = [
        name
        for name, metric in comparison.metrics.items()
        if name not in (*METRICS, *LIKELIHOODS) and metric.higher_is_better is not None
    ]
    return added if comparison.setup else [RELEVANCE, *added]


def chosen_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics for slices and sorted examples: the user's choice, or else the headline metrics."""
    named = [name for name in comparison.named_metrics if name in comparison.metrics]
    return named or headline_metrics(comparison)
