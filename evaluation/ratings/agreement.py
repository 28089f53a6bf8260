"""The correlation of metrics with human ratings of single replies, and of the raters with each other."""

from collections.abc import Iterable, Mapping, Sequence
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

RATERS = "raters"  # the name under which `agreement` returns the raters' correlation with each other
_ROUNDS = 1000  # bootstrap rounds


@dataclass(frozen=True)
class Rated:
    """One reply with its human ratings."""

    task: str  # the languages of the context and the reply, such as `zh-en`
    context: list[str]
    reply: str
    references: list[str]
    ratings: list[float]  # each rater's rating, or only the mean
    messages: list[dict[str, str]] = field(default_factory=list)  # the context with its roles, if known


class Correlation(NamedTuple):
    """Spearman's correlation with its 95% confidence interval.

    All three values are None if either variable is constant. The interval is also None if there are fewer
    than `FEWEST_DIALOGUES` contexts, conversations or systems to resample.
    """

    spearman: float | None
    low: float | None
    high: float | None
    n: int  # the number of replies, conversations or systems that are correlated


class _NoReference(Exception):
    pass


class _WithoutReference(Prediction):
    """A prediction without a reference. Reading `reference` raises, which shows that a metric needs it."""

    def __getattribute__(self, name: str) -> Any:
        if name == "reference":
            raise _NoReference
        return super().__getattribute__(name)


def predictions(rated: Sequence[Rated]) -> list[Prediction]:
    """Return the replies as predictions. Each is a separate dialogue, so that it is scored separately."""
    return [
        (Prediction if item.references else _WithoutReference)(
            f"{number}:{len(item.context)}",
            item.task,
            item.context,
            "".join(item.references[:1]),
            item.reply,
            leaked=False,
            other_references=item.references[1:],
            messages=item.messages,
        )
        for number, item in enumerate(rated)
    ]


def agreement(rated: Sequence[Rated], metrics: Mapping[str, Metric]) -> dict[str, Correlation]:
    """Correlate each metric's scores with the replies' mean ratings.

    `rated` holds one task's replies. Each metric uses only the replies that it can score.
    The entry `RATERS` correlates each rating with the mean of the other ratings of the same reply.
    """
    rows, means = predictions(rated), np.array([fmean(item.ratings) for item in rated])
    contexts = context_ids(item.context for item in rated)
    correlations = {}
    for name, metric in metrics.items():
        if (values := reply_scores(metric, rows)) is not None:
            is_scored = np.isfinite(values)
            correlations[name] = correlation(values[is_scored], means[is_scored], contexts[is_scored])
    return correlations | rater_agreement([item.ratings for item in rated], contexts)


def rater_agreement(ratings: Sequence[Sequence[float]], contexts: np.ndarray) -> dict[str, Correlation]:
    """Correlate each rating with the mean of the same item's other ratings, under the key `RATERS`.

    `ratings` and `contexts` have an entry for each item. The result is empty if no item has two ratings.
    """
    pairs = [
        (rating, (sum(of_item) - rating) / (len(of_item) - 1), context)
        for of_item, context in zip(ratings, contexts, strict=True)
        for rating in of_item
        if len(of_item) > 1
    ]
    if not pairs:
        return {}
    with_several_raters = sum(len(of_item) > 1 for of_item in ratings)
    return {RATERS: correlation(*np.array(pairs).T)._replace(n=with_several_raters)}


def context_ids(contexts: Iterable[Sequence[str]]) -> np.ndarray:
    """Number the contexts. Contexts with the same words get the same number."""
    ids: dict[tuple[str, ...], int] = {}
    return np.array([ids.setdefault(context_words(context), len(ids)) for context in contexts])


def context_words(context: Sequence[str]) -> tuple[str, ...]:
    """Normalise a context, so that contexts that differ only in spacing, case and punctuation are equal."""
    return tuple(" ".join(letter_tokens(turn)) or turn for turn in context)


def reply_scores(metric: Metric, rows: Sequence[Prediction]) -> np.ndarray | None:
    """Score each of the `rows` that `predictions` returned.

    A reply gets NaN if the metric leaves it ungraded, or needs a reference that the reply lacks.
    Return None if the metric applies to none of the replies, or is corpus-level, like Distinct.
    """
    try:
        return _scores_of_all(metric, rows)
    except _NoReference:
        indices = [index for index, row in enumerate(rows) if not isinstance(row, _WithoutReference)]
    if not indices or (values := _scores_of_all(metric, [rows[index] for index in indices])) is None:
        return None
    scores = np.full(len(rows), np.nan)
    scores[indices] = values
    return scores


def _scores_of_all(metric: Metric, rows: Sequence[Prediction]) -> np.ndarray | None:
    replies = Replies(rows)
    if not metric.applies(replies) or not isinstance(sums := metric.statistic(replies), Sums):
        return None
    return np.array([sums.formula(counts) for counts in sums.counts], dtype=np.float64)


def correlation(first: np.ndarray, second: np.ndarray, contexts: np.ndarray) -> Correlation:
    """Return Spearman's correlation, with a bootstrap confidence interval.

    The bootstrap resamples whole contexts, since replies to the same context get similar ratings.
    `contexts` holds the id of each reply's context.
    """
    # Round, so that floating-point error does not break ties.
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
