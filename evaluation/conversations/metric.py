"""The base class of metrics that score whole conversations."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from evaluation.conversations.conversation import Conversation
from evaluation.metric import Metric, Replies
from evaluation.training_text import TrainingText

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


class ConversationMetric(Metric):
    """The base class of metrics that score whole conversations.

    Override `turn_values` to score each turn, or `conversation_values` to score each conversation at once.
    A subclass that also overrides `values` scores single replies too.
    """

    def conversation_name(self, name: str) -> str:
        """Return the name of the score of conversations, given the metric's name in the config."""
        return name if name.startswith("chat_") else f"chat_{name}"

    def applies(self, replies: Replies) -> bool:
        """Return whether the subclass can score single replies too."""
        return type(self).values is not Metric.values or not self.averages_values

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
            name = type(self).__name__
            raise NotImplementedError(f"{name} must define turn_values or conversation_values.")
        graded = ([value for value in values if value is not None] for values in turn_values)
        return [fmean(values) if values else None for values in graded]
