"""The correlation of metrics with human ratings of whole conversations, per conversation and per system.

A system is the chatbot that held a conversation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from evaluation.metric import Metric
from evaluation.ratings.agreement import (
    Correlation,
    Rated,
    context_ids,
    correlation,
    predictions,
    rater_agreement,
    reply_scores,
)


@dataclass(frozen=True)
class RatedConversation:
    """One conversation with its human ratings."""

    conversation: Conversation
    system: str  # empty if it is not known
    ratings: list[float]  # each rater's rating, or only the mean


class MeanOverTurns(ConversationMetric):
    """A metric of single replies, averaged over the system's turns in a conversation."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.title = metric, f"{metric.title}, mean of turns"

    def turn_values(self, conversations: Conversations) -> TurnValues:
        """Score each turn. All values are None if the metric does not apply, or if it needs a reference."""
        turns = [_as_reply(chat, position) for chat in conversations for position in chat.scored_positions]
        scores = reply_scores(self.metric, predictions(turns))
        values = iter([] if scores is None else [score if np.isfinite(score) else None for score in scores])
        return [[next(values, None) for _ in chat.scored_positions] for chat in conversations]


def _as_reply(conversation: Conversation, position: int) -> Rated:
    """Return a turn as a reply to the messages before it, with no reference and no rating of its own."""
    *earlier, reply = conversation.messages[: position + 1]
    if reply["role"] == "user":  # in a self-chat; a metric expects the speaker of a reply to be the assistant
        swapped = {"user": "assistant", "assistant": "user"}
        earlier = [message | {"role": swapped.get(message["role"], message["role"])} for message in earlier]
    context = [message["content"] for message in earlier]
    return Rated(conversation.task, context, reply["content"], references=[], ratings=[], messages=earlier)


def conversation_agreement(
    rated: Sequence[RatedConversation], metrics: Mapping[str, ConversationMetric]
) -> tuple[dict[str, Correlation], dict[str, Correlation]]:
    """Correlate each metric with the mean ratings, per conversation and per system.

    Each metric uses only the conversations that it can score. Per system, the metric's mean over a system's
    conversations is correlated with their mean rating, and the confidence interval resamples the systems.

    Returns:
        The correlations per conversation, with the raters' own agreement, and those per system. The latter
        are empty if no conversation names its system.
    """
    means = np.array([fmean(item.ratings) for item in rated])
    systems = np.array([item.system for item in rated])
    groups = context_ids(_opening_or_whole(item.conversation) for item in rated)
    per_conversation, per_system = {}, {}
    for name, metric in metrics.items():
        scores = _conversation_scores(metric, rated)
        if not (is_scored := np.isfinite(scores)).any():
            continue
        per_conversation[name] = correlation(scores[is_scored], means[is_scored], groups[is_scored])
        if any(systems):
            masks = [is_scored & (systems == system) for system in np.unique(systems[is_scored]) if system]
            mean_scores = np.array([scores[mask].mean() for mask in masks])
            mean_ratings = np.array([means[mask].mean() for mask in masks])
            per_system[name] = correlation(mean_scores, mean_ratings, np.arange(len(masks)))
    return per_conversation | rater_agreement([item.ratings for item in rated], groups), per_system


def _opening_or_whole(conversation: Conversation) -> list[str]:
    """Return the opening, or else all messages. The bootstrap groups conversations by these texts."""
    opening = conversation.utterances_before(conversation.opening)
    return opening or [message["content"] for message in conversation.messages]


def _conversation_scores(metric: ConversationMetric, rated: Sequence[RatedConversation]) -> np.ndarray:
    """Return each conversation's score, or NaN. A metric gets one system and task at a time, as in a run."""
    indices: dict[tuple[str, str], list[int]] = {}
    for index, item in enumerate(rated):
        indices.setdefault((item.system, item.conversation.task), []).append(index)
    scores = np.full(len(rated), np.nan)
    for batch in indices.values():
        conversations = Conversations(rated[index].conversation for index in batch)
        if metric.applies_to_conversations(conversations):
            values = metric.measure(conversations).values
            scores[batch] = np.array(values, dtype=np.float64)  # None becomes NaN
    return scores
