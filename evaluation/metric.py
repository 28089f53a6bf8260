"""What a metric must say about itself to get tables, intervals, paired tests and a place in the logs."""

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

_ROUNDING = 1e-3  # by which a value may exceed its range, as in float32

# The test dialogues that a learned metric's training data gives away, each as `leaked` or as `clean`.
Seen = Mapping[str, str]


class Replies(list[Prediction]):
    """One system's replies to one task, with what several metrics would each work out.

    Args:
        rows: The `Prediction`s, of which this is a list.
        training: The training split's text, where it is at hand.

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
        """The positions of each dialogue's replies. Dialogues keep the order in which they first occur."""
        positions: dict[str, list[int]] = {}
        for position, row in enumerate(self):
            positions.setdefault(row.dialogue, []).append(position)
        return list(positions.values())

    def by_dialogue(self, counts: np.ndarray) -> np.ndarray:
        """Sum `counts` (replies, ...) by dialogue, into (dialogues, ...)."""
        starts = np.cumsum([0, *map(len, self.dialogues[:-1])])
        return np.add.reduceat(counts[np.concatenate(self.dialogues)], starts)


class Metric:
    """Override `values` for a mean over replies, or `counts` and `score` for a figure of the whole corpus.

    Attributes:
        title: For tables. The default is the metric's name in the config.
        higher_is_better: None for a figure that only describes.
        value_range: The lowest and highest possible score. Confidence intervals stay within it.
        tested: Whether it gets intervals and paired tests.
        minor: Whether narrow comparisons leave it out.
        costly: Whether validation leaves it out, as it should a metric that is paid for by the reply.
        identity: Runs compare only if it is equal. None stands for the metric's settings and weights.
    """

    title = ""
    higher_is_better: bool | None = True
    value_range: tuple[float, float] = (-math.inf, math.inf)
    tested = True
    minor = False
    costly = False
    identity: str | None = None

    judge_data: tuple[str, Path] | None = None  # a learned metric's training split: its hash and corpus file
    seen_dialogues: Seen | None = None  # the run's test dialogues that this training split gives away

    def applies(self, replies: Replies) -> bool:
        """Say whether these replies get a score, for instance in their language.

        Args:
            replies: One system's replies to one task.

        Returns:
            False to leave the metric out of this task's scores.
        """
        return True

    def prepare(self, rows: Sequence[Prediction]) -> None:
        """Do at once any work that is better done for many systems and tasks together.

        Args:
            rows: Replies that are about to be scored. Others may be scored without this call.
        """

    def values(self, replies: Replies) -> Sequence[float | None]:
        """Score each reply by itself.

        Args:
            replies: One system's replies to one task.

        Returns:
            A finite value for each reply, in their order. The score is the mean. A reply whose value is
            None is left out of it, and a note counts those. A gap between two systems uses the examples
            on which both have a value, and is not significant if the missing values could reverse it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define values, or counts and score.")

    def counts(self, replies: Replies) -> ArrayLike:
        """Count what `score` needs.

        Args:
            replies: One system's replies to one task.

        Returns:
            (replies, columns). The rows of the replies that are scored together are summed.
        """
        return [(0, 0) if value is None else (value, 1) for value in self.values(replies)]

    def score(self, totals: np.ndarray) -> np.ndarray:
        """Work out the score from summed counts.

        Args:
            totals: (..., columns). The leading axes hold resamples of the dialogues.

        Returns:
            (...), a score for each row of totals.
        """
        return ratio(totals)

    def statistic(self, replies: Replies) -> Statistic:
        """Check the replies' counts, and sum them by dialogue."""
        counts = np.asarray(self.counts(replies), dtype=np.float64)
        if counts.ndim != 2 or len(counts) != len(replies) or not np.isfinite(counts).all():
            raise UserError(
                f"The metric {type(self).__name__} must give one finite value, or one row of finite counts, "
                f"for each of the {len(replies):,} {replies[0].task} replies."
            )
        if self.tested and self.averages_values:
            values = np.where(counts[:, 1] > 0, counts[:, 0], np.nan)
            if (outside := values[np.abs(values - values.clip(*self.value_range)) > _ROUNDING]).size:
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
        """The title on two lines, for a terminal."""
        return self.title.replace("-", "\n")
