"""The base class of metrics. A subclass appears in tables and logs, and gets significance tests.

A system is a way of replying, such as a model, the model with kNN, or a baseline. A task is a pair of context
and response languages, such as `zh-en`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from evaluation.counts import ReplyCounts, count_replies
from evaluation.predictions import Prediction
from evaluation.protocols import scoring_language
from evaluation.statistics.per_dialogue import Means, Statistic, Sums, ratio
from evaluation.training_text import TrainingText
from retort_core.errors import UserError

RANGE_TOLERANCE = 1e-3  # how far a value may lie outside its range, to allow for float32 rounding

# Maps the id of each test dialogue that overlaps a learned metric's training data to its subset for that
# metric. A near copy is `leaked`. A paraphrase is `clean`, but not in the stricter subset `novel`.
Seen = Mapping[str, str]


class Replies(list[Prediction]):
    """A list of one system's replies to one task, which caches the counts that metrics share.

    Args:
        rows: The `Prediction`s in the list.
        training: The training split's text, if it is available.

    Attributes:
        language: The replies' language, such as "en".
    """

    def __init__(self, rows: Iterable[Prediction], training: TrainingText | None = None) -> None:
        super().__init__(rows)
        self.training = training

    @property
    def language(self) -> str:
        return self[0].language

    @cached_property
    def word_counts(self) -> ReplyCounts:
        language = scoring_language((row.reference for row in self), self.language)
        return count_replies([row.prediction for row in self], [row.references for row in self], language)

    @cached_property
    def dialogues(self) -> list[list[int]]:
        """The positions of each dialogue's replies, with the dialogues in order of first occurrence."""
        positions: dict[str, list[int]] = {}
        for position, row in enumerate(self):
            positions.setdefault(row.dialogue, []).append(position)
        return list(positions.values())

    def by_dialogue(self, counts: np.ndarray) -> np.ndarray:
        """Sum `counts` (replies, ...) by dialogue, into (dialogues, ...)."""
        starts = np.cumsum([0, *map(len, self.dialogues[:-1])])
        return np.add.reduceat(counts[np.concatenate(self.dialogues)], starts)


class Metric:
    """The base class of metrics.

    For a mean over replies, override `values`. For a corpus-level score, override `counts` and `score`.

    Attributes:
        title: The metric's name in tables. The default is its name in the config.
        higher_is_better: The metric's direction, or None for a descriptive metric such as length.
        value_range: The lowest and highest possible score. Confidence intervals stay within this range.
        tested: Whether the metric gets confidence intervals and significance tests.
        minor: Whether `retort compare` leaves the metric out when the terminal is narrow.
        costly: Whether validation skips the metric. Set this if each reply costs money to score.
        identity: A description of the metric's version. Two runs' scores are compared only if their
            identities are equal. With None, the metric's settings and weights must be equal instead.
    """

    title = ""
    higher_is_better: bool | None = True
    value_range: tuple[float, float] = (-math.inf, math.inf)
    tested = True
    minor = False
    costly = False
    identity: str | None = None

    # For a learned metric: the hash of the data that it was trained on, and the file that holds that data.
    judge_data: tuple[str, Path] | None = None
    seen_dialogues: Seen | None = None  # the run's test dialogues that overlap that data

    def applies(self, replies: Replies) -> bool:
        """Return whether the metric can score these replies, such as whether it supports their language.

        Args:
            replies: One system's replies to one task.

        Returns:
            False to leave the metric out of this task's scores.
        """
        return True

    def prepare(self, rows: Sequence[Prediction]) -> None:
        """Do any work that is more efficient for many systems and tasks at once.

        Args:
            rows: The replies that are about to be scored. Scoring must also work if this is not called.
        """

    def values(self, replies: Replies) -> Sequence[float | None]:
        """Score each reply separately.

        Args:
            replies: One system's replies to one task.

        Returns:
            A finite value or None for each reply, in order. The score is the mean of the values. Replies
            with None are left out of the mean, and a note says how many there were. Two systems are
            compared only on the examples on which both have a value. Their difference is not significant if
            the missing values could reverse it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define values, or counts and score.")

    def counts(self, replies: Replies) -> ArrayLike:
        """Return the counts from which `score` is computed.

        Args:
            replies: One system's replies to one task.

        Returns:
            An array of shape (replies, columns). `score` receives sums of its rows.
        """
        return [(0, 0) if value is None else (value, 1) for value in self.values(replies)]

    def score(self, totals: np.ndarray) -> np.ndarray:
        """Compute the score from summed counts.

        Args:
            totals: Summed counts of shape (..., columns). The leading axes hold bootstrap resamples.

        Returns:
            An array of shape (...), with a score for each row of `totals`.
        """
        return ratio(totals)

    def statistic(self, replies: Replies) -> Statistic:
        """Check the replies' counts, and sum them by dialogue."""
        counts = np.asarray(self.counts(replies), dtype=np.float64)
        if counts.ndim != 2 or len(counts) != len(replies) or not np.isfinite(counts).all():
            raise UserError(
                f"The metric {type(self).__name__} must return one finite value, or one row of finite "
                f"counts, for each of the {len(replies):,} {replies[0].task} replies."
            )
        if self.tested and self.averages_values:
            values = np.where(counts[:, 1] > 0, counts[:, 0], np.nan)
            if (outside := values[np.abs(values - values.clip(*self.value_range)) > RANGE_TOLERANCE]).size:
                raise UserError(
                    f"The metric {type(self).__name__} gave {outside[0]:g}, which is outside its "
                    f"value_range of {self.value_range}."
                )
            return Means.of([values[dialogue] for dialogue in replies.dialogues])
        return Sums(replies.by_dialogue(counts), self.score)

    @property
    def averages_values(self) -> bool:
        """Whether the score is the plain mean of `values`."""
        return all(
            getattr(type(self), name) is getattr(Metric, name) for name in ("counts", "score", "statistic")
        )

    @property
    def heading(self) -> str:
        """The title split over two lines, for tables in a terminal."""
        return self.title.replace("-", "\n")
