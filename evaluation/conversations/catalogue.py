"""The metrics that all conversations are scored with. Add a new built-in one to CONVERSATION_METRICS."""

from collections.abc import Mapping
from itertools import islice
from typing import cast

from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from evaluation.conversations.repetition import Echo, Repetition, TurnsToLoop
from evaluation.metric import Metric
from retort_core.errors import UserError
from retort_core.text import letter_tokens

TURNS_TO_LOOP = "chat_turns_to_loop"


class WrongLanguage(ConversationMetric):
    """The percentage of turns that are in another of the run's languages, or that have no words at all."""

    title, higher_is_better, value_range = "Chat-wrong-lang", False, (0, 100)

    def applies_to_conversations(self, conversations: Conversations) -> bool:
        return conversations.training is not None and len(conversations.training.by_language) > 1

    def turn_values(self, conversations: Conversations) -> TurnValues:
        assert conversations.training is not None
        replies = [reply for conversation in conversations for reply in conversation.replies]
        flags = conversations.training.in_another_language(replies, conversations[0].language)
        values = (
            100.0 if is_in_another_language or not letter_tokens(reply) else 0.0
            for reply, is_in_another_language in zip(replies, flags, strict=True)
        )
        return [list(islice(values, len(conversation.replies))) for conversation in conversations]


CONVERSATION_METRICS: dict[str, ConversationMetric] = {
    "chat_repetition": Repetition(),
    "chat_echo": Echo(),
    TURNS_TO_LOOP: TurnsToLoop(),
    "chat_wrong_language": WrongLanguage(),
}


def score_names(metric_classes: Mapping[str, object]) -> dict[str, str | None]:
    """Return the names of the scores of conversations, given the class of each configured metric.

    Each name maps to the configured metric that computes it, or to None for a built-in score.
    """
    scores: dict[str, str | None] = dict.fromkeys(CONVERSATION_METRICS)
    for name, metric_class in metric_classes.items():
        if isinstance(metric_class, type) and issubclass(metric_class, ConversationMetric):
            if (score := metric_class.conversation_name(name)) in scores:
                raise UserError(f"metrics.{name} would give a second score named {score}. Rename the metric.")
            scores[score] = name
        elif name in CONVERSATION_METRICS:
            raise UserError(f"metrics.{name} has the name of a built-in score. Rename the metric.")
    return scores


def conversation_metrics(configured: Mapping[str, Metric]) -> dict[str, ConversationMetric]:
    """Return the built-in metrics of conversations and those among `configured`, by their scores' names."""
    names = score_names({name: type(metric) for name, metric in configured.items()})
    return CONVERSATION_METRICS | {
        score: cast(ConversationMetric, configured[name]).for_conversations()
        for score, name in names.items()
        if name is not None
    }
