"""What a metric must say about itself to get tables, intervals, paired tests and a place in the logs."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from evaluation.counts import ReplyCounts, count_replies
from evaluation.predictions import Prediction
from evaluation.protocols import scoring_language
from evaluation.tallies import Sums, Tally
from evaluation.training_text import TrainingText
from retort_core.errors import UserError


class Replies(list[Prediction]):
    """One system's replies to one task, with what several metrics would each work out."""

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
        """Sums (dialogues, ...) of `counts` (replies, ...)."""
        starts = np.cumsum([0, *map(len, self.dialogues[:-1])])
        return np.add.reduceat(counts[np.concatenate(self.dialogues)], starts)


class Metric:
    """Override `values` for a mean over replies, or `counts` and `score` for a figure of the whole corpus."""

    title = ""  # for tables; the default is the metric's name
    higher_is_better: bool | None = True  # None for a figure that only describes
    tested = True  # gets intervals and paired tests
    minor = False  # left out of narrow comparisons
    identity: str | None = None  # runs compare only if it is equal; None stands for settings and weights

    def applies(self, replies: Replies) -> bool:
        """Whether these replies get a score, for instance in their language."""
        return True

    def values(self, replies: Replies) -> Sequence[float]:
        """A value for each reply."""
        raise NotImplementedError(f"{type(self).__name__} must define values, or counts and score.")

    def counts(self, replies: Replies) -> ArrayLike:
        """A row of numbers for each reply. Rows are summed over the replies that are scored together."""
        return [(value, 1) for value in self.values(replies)]

    def score(self, totals: np.ndarray) -> np.ndarray:
        """From summed rows, (..., columns), to scores, (...)."""
        return totals[..., 0] / totals[..., 1]

    def tally(self, replies: Replies) -> Tally:
        counts = np.asarray(self.counts(replies), dtype=np.float64)
        if counts.ndim != 2 or len(counts) != len(replies) or not np.isfinite(counts).all():
            raise UserError(
                f"The metric {type(self).__name__} must give one finite value, or one row of finite counts, "
                f"for each of the {len(replies):,} {replies[0].task} replies."
            )
        return Sums(replies.by_dialogue(counts), self.score)

    @property
    def heading(self) -> str:
        """The title on two lines, for a terminal."""
        return self.title.replace("-", "\n")
