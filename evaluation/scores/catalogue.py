"""The metrics that every run is scored with. Add a new built-in metric to METRICS.

`evaluation.metric.Metric` explains the class attributes, such as `tested` and `minor`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from evaluation import counts
from evaluation.metric import Metric, Replies
from evaluation.scores.relevance import F1Gain
from evaluation.statistics.per_dialogue import DistinctGrams, Statistic
from retort_core.text import word_tokens


class Overlap(Metric):
    """A metric, such as BLEU or F1, that is computed from the overlap counts of replies and references."""

    value_range = (0, 100)

    def __init__(self, title: str, formula: Callable[[np.ndarray], np.ndarray]) -> None:
        self.title, self.formula = title, formula

    def counts(self, replies: Replies) -> np.ndarray:
        return replies.word_counts.rows

    def score(self, totals: np.ndarray) -> np.ndarray:
        return self.formula(totals)


class SacreBleu(Overlap):
    heading, tested, minor = "sacre\nBLEU", False, True


class Length(Metric):
    title, heading, higher_is_better, tested, minor = "Length", "mean\nlen", None, False, True

    def values(self, replies: Replies) -> list[float]:
        return [len(word_tokens(row.prediction)) for row in replies]


class Distinct(Metric):
    value_range = (0, 100)

    def __init__(self, order: int) -> None:
        self.order, self.title = order, f"Dist-{order}"

    def statistic(self, replies: Replies) -> Statistic:
        counted = replies.word_counts
        tokens = ([counted.tokens[row] for row in rows] for rows in replies.dialogues)
        ids = [counts.gram_ids(dialogue, self.order) for dialogue in tokens]
        return DistinctGrams(ids, replies.by_dialogue(counted.rows[:, counts.GRAM_TOTALS[self.order]]))


class Verbatim(Metric):
    """The percentage of replies that repeat a training response."""

    title, heading, higher_is_better, tested, minor = "Verbatim", "verb-\natim", None, False, True

    def applies(self, replies: Replies) -> bool:
        return replies.training is not None

    def values(self, replies: Replies) -> list[float]:
        assert replies.training is not None
        return [100.0 * replies.training.has(row.prediction, row.language) for row in replies]


class WrongLanguage(Metric):
    """The percentage of replies that are in one of the run's languages, but not the requested one."""

    title, heading, higher_is_better, tested = "Wrong-lang", "wrong\nlang", None, False

    def applies(self, replies: Replies) -> bool:
        return replies.training is not None and len(replies.training.by_language) > 1

    def values(self, replies: Replies) -> list[float]:
        assert replies.training is not None
        wrong = replies.training.in_another_language([row.prediction for row in replies], replies.language)
        return (100.0 * wrong).tolist()


METRICS: dict[str, Metric] = {
    **{
        f"bleu{order}": Overlap(f"BLEU-{order}", partial(counts.bleu, order=order)) for order in counts.ORDERS
    },
    **{f"dist{order}": Distinct(order) for order in counts.DISTINCT_ORDERS},
    "f1_char": Overlap("F1-char", counts.character_f1),
    "f1_word": Overlap("F1-word", counts.word_f1),
    "f1_gain": F1Gain(),
    "sacrebleu": SacreBleu("sacreBLEU", counts.sacrebleu),
    "length": Length(),
    "verbatim": Verbatim(),
    "wrong_language": WrongLanguage(),
}
