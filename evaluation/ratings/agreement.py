"""How well metrics follow people's ratings of single replies, and how well the people follow each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from evaluation.statistics.per_dialogue import Sums
from evaluation.statistics.significance import FEWEST_DIALOGUES
from retort_core.text import letter_tokens

RATERS = "raters"
_ROUNDS = 1000


@dataclass(frozen=True)
class Rated:
    task: str
    context: list[str]
    reply: str
    references: list[str]
    ratings: list[float]  # each rater's, or only their mean
    messages: list[dict[str, str]] = field(default_factory=list)  # the context with its roles, if known


class Correlation(NamedTuple):
    """Spearman's, with a 95% interval. None where a side never varies, or the contexts are too few."""

    spearman: float | None
    low: float | None
    high: float | None
    n: int  # replies


class _NoReference(Exception):
    pass


class _WithoutReference(Prediction):
    """It tells the metrics that read a reference from those that do not, a user's too."""

    def __getattribute__(self, name: str) -> Any:
        if name == "reference":
            raise _NoReference
        return super().__getattribute__(name)


def predictions(rated: Sequence[Rated]) -> list[Prediction]:
    """Make each reply a dialogue of its own, so that a metric counts it alone."""
    return [
        (Prediction if one.references else _WithoutReference)(
            f"{number}:{len(one.context)}",
            one.task,
            one.context,
            "".join(one.references[:1]),
            one.reply,
            leaked=False,
            other_references=one.references[1:],
            messages=one.messages,
        )
        for number, one in enumerate(rated)
    ]


def agreement(rated: Sequence[Rated], metrics: Mapping[str, Metric]) -> dict[str, Correlation]:
    """For replies to one task. A metric counts on the replies that it can score."""
    rows, means = predictions(rated), np.array([fmean(one.ratings) for one in rated])
    numbers: dict[tuple[str, ...], int] = {}
    contexts = np.array([numbers.setdefault(context_words(one.context), len(numbers)) for one in rated])
    found = {}
    for name, metric in metrics.items():
        places = np.arange(len(rows))
        try:
            values = _values(metric, rows)
        except _NoReference:
            places = np.flatnonzero([bool(one.references) for one in rated])
            values = _values(metric, [rows[place] for place in places]) if len(places) else None
        if values is not None:
            is_scored = np.isfinite(values)
            found[name] = correlation(
                values[is_scored], means[places[is_scored]], contexts[places[is_scored]]
            )
    pairs = [
        (rating, (sum(one.ratings) - rating) / (len(one.ratings) - 1), context)
        for one, context in zip(rated, contexts, strict=True)
        for rating in one.ratings
        if len(one.ratings) > 1
    ]
    if pairs:
        shared = sum(len(one.ratings) > 1 for one in rated)
        found[RATERS] = correlation(*np.array(pairs).T)._replace(n=shared)
    return found


def context_words(context: Sequence[str]) -> tuple[str, ...]:
    """Identify a context, which may have been pasted with other spacing, case or quotation marks."""
    return tuple(" ".join(letter_tokens(turn)) or turn for turn in context)


def _values(metric: Metric, rows: Sequence[Prediction]) -> np.ndarray | None:
    """None for a metric of other languages, or of a whole corpus only, as Distinct is."""
    replies = Replies(rows)
    if not metric.applies(replies) or not isinstance(sums := metric.statistic(replies), Sums):
        return None
    return np.array([sums.formula(counts) for counts in sums.counts], dtype=np.float64)


def correlation(first: np.ndarray, second: np.ndarray, contexts: np.ndarray) -> Correlation:
    """The interval resamples whole contexts, since replies to one context are rated alike."""
    # Sums in another order differ in their last digits, which must not break a tie.
    pairs = np.array([[float(f"{value:.12g}") for value in side] for side in (first, second)])
    spearman = _spearman(pairs)
    groups = [np.flatnonzero(contexts == context) for context in np.unique(contexts)]
    if spearman is None or len(groups) < FEWEST_DIALOGUES:
        return Correlation(spearman, None, None, len(first))
    draws = np.random.default_rng(0).integers(len(groups), size=(_ROUNDS, len(groups)))
    resampled = (_spearman(pairs[:, np.concatenate([groups[group] for group in draw])]) for draw in draws)
    low, high = np.percentile([value for value in resampled if value is not None], [2.5, 97.5])
    return Correlation(spearman, float(low), float(high), len(first))


def _spearman(pairs: np.ndarray) -> float | None:
    if not pairs.size or not np.ptp(pairs, axis=1).all():
        return None
    return float(np.corrcoef(rankdata(pairs, axis=1))[0, 1])
