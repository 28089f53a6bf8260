"""The base class of metrics that score whole conversations."""

import math
from collections.abc import Collection, Iterable, Sequence, Sized
from itertools import zip_longest
from numbers import Real
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evaluation.conversations.conversation import Conversation
from evaluation.metric import RANGE_TOLERANCE, Metric, Replies
from evaluation.predictions import Prediction
from evaluation.training_text import TrainingText
from retort_core.errors import UserError

TurnValues = Sequence[Sequence[float | None]]  # by conversation, and then by turn that the system wrote


class Conversations(list[Conversation]):
    """A list of one system's conversations on one task.

    Args:
        conversations: The `Conversation`s in the list.
        training: The training split's text, if it is available.
    """

    def __init__(self, conversations: Iterable[Conversation], training: TrainingText | None = None) -> None:
        super().__init__(conversations)
        self.training = training


class Measurement(NamedTuple):
    """One metric's values for a list of conversations.

    Attributes:
        values: Each conversation's value, or None if it has none.
        by_turn: The mean over the conversations at the system's first turn, at its second, and so on. It is
            empty for a metric that does not score turns.
    """

    values: list[float | None]
    by_turn: list[float | None]


class ConversationMetric(Metric):
    """The base class of metrics that score whole conversations.

    Override `turn_values` to score each turn, or `conversation_values` to score each conversation at once.
    A subclass that also overrides `values` scores single replies too.

    Attributes:
        turn_title: The title of the plot of `turn_values`. The default is `title`.
        needs_equal_lengths: Whether only conversations of equal length have comparable scores. The corpus's
            own dialogues vary in length, so they then get no score.
    """

    turn_title = ""
    needs_equal_lengths = False

    @classmethod
    def scores_replies(cls) -> bool:
        """Return whether the class scores single replies as well as conversations."""
        return cls.values is not Metric.values or cls.counts is not Metric.counts

    @classmethod
    def conversation_name(cls, name: str) -> str:
        """Return the name of the score of conversations, given the metric's name in the config."""
        return f"chat_{name}" if cls.scores_replies() else name

    def for_conversations(self) -> "ConversationMetric":
        """Return the object that scores conversations. A metric of replies may hand that job to another."""
        return self

    def prepare_with_conversations(
        self, rows: Sequence[Prediction], conversations: Sequence[Conversation]
    ) -> None:
        """Do the work of `prepare`, given also the conversations that are about to be scored."""
        self.prepare(rows)

    def applies(self, replies: Replies) -> bool:
        return self.scores_replies()

    def applies_to_conversations(self, conversations: Conversations) -> bool:
        """Return whether the metric can score these conversations, which share one system and one task."""
        return True

    def turn_values(self, conversations: Conversations) -> TurnValues | None:
        """Score each turn that the system wrote. Reports plot these values against the turn's number.

        Args:
            conversations: One system's conversations on one task.

        Returns:
            For each conversation, a finite value or None for each of its `replies`. The default, None, means
            that the metric does not score turns.
        """
        return None

    def conversation_values(
        self, conversations: Conversations, turn_values: TurnValues | None
    ) -> Sequence[float | None]:
        """Score each conversation. The default is the mean of its turns' values.

        Args:
            conversations: One system's conversations on one task.
            turn_values: What the method `turn_values` returned for these conversations.

        Returns:
            A finite value or None for each conversation, in order. The score is the mean of the values.
        """
        if turn_values is None:
            raise UserError(f"{type(self).__name__} must define turn_values or conversation_values.")
        return list(map(mean_of_graded, turn_values))

    def measure(self, conversations: Conversations, not_plotted: Collection[int] = ()) -> Measurement:
        """Score the conversations, and check what the subclass returned.

        `not_plotted` holds the positions of the conversations to leave out of the means by turn.
        """
        turn_values = self.turn_values(conversations)
        if turn_values is not None:
            self._require_one_each(turn_values, conversations, "a list of values for each conversation")
            for conversation, of_turns in zip(conversations, turn_values, strict=True):
                self._require_one_each(of_turns, conversation.replies, "a value for each of the `replies`")
            turn_values = [list(map(self._finite, of_turns)) for of_turns in turn_values]
        given = self.conversation_values(conversations, turn_values)
        self._require_one_each(given, conversations, "a value for each conversation")
        values, (lowest, highest) = list(map(self._finite, given)), self.value_range
        for value in values:
            if value is not None and not lowest - RANGE_TOLERANCE <= value <= highest + RANGE_TOLERANCE:
                raise UserError(
                    f"The metric {type(self).__name__} gave {value:g}, which is outside its value_range of "
                    f"{self.value_range}."
                )
        plotted = [turns for position, turns in enumerate(turn_values or ()) if position not in not_plotted]
        return Measurement(values, list(map(mean_of_graded, zip_longest(*plotted))))

    def _require_one_each(self, returned: object, scored: Sequence[object], expected: str) -> None:
        if not isinstance(returned, Sized) or len(returned) != len(scored):
            raise UserError(f"The metric {type(self).__name__} must return {expected}.")

    def _finite(self, value: float | None) -> float | None:
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise UserError(f"The metric {type(self).__name__} gave {value!r}. Give a finite number or None.")
        return None if value is None else float(value)


def mean_of_graded(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    graded = [value for value in values if value is not None]
    return fmean(graded) if graded else None
